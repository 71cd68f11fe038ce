//! The activity of real processes, with real UCX over shared memory.

#[path = "../../../../tests/whole/activity/rank.rs"]
mod rank;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use self::rank::{Rank, program, without_perf};
use super::*;
use crate::libraries::{CodeMap, Library};
use model::report::Activity::{Blocked, Computing, Gpu, Io, Polling, Sleeping, Stopped, Unknown};

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Looks until two looks in a row give the activity: the first may catch a rank that is still starting, and a crowded
/// machine may starve one. A look that says the opposite about polling fails at once.
#[track_caller]
fn expect(rank: &Rank, activity: Activity, works: bool) -> ActivityReading {
    let mut seen = Vec::new();
    while seen.len() < 12 {
        let reading = observe(Pid(rank.pid()));
        assert!(seen.is_empty() || activity == Polling || reading.activity != Polling, "{reading:?}");
        assert!(seen.is_empty() || activity != Polling || reading.activity != Computing, "{reading:?}");
        seen.push(reading);
        if let [.., before, last] = seen.as_slice()
            && [before, last].iter().all(|reading| (reading.activity, reading.works) == (activity, works))
        {
            return last.clone();
        }
    }
    panic!("expected {activity} with works = {works}: {seen:#?}");
}

/// Runs a test again by this command, and says whether this is that second run.
fn is_rerun_of(test: &str, command: impl FnOnce(&Path) -> Command) -> bool {
    let rerun = std::env::var_os("QPWATCH_TEST_RERUN").is_some();
    if !rerun {
        let mut command = command(&std::env::current_exe().unwrap());
        let output = command.args([test, "--include-ignored"]).env("QPWATCH_TEST_RERUN", "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("ok. 1 passed"), "{text}");
    }
    rerun
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_poll_loop_is_polling_wherever_else_it_spends_its_time() {
    for behaviour in ["poll", "poll-yield", "poll-eventfd", "poll-nap", "sleep poll", "exit poll"] {
        assert!(expect(&Rank::doing(behaviour), Polling, false).polls_ucx(), "{behaviour}");
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn ucx_perftest_polls() {
    let mut perftest = Command::new("stdbuf");
    perftest.args("-oL ucx_perftest -l -t tag_lat -n 100000000000 -f".split(' ')).env("UCX_TLS", "posix,self");
    let rank = Rank::start(&mut perftest);
    eventually("its first sends", || observe(Pid(rank.pid())).polls_ucx());
    assert!(expect(&rank, Polling, false).polls_ucx());
    let runs_ucx = |pid| CodeMap::read(Pid(pid)).unwrap().has(Library::is_ucx);
    assert!(runs_ucx(rank.pid()) && !runs_ucx(std::process::id()));
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_progress_thread_beside_work_is_polling_and_working() {
    for behaviours in ["compute poll", "compute ucp-wait", "checkpoint poll"] {
        expect(&Rank::doing(behaviours), Polling, true);
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn waiting_on_the_event_descriptor_is_polling() {
    for behaviour in ["ucp-wait", "efd-epoll", "efd-poll", "efd-select", "sleep efd-epoll", "exit ucp-wait"] {
        assert!(expect(&Rank::doing(behaviour), Polling, false).polls_ucx(), "{behaviour}");
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn idle_event_loops_naps_log_lines_and_helper_threads_are_sleep() {
    for behaviours in
        ["sleep", "idle-loop idle-loop", "nap", "log", "sleep async=poll-nap fuse=checkpoint qpwatch-bridge=efd-poll"]
    {
        expect(&Rank::doing(behaviours), Sleeping, false);
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn work_in_the_program_or_in_libc_is_computing() {
    for behaviours in ["compute", "copy", "sleep compute log"] {
        expect(&Rank::doing(behaviours), Computing, true);
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_buffered_checkpoint_is_io_and_a_wait_in_the_kernel_is_blocked() {
    expect(&Rank::doing("checkpoint"), Io, true);
    expect(&Rank::doing("block"), Blocked, false);
}

#[test]
#[ignore = "needs UCX and perf events"]
fn each_library_is_known_by_its_name_even_when_renamed_and_deleted() {
    for (file, name, activity, works, in_ucx) in [
        ("libucp-14c218c5.so.0.0.0", "libucp", Polling, false, true),
        ("libnccl.so.2", "libnccl", Polling, false, false),
        ("libopenblas.so.0", "libopenblas", Computing, true, false),
        ("libgomp.so.1", "libgomp", Sleeping, false, false),
    ] {
        let reading = expect(&Rank::with_library(file, "library-spin"), activity, works);
        assert_eq!((reading.library.as_deref(), reading.polls_ucx()), (Some(name), in_ucx));
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_gpu_runtime_holds_a_rank_that_spins_in_it_but_its_own_threads_do_not() {
    let reading = expect(&Rank::with_library("libcuda.so.1", "library-spin"), Gpu, false);
    assert_eq!((reading.gpu, reading.library.as_deref()), (true, Some("libcuda")));
    assert!(expect(&Rank::with_library("libcuda.so.1", "library-spin poll"), Polling, false).gpu);
    for behaviours in ["sleep", "library-done", "sleep cuda-EvtHandlr=library-spin"] {
        assert!(!expect(&Rank::with_library("libhsa-runtime64.so.1", behaviours), Sleeping, false).gpu);
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_signal_stops_a_rank_and_it_waits_on_as_before() {
    let rank = Rank::doing("efd-poll");
    expect(&rank, Polling, false);
    assert!(!is_frozen(Pid(rank.pid())));
    rank.signal(Signal::STOP);
    eventually("the stop", || is_frozen(Pid(rank.pid())));
    assert_eq!(expect(&rank, Stopped, false).detail, "it is stopped by a signal");
    rank.signal(Signal::CONT);
    expect(&rank, Polling, false);
}

#[test]
#[ignore = "needs root, UCX and perf events"]
fn without_wchan_a_poll_that_was_stopped_is_still_told_from_other_waits_and_a_doubtful_wait_is_unknown() {
    let with_own_mounts = |tests: &Path| {
        let mut command = Command::new("unshare");
        command.arg("-m").arg(tests);
        command
    };
    if is_rerun_of("without_wchan_a_poll_that_was_stopped", with_own_mounts) {
        for (behaviour, activity) in [("efd-poll", Polling), ("timed-wait", Sleeping), ("long-sleep", Sleeping)] {
            let rank = Rank::doing(behaviour);
            rank.hide_wchan();
            expect(&rank, activity, false);
            rank.signal(Signal::STOP);
            expect(&rank, Stopped, false);
            rank.signal(Signal::CONT);
            expect(&rank, activity, false);
        }

        let dir = tempfile::tempdir().unwrap();
        let fifo = dir.path().join("fifo");
        assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        let rank = Rank::start(Command::new(program("rank")).arg("open").env("FILE", fifo));
        expect(&rank, Sleeping, false);
        rank.hide_wchan();
        assert!(expect(&rank, Unknown, false).detail.contains("a file server or a FIFO"));
    }
}

/// A cgroup of one rank, which is thawed and removed at the end.
struct Freezer {
    rank: Option<Rank>,
    group: PathBuf,
    control: (&'static str, [&'static str; 2]),
}

impl Freezer {
    fn set(&self, frozen: bool) {
        std::fs::write(self.group.join(self.control.0), self.control.1[usize::from(frozen)]).unwrap();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.set(false);
        self.rank = None;
        let _ = std::fs::remove_dir(&self.group);
    }
}

#[test]
#[ignore = "needs root, UCX and perf events"]
fn each_cgroup_freezer_of_this_machine_stops_a_rank() {
    let mut freezers = 0;
    for mount in procfs::process::Process::myself().unwrap().mountinfo().unwrap() {
        let control = match mount.fs_type.as_str() {
            "cgroup2" => ("cgroup.freeze", ["0", "1"]),
            "cgroup" if mount.super_options.contains_key("freezer") => ("freezer.state", ["THAWED", "FROZEN"]),
            _ => continue,
        };
        for behaviour in ["poll", "sleep"] {
            let rank = Rank::doing(behaviour);
            let (pid, group) = (Pid(rank.pid()), mount.mount_point.join(format!("qpwatch-test-{}", rank.pid())));
            std::fs::create_dir(&group).unwrap();
            let freezer = Freezer { rank: Some(rank), group, control };
            std::fs::write(freezer.group.join("cgroup.procs"), pid.to_string()).unwrap();
            assert!(!is_frozen(pid));
            freezer.set(true);
            eventually("the freeze", || is_frozen(pid));
            assert_eq!(expect(freezer.rank.as_ref().unwrap(), Stopped, false).detail, "it is frozen by its cgroup");
        }
        freezers += 1;
    }
    assert!(freezers > 0, "this machine has no cgroup freezer");
}

#[test]
#[ignore = "needs UCX and perf events"]
fn ranks_that_share_one_cpu_with_many_others_are_still_told_apart() {
    let cpu = rustix::thread::sched_getcpu().to_string();
    let pinned = |behaviours: &str| {
        Rank::start(Command::new("taskset").args(["-c", &cpu]).arg(program("rank")).args(behaviours.split(' ')))
    };
    let (poller, worker) = (pinned("poll"), pinned("compute"));
    let _crowd = pinned(&["compute"; 12].join(" "));
    expect(&poller, Polling, false);
    expect(&worker, Computing, true);
}

#[test]
#[ignore = "needs UCX and perf events"]
fn without_perf_a_rank_that_runs_is_unknown_and_the_others_are_still_known() {
    if is_rerun_of("without_perf_a_rank_that_runs", |tests| without_perf(tests)) {
        for behaviour in ["poll", "compute", "poll-nap"] {
            let detail = expect(&Rank::doing(behaviour), Unknown, false).detail;
            assert!(
                detail.contains("perf events are forbidden") && detail.contains("allow perf_event_open"),
                "{detail}"
            );
        }
        expect(&Rank::doing("sleep"), Sleeping, false);
        expect(&Rank::doing("ucp-wait"), Polling, false);
        expect(&Rank::doing("checkpoint"), Io, true);
    }
}

#[test]
#[ignore = "needs root, UCX and perf events"]
fn an_ordinary_user_sees_their_own_ranks_and_no_others() {
    let dir =
        tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755)).tempdir().unwrap();
    let as_nobody = |tests: &Path| {
        program("rank");
        assert!(Command::new("cp").arg(tests).arg(dir.path().join("tests")).status().unwrap().success());
        let mut command = Command::new(dir.path().join("tests"));
        command.uid(65534).gid(65534).current_dir("/");
        command
    };
    if is_rerun_of("an_ordinary_user_sees_their_own_ranks", as_nobody) {
        // Debian's kernels forbid perf to users by default.
        expect(&Rank::doing("poll"), if try_perf().is_ok() { Polling } else { Unknown }, false);
        expect(&Rank::doing("ucp-wait"), Polling, false);
        expect(&Rank::doing("exit checkpoint"), Io, true);
        let reading = observe(Pid(std::os::unix::process::parent_id()));
        assert!(reading.activity == Unknown && reading.detail.contains("as root"), "{reading:?}");
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_process_that_has_exited_is_unknown_and_not_frozen() {
    let pid = Pid(Rank::doing("sleep").pid());
    assert_eq!((observe(pid), is_frozen(pid)), (unknown("it has exited".into()), false));
}
