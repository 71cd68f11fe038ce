//! The live view. Feeds ask the daemon, `State` follows their answers and the keys, and `screen` draws it.

mod feed;
mod history;
mod node;
mod panes;
mod screen;
mod state;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event;
use serde_json::json;

pub use self::feed::Daemon;
use self::feed::Feed;
use self::node::Node;
use self::state::{Page, State, Subject};
use model::report::{Explanation, Report, print};

/// How soon an answer is noticed. Keys are noticed at once.
const TICK: Duration = Duration::from_millis(50);
/// How much longer than usual an answer may take before what is on the screen is called old.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn run(daemon: &Daemon, job: Option<String>, colour: bool) -> anyhow::Result<()> {
    // Taken by a thread, so that `kill` leaves the terminal as it was found.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let killed = std::thread::spawn(move || signals.wait());
    let outcome = ratatui::try_init()
        .and_then(|mut terminal| show(&mut terminal, daemon, job, colour, || killed.is_finished()))
        .context("cannot use the terminal");
    let _ = ratatui::try_restore();
    outcome
}

fn show(
    terminal: &mut DefaultTerminal,
    daemon: &Daemon,
    job: Option<String>,
    colour: bool,
    killed: impl Fn() -> bool,
) -> std::io::Result<()> {
    let mut state = State::default();
    let mut reports = Feed::new(daemon, Node::new);
    let mut listings = Feed::new(daemon, node::worst_first);
    let mut explanations = Feed::new(daemon, |explanation: Explanation| print::explanation(&explanation));
    let mut job_explanations =
        Feed::new(daemon, |report: Report| job::one_node::explanation(&report).map_err(|error| error.to_string()));
    reports.follow(Some(dump(false, job)));
    let mut changed = true;
    while !state.quit && !killed() {
        if changed {
            terminal.draw(|frame| screen::draw(frame, &mut state, colour))?;
        }
        changed = event::poll(TICK)?;
        while event::poll(Duration::ZERO)? {
            if let Some(key) = event::read()?.as_key_press_event() {
                state.press(key);
            }
        }
        listings.follow(state.listing.as_ref().map(|listing| dump(true, listing.owner.name())));
        explanations.follow(match &state.page {
            Some(Page::Explanation { of: Subject::Qp(qp), .. }) => Some(json!({"op": "explain", "qp": qp})),
            _ => None,
        });
        job_explanations.follow(match &state.page {
            Some(Page::Explanation { of: Subject::Job(job), .. }) => Some(dump(false, Some(job.clone()))),
            _ => None,
        });
        changed |= job_explanations.answer().map(|answer| state.take_explanation(answer.flatten())).is_some();
        changed |= reports.answer().map(|answer| state.take_report(answer, Instant::now())).is_some();
        changed |= listings.answer().map(|answer| state.take_listing(answer)).is_some();
        changed |= explanations.answer().map(|answer| state.take_explanation(answer)).is_some();
        if state.trouble.is_none() && reports.overdue() > PATIENCE {
            state.trouble = Some("the daemon is slow to answer".into());
            changed = true;
        }
    }
    Ok(())
}

fn dump(all: bool, job: Option<String>) -> serde_json::Value {
    match job {
        Some(job) => json!({"op": "dump", "all": all, "job": job}),
        None => json!({"op": "dump", "all": all}),
    }
}
