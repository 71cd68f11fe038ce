//! Diagnoses of nodes that are hard to build for real.

use rustix::thread::CapabilitySet;

use super::child::Access;
use super::daemon::RootDaemon;
use super::slurm::Slurm;
use super::*;
use model::units::Pid;

const ALICE: u32 = 1001;

/// A node on which all is well for this user, and no job runs.
fn sound(uid: u32) -> Facts {
    let files = [("/dev/fuse", 0, 0o666), ("/tmp/ucx", 0, 0o1777), ("/run/user/1001", ALICE, 0o700)];
    Facts {
        uid,
        served: [ALICE].into(),
        slurm: Some(Slurm::default()),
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
    assert_eq!(failing(0, |facts| set_file(facts, "/dev/fuse", 0, 0o600)), ["fuse"]);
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

/// A node that has no UCX with FUSE, and these lines in its plugstack.conf.
fn with_plugstack(facts: &mut Facts, lines: &[&str]) {
    (facts.files, facts.programs, facts.served) = (Some([].into()), Some(Vec::new()), [].into());
    slurm(facts).plugstack = lines.iter().map(|line| line.split(' ').map(String::from).collect()).collect();
}

fn slurm(facts: &mut Facts) -> &mut Slurm {
    facts.slurm.as_mut().unwrap()
}

const PLUGIN: &str = "optional /usr/lib/qpwatch/spank_qpwatch.so";
const PYXIS: &str = "required /usr/lib/slurm/spank_pyxis.so";

#[test]
fn an_idle_node_passes_with_any_one_way_of_publishing() {
    let ways: [fn(&mut Facts); 3] = [
        |facts| with_plugstack(facts, &[PLUGIN]),
        |facts| {
            with_plugstack(facts, &[]);
            slurm(facts).task_prolog = Some("/etc/slurm/qpwatch-task-prolog".into());
        },
        |facts| (facts.prolog_starts_vfs, facts.served) = (true, [].into()),
    ];
    for way in ways {
        assert!(failing(0, way).is_empty() && failing(ALICE, way).is_empty());
    }
}

#[test]
fn one_cause_gives_one_line_whether_or_not_a_job_runs() {
    let failing_with = |plugstack: &[&str], job: bool| {
        failing(0, |facts| {
            with_plugstack(facts, plugstack);
            if job {
                add_process(facts, "lmp", "no-vfs");
            }
        })
    };
    assert_eq!(failing_with(&[], false), ["ucx"]);
    assert_eq!(failing_with(&[], true), ["no-vfs"]);
    assert_eq!(failing_with(&[PLUGIN], true), ["no-vfs"]);
    for job in [false, true] {
        assert_eq!(failing_with(&["include /usr/lib/qpwatch/spank.conf"], job), ["rollout"]);
    }
    let refused =
        |facts: &mut Facts| (facts.config_error, facts.daemon_error) = (Some("typo".into()), Some("none".into()));
    assert_eq!(failing(0, refused), ["config"]);
}

#[test]
fn a_set_up_that_harms_containers_or_leaves_them_out_fails() {
    let failing_with = |plugstack: &[&str], change: fn(&mut Slurm)| {
        failing(0, |facts| {
            with_plugstack(facts, plugstack);
            slurm(facts).enroot_mounts_bridge = true;
            change(slurm(facts));
        })
    };
    assert!(failing_with(&[PYXIS, PLUGIN], |_| {}).is_empty());
    assert_eq!(failing_with(&[PLUGIN, PYXIS], |_| {}), ["rollout"]);
    assert_eq!(failing_with(&["required spank_qpwatch.so"], |_| {}), ["rollout"]);
    assert_eq!(failing_with(&[PYXIS, PLUGIN], |slurm| slurm.enroot_mounts_bridge = false), ["enroot"]);
    assert_eq!(failing_with(&[PYXIS, PLUGIN], |slurm| slurm.enroot_sets_preload = true), ["enroot"]);
    for plugstack in [[PYXIS], [PLUGIN]] {
        assert_eq!(failing_with(&plugstack, |slurm| slurm.task_prolog = Some("/etc/prolog".into())), ["task-prolog"]);
    }
}

#[test]
fn perf_and_other_users_jobs_are_judged_by_the_daemons_rights_and_not_the_callers() {
    let failing_with = |uid, capabilities| {
        failing(uid, |facts| {
            facts.root_daemon = Some(RootDaemon { pid: 1, capabilities });
            (facts.perf_paranoia, facts.ptrace_scope) = (3, 1);
            facts.perf_refusal = (uid != 0).then(|| ("forbidden".into(), "run as root"));
        })
    };
    for uid in [0, ALICE] {
        assert!(failing_with(uid, CapabilitySet::all()).is_empty());
        assert_eq!(failing_with(uid, CapabilitySet::all() - CapabilitySet::SYS_ADMIN), ["perf"]);
        assert_eq!(failing_with(uid, CapabilitySet::all() - CapabilitySet::SETUID), ["daemon"]);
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
