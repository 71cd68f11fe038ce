#!/bin/sh
# Unpacks NVIDIA's NCCL. It keeps its symbol table, through which the tests reach its IB transport with no GPU.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

unpack() {
    python3 -m pip install -q --no-deps --no-compile --only-binary :all: --target "$prefix" nvidia-nccl-cu12==2.32.7
    nm "$prefix/nvidia/nccl/lib/libnccl.so.2" | grep -Ew 'ncclGetVersion|ncclNetIb' >"$prefix/symbols"
}

once nccl unpack
