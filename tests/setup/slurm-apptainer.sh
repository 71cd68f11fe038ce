#!/bin/sh
# Installs conda-forge's Apptainer, which Debian 12 lacks.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "micromamba, mamba or conda must be on the PATH"; return 1; }
    "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge 'apptainer=1.4'
    test -x "$prefix/bin/apptainer"
}

once apptainer install
