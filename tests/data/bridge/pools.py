"""Starts UCX, then runs a pool with each of multiprocessing's start methods. Ends with status 42, as state.c does."""

import ctypes
import multiprocessing
import os
import sys

UCP_PARAM_FIELD_FEATURES = 1
UCP_FEATURE_TAG = 1


def start_ucx():
    ucp = ctypes.CDLL("libucp.so.0")
    context, worker = ctypes.c_void_p(), ctypes.c_void_p()
    features = (ctypes.c_uint64 * 32)(UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG)
    assert ucp.ucp_init_version(1, 12, features, None, ctypes.byref(context)) & 0xFF == 0
    assert ucp.ucp_worker_create(context, (ctypes.c_uint64 * 64)(), ctypes.byref(worker)) & 0xFF == 0


def descriptors():
    return sorted(int(name) for name in os.listdir("/proc/self/fd"))


def describe_worker(_):
    """The threads of a worker, and how many high descriptors it has inherited."""
    return len(os.listdir("/proc/self/task")), sum(number > 900 for number in descriptors())


if __name__ == "__main__":
    start_ucx()
    for number in descriptors():
        print("descriptor", number)
    for method in ["fork", "forkserver", "spawn"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, pool.map(describe_worker, range(4)))
    sys.exit(42)
