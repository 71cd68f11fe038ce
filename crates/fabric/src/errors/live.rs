//! Running ibqueryerrors, and ibnetdiscover and iblinkinfo for the cables as they are now, under one deadline.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::Options;
use super::scan::{LIMIT_MIB, Scan};
use super::slow::Measured;
use super::syntax::{self, Form};
use crate::input::Input;
use crate::topology::Topology;
use crate::verdict::Verdict;
use model::report::Status;
use sys::command::{self, CannotRun, Output};

/// The fabric as discovery finds it now.
pub struct Present {
    pub topology: Topology,
    /// Where discovery got no answer: ports that look empty, but are not down.
    pub unanswered: Vec<Vec<u8>>,
    /// Every link with what its ends can do, which ibqueryerrors gives only for ports with errors.
    pub links: Vec<Measured>,
}

pub fn scan(options: &Options, verdict: &mut Verdict) -> Result<(Scan, Option<Present>)> {
    let deadline = Instant::now() + options.timeout.0;
    let mut flags = vec!["--report-port"];
    flags.extend(options.clear_errors.then_some("--clear-errors"));
    flags.extend(options.flags.iter().map(String::as_str));
    // Line buffering, or a run that is killed takes its last 4 KiB with it.
    let output =
        run(options, &["stdbuf", "-oL", "ibqueryerrors"], &flags, deadline)
            .or_else(|error| {
                if error.is::<CannotRun>() { run(options, &["ibqueryerrors"], &flags, deadline) } else { Err(error) }
            })
            .map_err(|error| {
                if error.is::<CannotRun>() {
                    error.context("infiniband-diags is needed, or saved output with --from")
                } else {
                    error
                }
            })?;
    match output.status {
        None => {
            let text = format!("ibqueryerrors was stopped at its deadline of {}", options.timeout);
            verdict.add(Status::Unknown, text, "raise --timeout");
        }
        // 1 only means that it listed a port.
        Some(status) if !matches!(status.code(), Some(0 | 1)) => {
            let remedy = "it comes with infiniband-diags, and needs root and an active InfiniBand port (see --device)";
            verdict.add(Status::Unknown, format!("ibqueryerrors failed ({status})"), remedy);
        }
        Some(_) => {}
    }
    if output.overflowed {
        verdict.add(Status::Unknown, format!("ibqueryerrors printed more than the limit of {LIMIT_MIB} MiB"), "");
    }
    let stderr = Input::new("the standard error of ibqueryerrors", &output.stderr[..]);
    let scan = Scan::read(Input::new("the output of ibqueryerrors", &output.stdout[..]), Some(stderr))?;
    let present = discover(options, deadline).map_err(|error| {
        verdict.add(
            // Lost links show only against the cables as they are now.
            if options.topology.is_some() { Status::Unknown } else { Status::Ok },
            format!("only down ports with errors are listed, as ibnetdiscover failed: {error:#}"),
            "",
        );
    });
    let mut present = present.ok();
    if let Some(present) = &mut present {
        match measure_links(options, deadline) {
            Ok(links) => present.links = links,
            Err(error) => {
                let text = "only links with errors are compared with what their ends can do";
                verdict.add(Status::Ok, format!("{text}, as iblinkinfo failed: {error:#}"), "");
            }
        }
    }
    Ok((scan, present))
}

fn measure_links(options: &Options, deadline: Instant) -> Result<Vec<Measured>> {
    let output = run_to_end(options, "iblinkinfo", &["--line"], deadline)?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(syntax::measured_link).collect())
}

fn run_to_end(options: &Options, program: &str, flags: &[&str], deadline: Instant) -> Result<Output> {
    ensure!(Instant::now() < deadline, "no time was left");
    let output = run(options, &[program], flags, deadline)?;
    let status = output.status.context("it passed the deadline")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(status.success(), "{}", stderr.lines().last().unwrap_or(&status.to_string()));
    Ok(output)
}

fn discover(options: &Options, deadline: Instant) -> Result<Present> {
    let output = run_to_end(options, "ibnetdiscover", &[], deadline)?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let unanswered = stderr.lines().filter_map(|line| match syntax::form(line)? {
        Form::FailedPath(failed) => syntax::hops(&failed.path),
        _ => None,
    });
    Ok(Present {
        topology: Topology::read(Input::new("its output", &output.stdout[..]))?,
        unanswered: unanswered.collect(),
        links: Vec::new(),
    })
}

fn run(options: &Options, program: &[&str], flags: &[&str], deadline: Instant) -> Result<Output> {
    let mut command = Command::new(program[0]);
    command.args(&program[1..]).args(flags);
    if let Some(device) = &options.device {
        match device.split_once(':') {
            Some((device, port)) => command.args(["--Ca", device, "--Port", port]),
            None => command.args(["--Ca", device]),
        };
    }
    let left = deadline.saturating_duration_since(Instant::now());
    command::until_interrupted(command::run(&mut command, b"", left, (LIMIT_MIB << 20) as usize - 1))
}
