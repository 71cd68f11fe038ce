#!/bin/sh
# Installs zig and cargo-zigbuild, with which the packages are linked against an old glibc.
set -eu
tools=${QPWATCH_TEST_CACHE:-/var/cache/qpwatch-tests}/zig
# The packages are built in a namespace without a network.
cargo fetch --quiet --locked --manifest-path "$(dirname "$0")/../../Cargo.toml"
[ -e "$tools/ready" ] && exit
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check cargo-zigbuild==0.24.0 ziglang==0.15.2
touch "$tools/ready"
