//! `docs/tutorial.md`, as a user without root. `demo.rs` and `packages.rs` run the commands of its first step.

use std::fs::{self, File};
use std::process::Command;

use rustix::process::Signal;

use crate::slurm::cluster::shell;
use crate::support::manual::blocks;
use crate::support::node::{USERS, for_all_users, isolated};
use crate::support::{QPWATCH, Running, scratch, signal, wait_for};

/// Without the figures and the spacing that differ from run to run. Ranks and line numbers have one digit, and stay.
fn shape(line: &str) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap().to_owned();
    let words: Vec<_> = line.split_whitespace().map(|word| if word == host { "laptop" } else { word }).collect();
    let is_figure = |(place, word): (usize, &&str)| {
        word.matches(char::is_numeric).count() > 1
            || word.starts_with("launcher-")
            || words.get(place + 1) == Some(&"s")
    };
    words.iter().enumerate().map(|word| if is_figure(word) { "N" } else { word.1 }).collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs root, to be another user, and Open MPI"]
fn the_commands_print_what_the_tutorial_shows() {
    isolated(|| {
        let home = scratch();
        for_all_users(QPWATCH, home.path());
        std::os::unix::fs::chown(&home, Some(USERS[0]), None).unwrap();
        let typed = |line: &str| -> Command {
            let mut shell = shell(USERS[0], line);
            shell.env("HOME", home.path()).env("TMPDIR", home.path()).current_dir(&home);
            shell.env("PATH", format!("{}:/usr/bin:/bin", home.path().display()));
            shell
        };
        let press_ctrl_c = |mut job: Running| {
            signal(job.pid(), Signal::INT);
            wait_for("the job to end", || job.0.try_wait().unwrap());
        };
        let (terminal, mut job, mut answers) = (home.path().join("terminal"), None, 0);
        for (language, text) in blocks(include_str!("../../docs/tutorial.md")) {
            if text.starts_with("mpirun") {
                let mut mpirun = typed(&format!("exec {text}"));
                job = Some(Running::start(mpirun.stderr(File::create(&terminal).unwrap())));
            } else if language == "sh" {
                assert!(typed(&text).status().unwrap().success(), "{text}");
            } else {
                let (command, shown) = text.strip_prefix("$ ").unwrap().split_once('\n').unwrap();
                if command.contains("--from") {
                    let has_reported = || fs::read_to_string(&terminal).unwrap().contains("has made no progress");
                    wait_for("the watcher's report", || has_reported().then_some(()));
                    press_ctrl_c(job.take().unwrap());
                }
                wait_for(shown, || {
                    let printed = String::from_utf8(typed(command).output().unwrap().stdout).unwrap();
                    println!("{printed}");
                    let is_printed = |line: &str| line == "..." || printed.lines().any(|it| shape(it) == shape(line));
                    shown.lines().all(is_printed).then_some(())
                });
                job.take().into_iter().for_each(press_ctrl_c);
                answers += 1;
            }
        }
        assert_eq!(answers, 2);
    });
}
