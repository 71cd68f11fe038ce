# shellcheck shell=sh
# Sourced by the setup scripts: the cache of things that are fetched or built once.

cache=${QPWATCH_TEST_CACHE:-/var/cache/qpwatch-tests}
umask 022
mkdir -p "$cache"

# once NAME FUNCTION: unless $cache/NAME is complete, runs FUNCTION in a scratch directory to
# fill $prefix. Its output is shown only if it fails.
once() {
    prefix=$cache/$1
    exec 9>"$prefix.lock"
    flock 9
    if [ ! -e "$prefix/.complete" ]; then
        echo "preparing $prefix" >&2
        rm -rf "$prefix" "$prefix.work"
        mkdir "$prefix.work"
        # Not in a condition, where the shell would ignore `set -e`.
        set +e
        (set -e; cd "$prefix.work"; "$2") >"$prefix.log" 2>&1 9>&-
        failed=$?
        set -e
        if [ "$failed" != 0 ]; then
            tail -n 40 "$prefix.log" >&2
            echo "could not prepare $prefix; the whole log is $prefix.log" >&2
            exit 1
        fi
        rm -rf "$prefix.work" "$prefix.log"
        touch "$prefix/.complete"
    fi
    exec 9>&-
}

# from_conda_forge PACKAGE: for a FUNCTION of `once`, installs the package in $prefix.
from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "micromamba, mamba or conda must be on the PATH"; return 1; }
    "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge "$1"
}
