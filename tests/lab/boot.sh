# shellcheck shell=bash
# The host's side: boots Debian's kernel under QEMU, with no network, on this machine's files.

cache=${QPWATCH_TEST_CACHE:-/var/cache/qpwatch-tests}

# make_initramfs KIT WORD...: the guest will run the words, which may start with VARIABLE=VALUE.
make_initramfs() {
    local kit=$1 tree=$1/initramfs order=10 module
    shift
    mkdir -p "$tree"/{bin,modules}
    cp "$cache/lab/bin/busybox" "$tree/bin"
    cp "$kit/lab/init" "$tree"
    echo "$cache" >"$tree/cache-path"
    printf '%s\n' "$@" >"$tree/command"
    while read -r module; do
        cp "$module" "$tree/modules/$((order++))-${module##*/}"
    done < <(/sbin/modprobe -d "$cache/lab" -S "$(<"$cache/lab/version")" --show-depends -a virtio_pci 9pnet_virtio 9p |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    (cd "$tree" && find . | cpio --quiet -o -H newc) >"$kit/initramfs.cpio"
}

# boot KIT OUT SECONDS: KIT is /run/kit in the guest, and OUT is /run/out, which alone it can write.
boot() {
    local lab=$cache/lab share=local,security_model=none,multidevs=remap
    local libraries=$lab/usr/lib/x86_64-linux-gnu
    LD_LIBRARY_PATH=$libraries:$lab/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$libraries/qemu \
        timeout --foreground "$3" "$lab/usr/bin/qemu-system-x86_64" -L "$lab/usr/share/qemu" -L "$lab/usr/share/seabios" \
        -accel tcg -cpu Nehalem -smp 2 -m 4096 -nodefaults -nic none -display none -no-reboot \
        -serial "file:$2/console.log" \
        -kernel "$lab/boot/vmlinuz-$(<"$lab/version")" -initrd "$1/initramfs.cpio" \
        -append 'console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests init_on_alloc=0' \
        -virtfs "$share,mount_tag=root,path=/,readonly=on" -virtfs "$share,mount_tag=cache,path=$cache,readonly=on" \
        -virtfs "$share,mount_tag=kit,path=$1,readonly=on" -virtfs "$share,mount_tag=out,path=$2" </dev/null
}
