//! What the screen shows after answers and keys.

use std::time::Instant;

use proptest::prelude::*;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode::{self, *};
use ratatui::style::Color;

use super::node::Node;
use super::screen;
use super::state::{Page, State};
use crate::example;
use model::report::{Report, Status};

fn showing(report: Report) -> State {
    let mut state = State::default();
    state.take_report(Ok(Node::new(report)), Instant::now());
    state
}

fn cells(state: &mut State, width: u16, height: u16, colour: bool) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen::draw(frame, state, colour)).unwrap().buffer.clone()
}

/// The text of an 80 by 24 screen after `keys`.
fn after(state: &mut State, keys: &[KeyCode]) -> String {
    keys.iter().for_each(|key| state.press((*key).into()));
    let cells = cells(state, 80, 24, false);
    let lines = cells.content.chunks(80).map(|line| line.iter().map(|cell| cell.symbol()).collect::<String>());
    lines.map(|line| line.trim_end().to_owned() + "\n").collect()
}

fn explained(state: &State) -> Option<&str> {
    match &state.page {
        Some(Page::Explanation { of: super::state::Subject::Qp(qp), .. }) => Some(qp),
        _ => None,
    }
}

#[test]
fn a_node_fits_80_by_24_with_the_worst_first() {
    insta::assert_snapshot!(after(&mut showing(example::report()), &[]));
}

#[test]
fn findings_come_with_their_remedies() {
    let screen = after(&mut showing(example::report()), &[Char('f')]);
    assert!(screen.contains("unknown: 1 process publishes no VFS\n  Use qpwatch run.\n"), "{screen}");
}

#[test]
fn colour_can_be_turned_off() {
    let coloured = |colour| {
        cells(&mut showing(example::report()), 80, 24, colour).content.iter().any(|cell| cell.fg != Color::Reset)
    };
    assert!(coloured(true) && !coloured(false));
}

#[test]
fn one_key_explains_the_worst_qp_and_a_selected_rank_narrows_the_choice() {
    let mut state = showing(example::report());
    after(&mut state, &[Char('e')]);
    assert_eq!(explained(&state), Some("4242-17"));
    let screen = after(&mut state, &[Esc, Tab, Down]);
    assert!(screen.contains("QPs of rank 2") && !screen.contains("0x1a2b"), "{screen}");
    after(&mut state, &[Char('e')]);
    assert_eq!(explained(&state), Some("4241-5"));
}

#[test]
fn an_explanation_outlives_its_qp_and_says_so() {
    let mut state = showing(example::report());
    after(&mut state, &[Char('e')]);
    state.take_explanation(Ok("the evidence".into()));
    state.take_explanation(Err("there is no such QP".into()));
    assert!(after(&mut state, &[]).contains("OLD DATA: there is no such QP\n\nthe evidence"));
}

#[test]
fn the_selection_stays_on_its_job_until_that_ends() {
    let mut state = showing(example::report());
    assert!(after(&mut state, &[End, Char('a')]).contains("Asking for all QPs of job 9800"));
    let mut report = example::report();
    report.processes[0].counts.stuck = 5;
    state.take_report(Ok(Node::new(report.clone())), Instant::now());
    assert!(after(&mut state, &[]).contains("> 9800"));
    report.processes.remove(0);
    report.jobs.remove(1);
    state.take_report(Ok(Node::new(report)), Instant::now());
    assert!(after(&mut state, &[]).contains("> 9912") && state.listing.is_none());
}

#[test]
fn an_old_report_is_never_shown_as_ok() {
    let mut state = showing(Report { status: Status::Ok, findings: Vec::new(), ..example::report() });
    assert!(after(&mut state, &[]).starts_with("OK"));
    state.take_report(Err("no daemon answers".into()), Instant::now());
    let screen = after(&mut state, &[]);
    assert!(screen.starts_with("UNKNOWN  n017  OLD DATA, from 12:00:00 UTC") && screen.contains("no daemon answers"));
}

#[test]
fn text_from_users_cannot_steer_the_terminal() {
    let hostile = "\x1b[2J\r\n\u{202e}漢字".repeat(9);
    let mut report = example::report();
    report.processes[2].command = Some(hostile.clone());
    report.processes[2].owner.job = Some(hostile.clone());
    report.findings[0].text = hostile;
    let mut state = showing(report);
    for keys in [&[][..], &[Char('f')]] {
        let screen = after(&mut state, keys);
        assert!(screen.contains("\\u{1b}[2J") && !screen.contains(['\x1b', '\r', '\u{202e}']), "{screen}");
    }
}

#[test]
fn a_long_line_of_an_explanation_goes_on_under_its_value() {
    let mut state = showing(example::report());
    after(&mut state, &[Char('e')]);
    state.take_explanation(Ok(format!("Rule  {}end", "word ".repeat(14) + "overflowing ")));
    assert!(after(&mut state, &[]).contains("word\n      overflowing end\n"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..<_>::default()
    })]

    #[test]
    fn any_keys_on_any_screen_keep_the_cursor_on_a_row_while_processes_come_and_go(
        width in 0u16..130,
        height in 0u16..40,
        steps in prop::collection::vec((prop::sample::select(vec![
            Up, Down, PageUp, PageDown, Home, End, Tab, BackTab, Enter, Esc, Char('a'), Char('e'), Char('f'), Char('?'),
        ]), 0usize..5), 1..12),
    ) {
        let mut state = State::default();
        for (key, alive) in steps {
            state.press(key.into());
            cells(&mut state, width, height, true);
            let mut report = example::report();
            report.processes.truncate(alive);
            report.jobs.truncate(alive);
            report.ports.truncate(alive);
            state.take_report(Ok(Node::new(report)), Instant::now());
            let (at, rows) = state.cursor(state.focus);
            prop_assert!(at < rows.max(1));
        }
    }
}
