#!/bin/sh
# Installs conda-forge's UCX: a recent version, built without FUSE.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install() {
    from_conda_forge ucx=1.22
    test -x "$prefix/bin/ucx_perftest"
}

once ucx-conda install
