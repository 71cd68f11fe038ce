# shellcheck shell=bash disable=SC2154 # main.sh sets job and dir
# The scenarios. Rank 0 sends and rank 1 receives; programs/peer.c explains their phases, and
# facts.jq the patterns.

# Without this the transport gives up, and the stall becomes an error.
export UCX_RC_TIMEOUT=inf

# stall COMMAND...: makes the fault, then has the sender fill its queue.
stall() {
    pair 'trickle stream wait' wait
    never 'event stuck*'
    "$@"
    now "$*"
    next_phase 0
}

dropped() {
    stall drop_packets
    expect 'event stuck rank 0 rc_verbs*'
    never 'event stuck rank 1 rc_verbs*'
    kill -KILL "${pids[0]}"
    now 'sender killed'
    await 'event gone rank 0*'
}

dropped_spinning() {
    PEER_SPIN=1 start 0 peer "$dir" 0 trickle stream
    start 1 peer "$dir" 1 wait
    await 'job communicating'
    drop_packets
    now drop_packets
    next_phase 0
    expect 'event stuck rank 0 rc_verbs*'
}

receiver_link_down() {
    stall link_down b
    expect 'event stuck rank 0 rc_verbs link-down'
}

sender_link_down() {
    pair trickle wait
    now 'link_down a'
    link_down a
    expect "event port-down rxe${job}a rank 0"
}

restored() {
    UCX_RC_TIMEOUT=4s stall drop_packets
    expect 'event stuck rank 0 rc_verbs*'
    now restore_packets
    restore_packets
    expect 'event recovered rank 0 rc_verbs*'
}

unpolled() {
    pair 'trickle burst=200 compute' wait
    now 'no more progress calls'
    next_phase 0
    expect 'qp rank 0 rc_verbs unpolled'
    pause 20
    still_running
    never 'event*' "${ready-0}"
}

stopped() {
    pair trickle wait
    now 'sender stopped'
    kill -STOP "${pids[0]}"
    expect 'event unresponsive rank 0*'
    now 'sender continued'
    kill -CONT "${pids[0]}"
    expect 'event responsive rank 0*'
    never 'event stuck*'
    # The reader must outlive a tree that falls silent.
    never 'rank* denied*' "$ready"
}

# Soft-RoCE takes the default count of 7 to mean for ever.
retries_exhausted() {
    unset UCX_RC_TIMEOUT
    UCX_RC_RETRY_COUNT=6 stall drop_packets
    expect 'event @(lost|gone) rank 0*'
}

# Hangs in which no completion is owed.

goes_quiet() {
    expect 'event quiet'
    still_running
    never 'event stuck*'
}

hung_ping_pong() {
    pair ping pong
    drop_packets
    now drop_packets
    expect 'event quiet'
    still_running
}

lost_sends() {
    pair 'trickle wait burst=5 wait' wait
    next_phase 0
    await_output 'wait after*'
    pause 1
    drop_packets
    now 'drop_packets, then 5 sends'
    next_phase 0
    expect 'event quiet'
    still_running
}

stopped_receiver() {
    pair 'trickle stream' wait
    kill -STOP "${pids[1]}"
    now 'receiver stopped'
    next_phase 0
    goes_quiet
}

# verbs RANK [SERVER]: sleeps on completion events, to spare the guest's cores.
verbs() {
    local ends=(a b)
    start "$1" ibv_rc_pingpong -d "rxe$job${ends[$1]}" -g 1 -p $((18000 + job)) -e -s 8 -n 2000000000 "${@:2}"
}

# Their QPs are read from memory alone.
verbs_pair() {
    verbs 1
    until [[ -n $(ss -Hltn "sport = $((18000 + job))") ]]; do still_running && pause 1; done
    verbs 0 127.0.0.1
    WATCHERS=(direct)
    await 'rank 0 observed verbs direct'
    await 'rank 1 observed verbs direct'
    await 'job communicating'
}

# Either side may be the one that sends next. ibv_rc_pingpong's count of 7 retries means for ever here.
restored_verbs() {
    verbs_pair
    drop_packets
    now drop_packets
    expect 'event stuck rank ? verbs*'
    now restore_packets
    restore_packets
    expect 'event recovered rank ? verbs*'
    still_running
}

stopped_verbs_peer() {
    verbs_pair
    WATCHERS=(direct vfs)
    kill -STOP "${pids[1]}"
    now 'peer stopped'
    goes_quiet
}

skipped_collective() {
    local watcher verdict
    # The ranks share one device, and have their numbers from Open MPI.
    start 0 env -u SLURM_PROCID mpirun.openmpi -n 4 --oversubscribe --mca ras ^slurm --mca plm ^slurm \
        --mca ess ^slurm --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self \
        --mca osc ^ucx --mca mtl ^ofi,psm,psm2 --mca mpi_yield_when_idle 0 ranks 2 "$dir/skip"
    await_output connected
    await 'rank 2 observed bridge WATCHER'
    await 'job communicating'
    touch "$dir/skip"
    now 'rank 2 skips the collective'
    expect 'event quiet'
    for watcher in "${WATCHERS[@]}"; do
        ask "$watcher" dump --json >"$dir/report.json" || true
        qpwatch job "$job" --from "$dir/report.json" || true
        verdict=$(qpwatch job "$job" --from "$dir/report.json" --json | jq -c '[.status, [.suspects[].rank]]')
        [[ $verdict == '["critical",[2]]' ]] || fail "from the $watcher watcher's report, job said $verdict"
    done
    result 'job: hung, and rank 2 is the one suspect'
}

# Jobs that must raise nothing.

stays_calm() {
    pause "$1"
    still_running
    never 'event*' "${ready-0}"
    result "no event in $1 s"
}

long_computing() {
    pair "trickle alternate=$((3 * QUIET_AFTER))" wait
    next_phase 0
    stays_calm $((7 * QUIET_AFTER))
    await_output exchanging
}

checkpoint() {
    pair 'trickle checkpoint' wait
    next_phase 0
    stays_calm $((4 * QUIET_AFTER))
}

suspended() {
    pair trickle wait
    kill -STOP "${pids[@]}"
    now 'all ranks stopped'
    await 'job suspended'
    stays_calm $((4 * QUIET_AFTER))
}

never_sends() {
    verbs 1
    await 'rank 1 no-ucx*'
    stays_calm $((4 * QUIET_AFTER))
}

# Healthy jobs, with UCX's own timeouts. An idle one is rightly `quiet`.

# healthy PHASE FEWEST-SENDS
healthy() {
    local sent
    unset UCX_RC_TIMEOUT
    pair "trickle $1 wait" wait
    next_phase 0
    pause 300
    still_running
    never 'event @(stuck|unconfirmed|lost|gone|qp-error)*'
    [[ $1 == wait ]] || never 'event*' "${ready-0}"
    next_phase 0
    pause 5
    sent=$(awk '$4 == "sent" && $3 > most { most = $3 } END { print most }' "$dir/log")
    ((sent >= $2)) || fail "only $sent messages were sent"
    result "no stall in 300 s and $sent sends"
}

idle() { healthy wait 1; }
small_stream() { healthy stream=8 5000; }
large_stream() { healthy stream=65536 1000; }
alternating() { healthy alternate=25 800; }
