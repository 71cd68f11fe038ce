//! A small node with something of everything, for tests of what shows a report.

use serde_json::json;

use model::report::Report;

/// Job 9912 has a stuck QP, 9800 is healthy, and 9001 is quiet and cannot be seen into.
pub fn report() -> Report {
    let process = |pid: u32, job: &str, uid: u32, rank: u32, [idle, active, suspect, stuck]: [u32; 4]| {
        json!({"pid": pid, "uid": uid, "job": job, "rank": rank, "command": "lmp", "visibility": "observed",
            "activity": (stuck > 0).then_some("polling"),
            "counts": {"idle": idle, "active": active, "suspect": suspect, "stuck": stuck, "unpolled": 0, "unknown": 0},
            "coverage": {"source": "mount", "method": "direct", "oldest_look_s": 2.5, "unexamined": 0}})
    };
    let qp = |id: &str, pid: u32, number: &str, state: &str, stalled_s: f64| {
        json!({"id": id, "pid": pid, "qp_num": number, "device": "mlx5_1", "path": "/", "state": state, "pi": 510,
            "ci": 500, "stalled_s": stalled_s, "cause": (state == "stuck").then_some("link-down")})
    };
    serde_json::from_value(json!({
        "schema": 1, "host": "n017", "time": "2026-03-01T12:00:00Z", "status": "critical", "complete": false,
        "counts": {"idle": 2989, "active": 9, "suspect": 1, "stuck": 1, "unpolled": 0, "unknown": 0},
        "findings": [
            {"status": "critical", "blind": false, "text": "1 QP is stuck in job 9912"},
            {"status": "unknown", "blind": true, "text": "1 process publishes no VFS", "remedy": "Use qpwatch run."}],
        "jobs": [
            {"job": "9001", "uid": 1003, "state": "waiting", "quiet_s": 420, "quiet": true},
            {"job": "9800", "uid": 1002, "state": "communicating", "quiet_s": 0},
            {"job": "9912", "uid": 1001, "state": "waiting", "quiet_s": 12.4}],
        "processes": [
            process(4100, "9800", 1002, 0, [991, 9, 0, 0]),
            process(4241, "9912", 1001, 2, [999, 0, 1, 0]),
            process(4242, "9912", 1001, 3, [999, 0, 0, 1]),
            {"pid": 4000, "uid": 1003, "job": "9001", "command": "python3", "visibility": "no-vfs"}],
        "ports": [
            {"device": "mlx5_0", "port": 1, "state": "active", "rate_gbps": 200, "growth": {"symbol_error": 0}},
            {"device": "mlx5_1", "port": 1, "state": "down", "faults": ["down"], "growth": {"link_downed": 1}}],
        "qps": [qp("4241-5", 4241, "0x19f0", "suspect", 3.0), qp("4242-17", 4242, "0x1a2b", "stuck", 12.4)],
    }))
    .unwrap()
}
