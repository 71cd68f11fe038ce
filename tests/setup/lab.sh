#!/bin/sh
# Unpacks QEMU, Debian's kernel and busybox for the lab. Installing them instead would give
# this machine a new kernel, and can remove another version of qemu-utils.
set -eu
# shellcheck source=tests/setup/lib/cache.sh
. "$(dirname "$0")/lib/cache.sh"

unpack() {
    kernel=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
    # Against an empty list of installed packages, to get QEMU's own parts on every machine.
    parts=$(apt-get -s -o Dir::State::status=/dev/null --no-install-recommends install qemu-system-x86 |
        awk '$1 == "Inst" && $2 ~ /qemu|seabios/ { print $2 }')
    missing=$(apt-get -s --no-install-recommends install qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
    # shellcheck disable=SC2086 # lists of words
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download busybox-static "$kernel" $parts $missing
    for package in *.deb; do dpkg -x "$package" "$prefix"; done
    # Debian 13 has moved these below /usr.
    [ -d "$prefix/lib" ] || ln -s usr/lib "$prefix/lib"
    [ -d "$prefix/bin" ] || ln -s usr/bin "$prefix/bin"
    version=${kernel#linux-image-}
    /sbin/depmod -b "$prefix" "$version"
    echo "$version" >"$prefix/version"
}

once lab unpack
