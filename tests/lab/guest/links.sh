# shellcheck shell=bash disable=SC2154 # main.sh sets job
# Soft-RoCE links and their faults. Job N has its own: veth vNa and vNb, under rxeNa and rxeNb.

start_rdma() {
    modprobe -d "$QPWATCH_TEST_CACHE/lab" -a crc32_generic crc32c_generic ib_uverbs rdma_rxe veth fuse nf_tables
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
    echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
    nft 'add table ip lab; add set ip lab lossy { type ipv4_addr; }
         add chain ip lab wire { type filter hook prerouting priority 0; }
         add rule ip lab wire ip daddr @lossy udp dport 4791 drop'
}

# make_links JOB...: only the group numbered as the job may open its devices, or each UCX process
# would spend its start examining every other job's.
make_links() {
    local n device name
    for n; do
        echo "link add v${n}a address $(mac "$n" 1) type veth peer name v${n}b address $(mac "$n" 2)
              address add 10.0.$n.1/24 dev v${n}a
              address add 10.0.$n.2/24 dev v${n}b
              link set v${n}a up
              link set v${n}b up
              neighbour add 10.0.$n.2 lladdr $(mac "$n" 2) dev v${n}a nud permanent
              neighbour add 10.0.$n.1 lladdr $(mac "$n" 1) dev v${n}b nud permanent"
    done | ip -batch -
    for n; do
        echo "link add rxe${n}a type rxe netdev v${n}a
              link add rxe${n}b type rxe netdev v${n}b"
    done | rdma -b -
    for device in /sys/class/infiniband_verbs/uverbs*; do
        read -r name <"$device/ibdev"
        chgrp "$((GROUPS_FROM + ${name//[a-z]/}))" "/dev/infiniband/${device##*/}"
    done
    chmod 660 /dev/infiniband/uverbs*
}

GROUPS_FROM=50000
mac() { printf '02:00:00:00:%02x:%02x' "$1" "$2"; }

drop_packets() { nft "add element ip lab lossy { 10.0.$job.1, 10.0.$job.2 }"; }
restore_packets() { nft "delete element ip lab lossy { 10.0.$job.1, 10.0.$job.2 }"; }

# link_down a|b: the sender's end or the receiver's.
link_down() { ip link set "v$job$1" down; }
