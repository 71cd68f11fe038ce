#!/bin/sh
# Installs ruff, which Debian 12 lacks.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

install() {
    python3 -m pip install --quiet --only-binary :all: --target "$prefix" 'ruff==0.12.*'
}

once ruff install
