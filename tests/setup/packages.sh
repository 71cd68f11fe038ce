#!/bin/sh
# Installs zig and cargo-zigbuild, with which the packages are linked against an old glibc.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install_zig() {
    python3 -m venv "$prefix"
    "$prefix/bin/pip" install cargo-zigbuild==0.24.0 ziglang==0.15.2
}

once zig install_zig
# The packages are built in a namespace without a network.
cargo fetch --quiet --locked --manifest-path "$(dirname "$0")/../../Cargo.toml"
