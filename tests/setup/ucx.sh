#!/bin/sh
# Builds Debian's UCX with what its binaries leave out: the FUSE module and ucx_vfs.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

# The source package comes through lists of our own, so the machine's stay as they are.
private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)" "$@"
}

build() {
    mkdir -p lists/partial
    # shellcheck disable=SC2016 # apt's own variables
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Label: Debian' 'Component: main' |
        sort -u >sources.list
    private_apt update
    private_apt source ucx
    cd ucx-*/
    ./autogen.sh
    # As UCX's release builds are, without assertions; and as quick to compile as can be.
    ./configure --prefix="$prefix" --with-fuse3 --with-verbs CFLAGS='-g0 -w' CXXFLAGS='-g0 -w -O0' \
        --enable-compiler-opt=0 --disable-static --disable-dependency-tracking --disable-assertions \
        --disable-logging --disable-debug --disable-params-check --disable-numa --disable-cma --disable-openmp \
        --without-mlx5-dv --without-dc --without-devx --without-dm --without-ib-hw-tm --without-rdmacm \
        --without-java --without-go --without-cuda --without-rocm --without-knem --without-xpmem --without-bfd
    for part in ucm ucs uct ucp tools/vfs tools/info tools/perf; do
        make -C "src/$part" -j"$(nproc)"
        make -C "src/$part" install
    done
    test -x "$prefix/bin/ucx_vfs"
    test -e "$prefix/lib/ucx/libucs_fuse.so"
}

once ucx build
