//! `run --watch`: watching with no root and no daemon.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use crate::support::node::{children, fake_vfs, for_all_users, isolated};
use crate::support::ucx::{Loader, Ucx, User};
use crate::support::{Running, json, wait_for};

fn watchers() -> usize {
    let lines = glob::glob("/proc/[0-9]*/cmdline").unwrap().flatten().filter_map(|file| fs::read_to_string(file).ok());
    lines.filter(|line| line.contains("\0--as-watcher\0")).count()
}

#[test]
#[ignore = "needs root and UCX"]
fn one_watcher_serves_all_ranks_and_ends_with_the_last() {
    isolated(|| {
        let user = User::new();
        let mut ranks: Vec<_> = std::thread::scope(|scope| {
            let start = |rank: u32| {
                let mut run = user.run();
                run.args(["--watch", "seen"]).env("SLURM_JOB_ID", "77").env("SLURM_PROCID", rank.to_string());
                run.args(user.loading(Ucx::Debian, "worker wait"));
                scope.spawn(move || Loader::start(&mut run))
            };
            [0, 1, 2].map(start).map(|started| started.join().unwrap()).into()
        });
        wait_for("one watcher", || (watchers() == 1).then_some(()));
        assert!(ranks.iter().all(|rank| children(rank.pid).is_empty()));
        wait_for("a summary", || glob::glob(&format!("{}/seen/77/*.json", user.home.path().display())).unwrap().next())
            .unwrap();

        let mut last = ranks.pop().unwrap();
        assert!(ranks.iter_mut().all(|rank| rank.finish().success()));
        // Several of its looks at the ranks; a slower machine only makes this check weaker.
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(watchers(), 1);
        assert!(last.finish().success());
        wait_for("the watcher's end", || (watchers() == 0).then_some(()));
    });
}

#[test]
#[ignore = "needs root, FUSE and UCX"]
fn a_stall_goes_to_standard_error_and_into_the_summary() {
    isolated(|| {
        let user = User::new();
        let at = |name| user.home.path().join(name);
        fs::write(at("quick.toml"), "[watch]\ninterval = 0.2\nstuck_after = 2\n").unwrap();
        let mut run = user.run();
        run.args(["--watch", "seen", "--config", "quick.toml"]).arg(for_all_users(fake_vfs(), user.home.path()));
        run.args(["stall", "--single", "-p", "trees"]).env("SLURM_JOB_ID", "78").env("SLURM_PROCID", "0");
        let rank = Running::start(run.stdout(Stdio::null()).stderr(File::create(at("stderr")).unwrap()));
        wait_for("the event", || fs::read_to_string(at("stderr")).unwrap().contains("stuck").then_some(()));
        drop(rank);
        wait_for("the watcher's end", || (watchers() == 0).then_some(()));

        // A later step that goes well must not erase it.
        let mut run = user.run();
        run.args(["--watch", "seen"]).env("SLURM_JOB_ID", "78").args(user.loading(Ucx::Debian, "worker wait"));
        let mut later = Loader::start(&mut run);
        let summary = glob::glob(at("seen/78/*.json").to_str().unwrap()).unwrap().next().unwrap().unwrap();
        wait_for("its summary", || fs::read_to_string(&summary).unwrap().contains("\"loader\"").then_some(()));
        assert!(later.finish().success());
        let (code, verdict) = json(user.command(&user.qpwatch).args(["job", "78", "--from", "seen", "--json"]));
        assert_eq!((code, verdict["status"].as_str()), (2, Some("critical")), "{verdict}");
    });
}

#[test]
#[ignore = "needs root, FUSE and UCX"]
fn a_ranks_standard_error_ends_with_it_and_events_go_on_to_another_ranks() {
    isolated(|| {
        let user = User::new();
        let at = |name| user.home.path().join(name);
        fs::write(at("quick.toml"), "[watch]\ninterval = 0.2\nstuck_after = 2\n").unwrap();
        let watched = || {
            let mut run = user.run();
            run.args(["--watch", "seen", "--config", "quick.toml"]).env("SLURM_JOB_ID", "79");
            run
        };
        let mut first = Loader::start(watched().arg(&user.loader).arg("wait").stderr(Stdio::piped()));
        // The second rank becomes one that stalls, once it is told to go on.
        let mut second = watched();
        second.arg(&user.loader).args(["wait", "exec"]).arg(for_all_users(fake_vfs(), user.home.path()));
        second.args(["stall", "--single", "-p", "trees"]).stderr(File::create(at("stderr")).unwrap());
        let second = Loader::start(&mut second);

        let mut stderr = first.running.0.stderr.take().unwrap();
        assert!(first.finish().success());
        let reading = std::thread::spawn(move || std::io::copy(&mut stderr, &mut std::io::sink()));
        wait_for("the end of the first rank's standard error", || reading.is_finished().then_some(()));

        writeln!(second.running.0.stdin.as_ref().unwrap()).unwrap();
        wait_for("the event", || fs::read_to_string(at("stderr")).unwrap().contains("stuck").then_some(()));
    });
}

#[test]
#[ignore = "needs root and UCX"]
fn the_command_runs_even_if_the_watching_cannot() {
    let user = User::new();
    fs::write(user.home.path().join("bad.toml"), "[watch]\nstuck_afer = 2\n").unwrap();
    for (flags, cause) in
        [("--watch /etc/passwd/seen", "/etc/passwd/seen"), ("--watch seen --config bad.toml", "stuck_afer")]
    {
        let output = user.run().args(flags.split(' ')).args(["sh", "-c", "exit 7"]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(7));
        assert!(said.contains(cause) && said.contains("running without --watch"), "{said}");
    }
}
