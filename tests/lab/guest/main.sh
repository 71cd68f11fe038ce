#!/bin/bash
# The guest's side: runs each SCENARIO:BUILD as a job of its own, all at once, then powers off.
exec >/run/out/guest.log 2>&1
export PATH=/run/kit:/usr/sbin:/usr/bin HOME=/tmp/home LC_ALL=C
here=${0%/*}
# shellcheck source=tests/lab/guest/links.sh
. "$here/links.sh"
# shellcheck source=tests/lab/guest/jobs.sh
. "$here/jobs.sh"
# shellcheck source=tests/lab/guest/watchers.sh
. "$here/watchers.sh"
# shellcheck source=tests/lab/guest/scenarios.sh
. "$here/scenarios.sh"

echo lab >/proc/sys/kernel/hostname
ulimit -l unlimited
start_rdma
mapfile -t jobs < <(seq $#)
make_links "${jobs[@]}"
prepare_user
start_watchers
top -bc -d 20 -w 150 >/run/out/top.log &

running=()
for job in "${jobs[@]}"; do
    scenario=${!job}
    build=${scenario#*:}
    dir=/tmp/job/$job
    install -d -m 777 "$dir"
    (
        set -e
        trap finish EXIT
        "${scenario%:*}"
        mv "$dir/results" "$dir/passed"
    ) >>"$dir/log" 2>&1 &
    running+=($!)
done
wait "${running[@]}"
cp -r /tmp/watcher/*.{log,jsonl} /run/out
echo o >/proc/sysrq-trigger
sleep 60
