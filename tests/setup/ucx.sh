#!/bin/sh
# Builds Debian's UCX with what its binaries leave out: the FUSE module and ucx_vfs.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"
# shellcheck source=tests/setup/lib/ucx-source.sh
. "$(dirname "$0")/lib/ucx-source.sh"

build() {
    # As UCX's release builds are, without assertions.
    configure_ucx --prefix="$prefix" --disable-assertions --without-mlx5-dv --without-dc
    install_parts ucm ucs uct ucp tools/vfs tools/info tools/perf
    test -x "$prefix/bin/ucx_vfs"
    test -e "$prefix/lib/ucx/libucs_fuse.so"
}

once ucx build
