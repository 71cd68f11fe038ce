# shellcheck shell=sh
# Sourced by with-adapter: turns private namespaces into a host. Nothing here shows outside them.

state=/dev/softmlx5
# Node N is at .N, and the login host at .254.
subnet=10.77.0

# A /dev of its own, since a directory made in the shared one would show outside. It is put together
# on /sys/class only because that directory exists everywhere and nothing needs it meanwhile.
make_private_dev() {
    dev=/sys/class
    mount -n -t tmpfs -o mode=755 softmlx5 $dev
    for name in null zero full random urandom tty fd stdin stdout stderr; do
        [ ! -e /dev/$name ] || cp -a /dev/$name $dev
    done
    mknod -m 666 $dev/fuse c 10 229
    mkdir -m 755 $dev/pts $dev/softmlx5
    mkdir -m 1777 $dev/shm
    mount -n -t devpts -o newinstance,ptmxmode=666 devpts $dev/pts
    ln -s pts/ptmx $dev/ptmx
    [ ! -d $state ] || mount -n --bind $state $dev/softmlx5
    mount -n --move $dev /dev
}

# attach_adapter N: gives this host the adapter of node N.
attach_adapter() {
    mkdir -m 755 /dev/infiniband
    mknod -m 666 /dev/infiniband/uverbs0 c 1 3
    ln -s "$state/node$1/socket" /dev/softmlx5-node
    mount -n --bind "$state/node$1/class" /sys/class
    # Only a sysfs that is mounted from within shows this host's network interfaces.
    mkdir /sys/class/softmlx5/sys
    mount -n -t sysfs sysfs /sys/class/softmlx5/sys
    ln -s softmlx5/sys/class/net /sys/class/net
}

# make_network NODES: an Ethernet for launchers and for exchanging addresses, with names for its hosts.
make_network() {
    ip link add ethernet type bridge
    ip address add $subnet.254/24 dev ethernet
    ip link set ethernet up
    {
        echo "127.0.0.1 localhost"
        echo "$subnet.254 $(uname -n)"
        for number in $(seq "$1"); do echo "$subnet.$number node$number"; done
    } >$state/hosts
    mount -n --bind $state/hosts /etc/hosts
}

# start_node N THIS_FILE: returns once node N is up.
start_node() {
    mkfifo "$state/node$1/ready"
    # shellcheck disable=SC2016 # for the inner shell
    unshare --pid --fork --mount --net --uts --ipc --mount-proc --kill-child \
        sh -ec '. "$2"; run_node "$1"' init "$1" "$2" </dev/null >"$state/node$1/ready" &
    read -r _ <"$state/node$1/ready"
    # The parent that unshare leaves behind is in all the node's namespaces, or has them for its children.
    echo $! >"$state/node$1/pid"
    ip link add "node$1" type veth peer name eth0 netns $!
    ip link set "node$1" master ethernet up
    nsenter --target $! --net ip address add "$subnet.$1/24" dev eth0
    nsenter --target $! --net ip link set eth0 up
}

# The first process of node N. Waiting makes it reap the node's orphans.
run_node() {
    echo "node$1" >/proc/sys/kernel/hostname
    ip link set lo up
    make_private_dev
    attach_adapter "$1"
    echo ready
    sleep infinity &
    wait
}
