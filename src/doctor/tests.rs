//! Diagnoses of nodes that are hard to build for real.

use super::facts::Access;
use super::*;
use crate::units::Pid;

const ALICE: u32 = 1001;

/// A node on which all is well for this user, and no job runs.
fn sound(uid: u32) -> Facts {
    let files = [("/dev/fuse", 0, 0o666), ("/tmp/ucx", 0, 0o1777), ("/run/user/1001", ALICE, 0o700)];
    Facts {
        uid,
        served: [ALICE].into(),
        programs: Some(
            ["/opt/ucx/bin/ucx_vfs", "/opt/ucx/bin/ucx_info", "/usr/bin/fusermount3"].map(Into::into).into(),
        ),
        files: Some(files.map(|(path, owner, mode)| (path.into(), Access { owner, mode })).into()),
        ..Facts::default()
    }
}

fn add_process(facts: &mut Facts, command: &str, visibility: &str) {
    let pid = 4200 + facts.report.processes.len();
    let process = serde_json::json!({"pid": pid, "uid": ALICE, "command": command, "visibility": visibility});
    facts.report.processes.push(serde_json::from_value(process).unwrap());
}

fn set_file(facts: &mut Facts, path: &str, owner: u32, mode: u32) {
    facts.files.as_mut().unwrap().insert(path.into(), Access { owner, mode });
}

/// The checks that fail on the sound node after this change.
fn failing(uid: u32, change: impl FnOnce(&mut Facts)) -> Vec<&'static str> {
    let mut facts = sound(uid);
    change(&mut facts);
    let failed: Vec<_> = Diagnosis::of(&facts).checks.into_iter().filter(|check| check.status != Status::Ok).collect();
    assert!(failed.iter().all(|check| check.remedy.is_some()));
    failed.iter().map(|check| check.name).collect()
}

#[test]
fn each_obstacle_fails_its_own_check_alone() {
    assert!(failing(ALICE, |_| {}).is_empty() && failing(0, |_| {}).is_empty());
    assert_eq!(failing(ALICE, |facts| facts.served.clear()), ["ucx-vfs"]);
    assert_eq!(failing(ALICE, |facts| set_file(facts, "/dev/fuse", 0, 0o600)), ["fuse"]);
    assert_eq!(failing(ALICE, |facts| facts.programs.as_mut().unwrap().truncate(2)), ["fuse"]);
    assert_eq!(failing(ALICE, |facts| set_file(facts, "/tmp/ucx", 1002, 0o700)), ["mount-dir"]);
    assert_eq!(failing(0, |facts| set_file(facts, "/tmp/ucx", ALICE, 0o700)), ["mount-dir"]);
    assert_eq!(failing(ALICE, |facts| facts.files = None), ["files"]);
    assert_eq!(failing(ALICE, |facts| facts.ptrace_scope = 1), ["ptrace"]);
    assert_eq!(failing(0, |facts| facts.ptrace_scope = 3), ["ptrace"]);
    assert_eq!(failing(0, |facts| add_process(facts, "lmp", "denied")), ["denied"]);
}

#[test]
fn what_does_not_hinder_this_user_or_these_jobs_is_no_failure() {
    assert!(failing(ALICE, |facts| set_file(facts, "/tmp/ucx", ALICE, 0o700)).is_empty());
    assert!(failing(ALICE, |facts| facts.kernel_log_error = Some("denied".into())).is_empty());
    assert!(failing(0, |facts| facts.ptrace_scope = 1).is_empty());
    assert!(
        failing(0, |facts| ["stale", "no-ucx", "opted-out"].iter().for_each(|seen| add_process(facts, "a", seen)))
            .is_empty()
    );
    let without_fuse = |facts: &mut Facts| (facts.files, facts.served) = (Some([].into()), [].into());
    let excuses: [fn(&mut Facts); 2] = [|facts| facts.bridged = true, |facts| add_process(facts, "lmp", "observed")];
    assert_eq!(failing(ALICE, without_fuse), ["ucx-vfs", "fuse", "socket-dir"]);
    for excuse in excuses {
        let change = |facts: &mut Facts| {
            without_fuse(facts);
            excuse(facts);
        };
        assert!(failing(ALICE, change).is_empty());
    }
}

#[test]
fn root_is_told_what_a_users_waiting_ranks_lack() {
    let mut facts = sound(0);
    for command in ["lmp", "lmp", "lmp\n\x1b[2J", "lmp", "lmp"] {
        add_process(&mut facts, command, "no-vfs");
    }
    facts.willing = (4200..4205).map(Pid).collect();
    facts.served.clear();
    facts.files.as_mut().unwrap().remove(std::path::Path::new("/run/user/1001"));
    set_file(&mut facts, "/tmp/ucx", 1002, 0o700);
    facts.daemon_error = Some("no daemon answers at /run/qpwatch/qpwatch.sock\nStart one.".into());
    insta::assert_snapshot!(Diagnosis::of(&facts).text());
}
