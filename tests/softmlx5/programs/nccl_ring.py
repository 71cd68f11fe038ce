"""nccl_ring.py PREFIX RANK SIZE: passes checked messages round a ring through NCCL's own IB transport, with no GPU.

PREFIX is what tests/setup/nccl.sh has made. The ranks meet through files in the current directory, which also steer them:

    step-RANK  is written by the rank, before each step
    limit      has the step before which all ranks wait
    mute-RANK  makes that rank take its next message, and then sleep instead of sending
"""

import ctypes
import os
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

LENGTH, HOST_MEMORY, TAG = 4096, 1, 7
# The places of the functions in version 12 of NCCL's network interface.
SLOTS = {"init": 1, "listen": 4, "connect": 5, "accept": 6, "regMr": 7, "isend": 10, "irecv": 11, "test": 13}

prefix, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
symbols = {name: int(address, 16) for address, _, name in map(str.split, (prefix / "symbols").read_text().splitlines())}
library = ctypes.CDLL(str(prefix / "nvidia/nccl/lib/libnccl.so.2"))
base = ctypes.cast(library.ncclGetVersion, c_void_p).value - symbols["ncclGetVersion"]
table = (c_void_p * 16).from_address(base + symbols["ncclNetIb"])
functions = {name: ctypes.CFUNCTYPE(c_int, *[c_void_p] * 8)(table[slot]) for name, slot in SLOTS.items()}


def call(name, *arguments):
    result = functions[name](*arguments, *[None] * (8 - len(arguments)))
    if result:
        sys.exit(f"rank {rank}: {name} gave {result}")


def attempt(name, *arguments, after=()):
    """No function blocks. One that is not ready gives a null result, and is called again."""
    result = c_void_p()
    call(name, *arguments, byref(result), *after)
    return result


def is_done(request):
    done = c_int()
    call("test", request, byref(done), byref(c_int()))
    return bool(done)


def publish(name, content):
    Path(f"{name}.new").write_bytes(content)
    os.rename(f"{name}.new", name)


def read(name):
    try:
        return Path(name).read_bytes()
    except FileNotFoundError:
        return None


def join_ring():
    context, own_handle = c_void_p(), ctypes.create_string_buffer(128)
    call("init", byref(context), 1, byref(c_int(-1)))
    listener = attempt("listen", context, 0, own_handle)
    publish(f"handle-{rank}", own_handle.raw)
    while not (raw := read(f"handle-{(rank + 1) % size}")):
        time.sleep(0.01)
    next_handle = ctypes.create_string_buffer(raw, 128)
    outgoing = incoming = None
    while not (outgoing and incoming):
        outgoing = outgoing or attempt("connect", context, 0, next_handle, after=[byref(c_void_p())])
        incoming = incoming or attempt("accept", listener, after=[byref(c_void_p())])
        time.sleep(0.001)
    return outgoing, incoming


def run():
    outgoing, incoming = join_ring()
    sent, received = ctypes.create_string_buffer(LENGTH), ctypes.create_string_buffer(LENGTH)
    sent_region = attempt("regMr", outgoing, sent, LENGTH, HOST_MEMORY)
    received_region = attempt("regMr", incoming, received, LENGTH, HOST_MEMORY)
    where = byref(c_void_p(ctypes.addressof(received))), byref(c_size_t(LENGTH)), byref(c_int(TAG))
    for step in range(sys.maxsize):
        publish(f"step-{rank}", b"%d" % step)
        while read("limit") == b"%d" % step:
            time.sleep(0.01)
        is_mute = read(f"mute-{rank}") is not None
        ctypes.memset(sent, step % 256, LENGTH)
        receive = send = None
        has_received, has_sent = False, is_mute
        while not (has_received and has_sent):
            receive = receive or attempt("irecv", incoming, 1, *where, byref(received_region), byref(c_void_p()))
            has_received = has_received or bool(receive) and is_done(receive)
            if not has_sent:
                send = send or attempt("isend", outgoing, sent, LENGTH, TAG, sent_region, None)
                has_sent = bool(send) and is_done(send)
            time.sleep(0.002)
        assert received.raw == bytes([step % 256]) * LENGTH
        if is_mute:
            time.sleep(3600)


run()
