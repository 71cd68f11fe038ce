#!/bin/sh
# Installs conda-forge's Apptainer, which Debian 12 lacks.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install() {
    from_conda_forge 'apptainer=1.4'
    test -x "$prefix/bin/apptainer"
}

once apptainer install
