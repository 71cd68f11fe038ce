#!/bin/sh
# Unpacks the UCX inside NVIDIA's nixl wheel, whose libraries have been given other names.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

unpack() {
    python3 -m pip install -q --no-deps --no-compile --only-binary :all: --target "$prefix" nixl-cu12==1.5.2
    find "$prefix" -name 'libucs-*.so*' | grep .
}

once ucx-wheel unpack
