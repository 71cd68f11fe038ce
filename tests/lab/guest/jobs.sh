# shellcheck shell=bash disable=SC2154 # main.sh sets job, build and dir
# Starts and steers a scenario's processes, as an ordinary user.

AS_USER=(setpriv --reuid nobody --regid nogroup)
export UCX_TLS=rc_verbs,ud_verbs UCX_IB_GID_INDEX=1 UCX_HANDLE_ERRORS=none UCX_WARN_UNUSED_ENV_VARS=n
# UCX 1.13 never finishes connecting over Soft-RoCE without this.
export UCX_UD_ETH_DGID_CHECK=n
pids=()

prepare_user() {
    install -d -o nobody "$HOME"
    chmod 666 /dev/fuse
    "${AS_USER[@]}" --clear-groups "$QPWATCH_TEST_CACHE/ucx/bin/ucx_vfs"
    until [[ -S /tmp/ucx-vfs-nobody.sock ]]; do sleep 0.2; done
}

# start RANK COMMAND...: rank 0 gets the link's end a, and rank 1 its end b.
start() {
    local rank=$1 ends=(a b) with=()
    shift
    case $build in
    fuse) with=("LD_LIBRARY_PATH=$QPWATCH_TEST_CACHE/ucx/lib") ;;
    conda) with=("LD_LIBRARY_PATH=$QPWATCH_TEST_CACHE/ucx-conda/lib" qpwatch run) ;;
    debian) with=(qpwatch run) ;;
    esac
    SLURM_JOB_ID=$job SLURM_PROCID=$rank UCX_NET_DEVICES=rxe$job${ends[rank]}:1 \
        "${AS_USER[@]}" --groups $((GROUPS_FROM + job)) env "${with[@]}" "$@" &
    pids[rank]=$!
    disown
}

# pair 'PHASE...' 'PHASE...': starts the sender and the receiver, and waits until each is read in
# the way that its watcher was told to.
# shellcheck disable=SC2086 # lists of words
pair() {
    local source=bridge
    [[ $build == fuse ]] && source=mount
    start 0 peer "$dir" 0 $1
    start 1 peer "$dir" 1 $2
    await_output 'connected*'
    await "rank 0 observed $source WATCHER"
    await "rank 1 observed $source WATCHER"
    await 'job communicating'
    # While all jobs start at once, a process can starve for long enough to be `unresponsive`.
    # shellcheck disable=SC2034 # scenarios.sh reads it
    ready=${EPOCHREALTIME/./}
}

next_phase() { kill -USR1 "${pids[$1]}"; }

# output_lines PATTERN: how many such lines the job has printed, in $lines.
output_lines() {
    local line
    lines=0
    while read -r line; do
        # shellcheck disable=SC2053 # a pattern
        if [[ $line == $1 ]]; then lines=$((lines + 1)); fi
    done <"$dir/log"
}

await_output() {
    local deadline=$((SECONDS + PATIENCE))
    while output_lines "$1" && ((lines == 0)); do
        ((SECONDS < deadline)) || fail "the job never printed '$1'"
        pause 0.5
    done
}

# A scenario whose processes have died proves nothing by staying silent.
still_running() {
    local pid state
    for pid in "${pids[@]}"; do
        read -r _ _ state _ <"/proc/$pid/stat" || state=Z
        [[ $state != Z ]] || fail "process $pid has ended"
    done
}

finish() {
    set +e
    [[ -e $dir/passed ]] || keep_evidence
    kill -KILL "${pids[@]}" 2>/dev/null
    rm -f "$dir"/{address.*,checkpoint}
    cp -r "$dir" /run/out
}
