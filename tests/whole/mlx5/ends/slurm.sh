#!/bin/sh
# slurm.sh LAB [NODE]: runs Slurm with the shipped snippets on the four nodes of `with-adapter`, and a daemon on each.
# LAB holds the programs and the snippets. Each node's /var/lib and /run appear below it.
set -eu
lab=$1
cd "$lab"

# mount_own HOST
mount_own() {
    mkdir -p "$1/run/munge" "$1/lib/slurmd"
    mount --bind etc /etc
    mount --bind bin /usr/local/bin
    mount --bind "$1/lib" /var/lib
    mount --bind "$1/run" /run
    mount --bind munge /run/munge
}

if [ "${2:-}" ]; then
    mount_own "$2"
    qpwatch daemon 2>"$2/daemon.log" &
    slurmd -D >"$2/slurmd.log" 2>&1 &
    wait
    exit
fi

mkdir state etc munge
mkdir -m 1777 out
cp -a /etc/. etc
rm -rf etc/slurm etc/qpwatch
mkdir etc/slurm etc/qpwatch
cp -r packaging/slurm etc/slurm/qpwatch
printf "hook.summary_dir = '%s'\n" "$lab/summaries" | cat - qpwatch.toml >etc/qpwatch/qpwatch.toml
cat - packaging/slurm/slurm.conf >etc/slurm/slurm.conf <<END
ClusterName=lab
SlurmctldHost=$(hostname -s)(10.77.0.254)
SlurmUser=root
StateSaveLocation=$lab/state
SlurmdSpoolDir=/var/lib/slurmd
ProctrackType=proctrack/linuxproc
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
MessageTimeout=60
KillWait=3
NodeName=node[1-4] CPUs=2
PartitionName=all Nodes=node[1-4] Default=YES
END
mount_own login

mungekey --create --keyfile=key
munged --force --key-file="$lab/key" --log-file="$lab/munged.log" --seed-file="$lab/seed"
slurmctld -D >slurmctld.log 2>&1 &
until grep -q 'Running as primary' slurmctld.log; do sleep 0.1; done
for node in node1 node2 node3 node4; do
    on-node "$node" sh "$lab/slurm.sh" "$lab" "$node" &
done
touch ready
wait
