#!/bin/sh
# Runs a two-node Slurm with the shipped snippets, in the caller's private namespaces, until they end.
# /run/lab holds the programs and the extra configuration; each node's /var/lib and /run/qpwatch appear below it.
set -eu
cd /run/lab

if [ "${1:-}" ]; then
    # One node, in mount, pid and UTS namespaces of its own. Its host name is not its Slurm name.
    hostname "host-$1"
    mount -t tmpfs -o mode=1777 tmp /tmp
    mount -t tmpfs -o mode=755 user /run/user
    mount --bind "$1/lib" /var/lib
    mount --bind "$1/run" /run/qpwatch
    if [ -d cgroup ]; then
        mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
        mount --mkdir --bind "cgroup/$1" /sys/fs/cgroup/freezer
    fi
    qpwatch daemon 2>"$1/daemon.log" &
    slurmd -D -N "$1" >"$1/slurmd.log" 2>&1 &
    wait
    exit
fi

mkdir -p state etc.work /run/munge /run/user /run/qpwatch n1/lib/slurmd n1/run n2/lib/slurmd n2/run
cp -a /etc/. etc.work
mount --bind etc.work /etc
mount --bind bin /usr/local/bin
rm -rf /etc/slurm /etc/qpwatch
mkdir /etc/slurm /etc/qpwatch
if [ -s snippet.conf ]; then
    cp -r packaging/slurm /etc/slurm/qpwatch
    sed -i "2i exec 2>>/run/lab/out/hooks.log" /etc/slurm/qpwatch/*log
fi
cp qpwatch.toml /etc/qpwatch/
echo "127.0.0.1 localhost host-n1 host-n2 $(hostname)" >/etc/hosts
# With only 127.0.0.1, getaddrinfo finds no configured address.
ip address add 127.0.0.2/8 dev lo

cat - snippet.conf slurm.conf >/etc/slurm/slurm.conf <<END
ClusterName=lab
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/lab/state
SlurmdSpoolDir=/var/lib/slurmd
SlurmdPidFile=/run/lab/slurmd-%n.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1,nohold_on_prolog_fail
SlurmdParameters=config_overrides
MailProg=/bin/true
MessageTimeout=60
KillWait=2
NodeName=n1 NodeHostname=host-n1 NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=400
NodeName=n2 NodeHostname=host-n2 NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=400
PartitionName=all Nodes=n[1-2] Default=YES
END
sed -i 's/^HealthCheckInterval=.*/HealthCheckInterval=2/' /etc/slurm/slurm.conf
if [ -d cgroup ]; then
    echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
else
    echo ProctrackType=proctrack/linuxproc >>/etc/slurm/slurm.conf
fi
if grep -q job_container /etc/slurm/slurm.conf; then
    printf 'AutoBasePath=true\nBasePath=/var/lib/containers\n' >/etc/slurm/job_container.conf
fi

mungekey --create --keyfile=key
munged --force --key-file="$PWD/key" --log-file="$PWD/munged.log" --seed-file="$PWD/seed"
slurmctld -D >slurmctld.log 2>&1 &
until grep -q 'Running as primary' slurmctld.log; do sleep 0.1; done
for node in n1 n2; do
    unshare -mpuf --mount-proc sh cluster.sh "$node" &
done
touch ready
wait
