#!/bin/sh
# Builds Debian's UCX with the mlx5 transports, the FUSE module and assertions, which add `hw_ci`.
# asan/ gets the same libraries, with AddressSanitizer in all the code that a read of the tree runs.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"
# shellcheck source=tests/setup/lib/ucx-source.sh
. "$(dirname "$0")/lib/ucx-source.sh"

# That code is libucs, and the files of libuct that publish something. To compile the rest again
# would double the time.
add_sanitized_copy() {
    make -C src/ucs clean
    grep -rl --include='*.c' 'ucs_vfs_\|_vfs_refresh' src/uct | xargs touch
    for part in ucs uct; do
        make -C "src/$part" -j"$(nproc)" CFLAGS='-g0 -w -fsanitize=address'
    done
    mkdir -p "$prefix/asan/lib/ucx"
    cp -P "$prefix"/lib/libuc[mp].so* src/ucs/.libs/libucs.so* src/uct/.libs/libuct.so* "$prefix/asan/lib"
    cp -P src/uct/ib/.libs/libuct_ib.so* "$prefix/asan/lib/ucx"
}

build() {
    configure_ucx --prefix="$prefix" --enable-assertions --with-mlx5-dv --with-dc
    install_parts ucm ucs uct ucp tools/vfs
    grep -q hw_ci "$prefix/lib/ucx/libuct_ib.so"
    grep -q dc_mlx5 "$prefix/lib/ucx/libuct_ib.so"
    add_sanitized_copy
    grep -q __asan_report "$prefix/asan/lib/libucs.so"
    grep -q __asan_report "$prefix/asan/lib/ucx/libuct_ib.so"
}

once ucx-mlx5 build
