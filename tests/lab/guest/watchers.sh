# shellcheck shell=bash disable=SC2154 # main.sh sets job, dir and here
# Two daemons watch every job, one by direct sampling and one through the VFS alone. What each
# says goes into a timeline for the job, and every expectation must hold for both.

WATCHERS=(direct vfs)
# Only ends a scenario that has failed.
PATIENCE=180
mark=0

ask() { qpwatch "$2" --socket "/tmp/watcher/$1.sock" "${@:3}"; }

# Forking `sleep` is slow under emulation.
pause() { read -rt "$1" <>/tmp/watcher/silence || true; }

file_facts() {
    local whose fact
    jq -nr --unbuffered -f "$here/facts.jq" | tee -a "/run/out/facts.$1" | while read -r whose fact; do
        echo "${EPOCHREALTIME/./} $fact" >>"/tmp/job/$whose/timeline.$1"
    done
}

start_watchers() {
    local watcher files
    mkdir /tmp/watcher
    mkfifo /tmp/watcher/silence
    # Emulation makes all work tens of times dearer, so the default budget would set the pace, and inquiries
    # would starve the scenarios.
    printf 'job.inquire = false\n[watch]\ncpu_budget = 100\n' >/tmp/watcher/direct.toml
    printf 'job.inquire = false\n[watch]\ncpu_budget = 100\ndirect = false\n' >/tmp/watcher/vfs.toml
    for watcher in "${WATCHERS[@]}"; do
        files=/tmp/watcher/$watcher
        qpwatch daemon --config "$files.toml" --socket "$files.sock" --state-dir "$files.state" \
            --quiet-after "$QUIET_AFTER" 2>"$files.log" &
    done
    for watcher in "${WATCHERS[@]}"; do
        until [[ -S /tmp/watcher/$watcher.sock ]]; do pause 0.2; done
        ask "$watcher" events --follow --json | tee "/tmp/watcher/$watcher.jsonl" | file_facts "$watcher" &
        while pause 2; do echo '{"op": "dump", "all": true}'; done |
            socat - "UNIX-CONNECT:/tmp/watcher/$watcher.sock" | file_facts "$watcher" &
    done
}

# now WHAT: marks the moment of a fault. Later expectations count, and are timed, from here.
now() {
    local watcher
    mark=${EPOCHREALTIME/./}
    for watcher in "${WATCHERS[@]}"; do echo "$mark -- $1" >>"$dir/timeline.$watcher"; done
}

fail() {
    echo "FAILED: $1"
    exit 1
}

# find_fact WATCHER PATTERN SINCE: sets $found to the time of the first match.
find_fact() {
    local fact
    [[ -e $dir/timeline.$1 ]] || return 1
    while read -r found fact; do
        # shellcheck disable=SC2053 # a pattern
        if ((found >= $3)) && [[ $fact == ${2/WATCHER/$1} ]]; then return 0; fi
    done <"$dir/timeline.$1"
    return 1
}

# await PATTERN: sets $took to each watcher's seconds since the mark.
await() {
    local watcher tenths deadline=$((SECONDS + PATIENCE))
    took=
    for watcher in "${WATCHERS[@]}"; do
        until find_fact "$watcher" "$1" "$mark"; do
            ((SECONDS < deadline)) || fail "the $watcher watcher never said '$1'"
            pause 0.5
        done
        tenths=$(((found - mark) / 100000))
        took+="${took:+, }$watcher $((tenths / 10)).$((tenths % 10)) s"
    done
}

result() { echo "$1" >>"$dir/results"; }

expect() {
    await "$1"
    result "${1//\*/} ($took)"
}

# never PATTERN [SINCE]
never() {
    local watcher
    for watcher in "${WATCHERS[@]}"; do
        # A daemon that has died says nothing either.
        [[ $(ask "$watcher" dump --json) == '{'* ]] || fail "the $watcher watcher does not answer"
        ! find_fact "$watcher" "$1" "${2:-0}" || fail "the $watcher watcher said '$1'"
    done
}

keep_evidence() {
    local watcher id
    for watcher in "${WATCHERS[@]}"; do
        ask "$watcher" dump -a --json --job "$job" >"$dir/dump.$watcher.json"
        for id in $(jq -r '.qps[].id' "$dir/dump.$watcher.json"); do
            ask "$watcher" explain "$id"
        done >"$dir/explain.$watcher"
    done
    rdma resource show qp | grep "rxe${job}[ab]" >"$dir/kernel"
}
