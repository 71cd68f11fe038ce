#!/bin/sh
# Installs conda-forge's UCX: a recent version, built without FUSE.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "micromamba, mamba or conda must be on the PATH"; return 1; }
    "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge 'ucx=1.22'
    test -x "$prefix/bin/ucx_perftest"
}

once ucx-conda install
