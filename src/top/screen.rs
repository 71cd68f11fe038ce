//! Lays the state out on a terminal of any size. Colour adds emphasis, and never says anything alone.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, Wrap};
use unicode_width::UnicodeWidthChar;

use super::panes;
use super::state::{PANES, Page, Pane, State};
use model::report::Status;
use model::report::text::plain;

const KEYS: &str = "e explain  s stacks  a all QPs  f findings  Tab pane  ? help  q quit";
const PAGE_KEYS: &str = "Up/Down scroll  Space next page  q back";
const HELP: &str = include_str!("help.txt");
/// A pane's title and its column names.
const HEADINGS: u16 = 2;

pub fn draw(frame: &mut Frame, state: &mut State, colour: bool) {
    let [head, body, foot] =
        Layout::vertical([Constraint::Length(3), Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    frame.render_widget(header(state), head);
    frame.render_widget(Line::from(if state.page.is_some() { PAGE_KEYS } else { KEYS }).reversed(), foot);
    match page_text(state) {
        Some(text) => page(frame, body, state, &text),
        None => {
            let cursors = PANES.map(|pane| state.cursor(pane));
            let heights = share(body.height, cursors.map(|(_, rows)| rows), state.focus);
            state.stride = heights[state.focus as usize].saturating_sub(HEADINGS).into();
            let areas: [Rect; 4] = Layout::vertical(heights).areas(body);
            for ((pane, area), cursor) in PANES.into_iter().zip(areas).zip(cursors) {
                table(frame, area, state, pane, cursor);
            }
        }
    }
    if !colour {
        for cell in &mut frame.buffer_mut().content {
            cell.set_fg(ratatui::style::Color::Reset);
        }
    }
}

fn style(status: Status) -> Style {
    match status {
        Status::Critical => Style::new().red().bold(),
        Status::Warning => Style::new().yellow(),
        Status::Unknown => Style::new().magenta(),
        Status::Ok => Style::new(),
    }
}

fn line(text: &str, status: Status) -> Line<'static> {
    Line::styled(plain(text).into_owned(), style(status))
}

/// An old report never keeps its status: that could be a false all-clear.
fn header(state: &State) -> Paragraph<'static> {
    let Some(report) = state.node.as_ref().map(|node| &node.report) else {
        let text = format!("UNKNOWN  {}", state.trouble.as_deref().unwrap_or("asking the daemon"));
        return Paragraph::new(line(&text, Status::Unknown)).wrap(Wrap { trim: true });
    };
    let time = report.time.strftime("%H:%M:%S UTC");
    let (status, when, reason) = match (&state.trouble, report.findings.first()) {
        (Some(trouble), _) => (Status::Unknown, format!("OLD DATA, from {time}"), trouble.as_str()),
        (None, Some(finding)) => (report.status, time.to_string(), finding.text.as_str()),
        (None, None) => (report.status, time.to_string(), "No findings."),
    };
    let mut first = line(&format!("{}  {}  {when}", status.to_string().to_uppercase(), report.host), status).bold();
    if !report.complete {
        first.push_span("  incomplete");
    }
    if report.findings.len() > 1 {
        first.push_span(format!("  {} findings", report.findings.len()));
    }
    let counts = report.counts.each().map(|(state, count)| {
        let status = if count > 0 { panes::state_status(state) } else { Status::Ok };
        Span::styled(format!("  {count} {state}"), style(status))
    });
    Paragraph::new(vec![first, line(reason, status), [Span::raw("QPs:")].into_iter().chain(counts).collect()])
}

/// Deals the lines out in turn to the panes that have rows left. The focus goes first and gets two at a time.
fn share(height: u16, rows: [usize; 4], focus: Pane) -> [u16; 4] {
    let wanted = rows.map(|rows| if rows == 0 { 1 } else { rows + usize::from(HEADINGS) });
    let (mut heights, mut lines) = ([0u16; 4], height);
    for _ in 0..height {
        for pane in [focus].into_iter().chain(PANES).map(|pane| pane as usize) {
            if lines > 0 && usize::from(heights[pane]) < wanted[pane] {
                heights[pane] += 1;
                lines -= 1;
            }
        }
    }
    heights
}

/// Builds only the rows that fit, so that a list's length costs next to nothing.
fn table(frame: &mut Frame, area: Rect, state: &State, pane: Pane, (at, total): (usize, usize)) {
    let [top, rest] = Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
    let focused = pane == state.focus;
    let fit = usize::from(area.height.saturating_sub(HEADINGS)).min(total);
    let first = at.saturating_sub(fit / 2).min(total - fit);
    let place = match total {
        0 if state.node.is_none() => "unknown".into(),
        0 => "none".into(),
        _ if fit < total => format!("{} of {total}", at + 1),
        _ => total.to_string(),
    };
    let rule = if focused { "━" } else { "─" };
    let title = format!("{rule} {} ({place}) {}", panes::title(state, pane), rule.repeat(area.width.into()));
    frame.render_widget(line(&title, Status::Ok).patch_style(Style::new().cyan()), top);

    let columns = panes::columns(pane);
    let spare = area.width.saturating_sub(80) / columns.len() as u16;
    let widths: Vec<u16> = columns.iter().map(|(_, width)| width + spare).collect();
    let marked = focused || pane == Pane::Jobs || pane == Pane::Qps || pane == Pane::Ranks && state.rank().is_some();
    let rows = panes::rows(state, pane, first..first + fit).into_iter().zip(first..).map(|(row, index)| {
        let mark = if index == at && marked { ">" } else { "" };
        let cells = row.cells.iter().zip(&widths).map(|(cell, width)| shorten(cell, *width));
        let row = Row::new([mark.to_owned()].into_iter().chain(cells)).style(style(row.status));
        if index == at && focused { row.reversed() } else { row }
    });
    let names = Row::new([""].into_iter().chain(columns.iter().map(|(name, _)| *name))).bold();
    frame.render_widget(Table::new(rows, [1].iter().chain(&widths).copied()).header(names), rest);
}

/// Plain text within `width`. A cut is marked, so that a part of a number is not taken for the whole.
fn shorten(text: &str, width: u16) -> String {
    let mut text = plain(text).into_owned();
    if unicode_width::UnicodeWidthStr::width(text.as_str()) > width.into() {
        text.truncate(fitting(&text, usize::from(width) - 1));
        text.push('…');
    }
    text
}

/// How many bytes of `text` fit into `width` columns.
fn fitting(text: &str, width: usize) -> usize {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    beyond.map_or(text.len(), |(at, _)| at)
}

fn page_text(state: &State) -> Option<String> {
    Some(match state.page.as_ref()? {
        Page::Help => HELP.into(),
        Page::Findings => match state.node.as_ref().map(|node| node.report.findings.as_slice()) {
            None => "No report has come.".into(),
            Some([]) => "No findings.".into(),
            Some(findings) => findings.iter().fold(String::new(), |text, finding| {
                let remedy = finding.remedy.as_ref().map_or(String::new(), |remedy| format!("  {}\n", plain(remedy)));
                text + &format!("{}: {}\n{remedy}\n", finding.status, plain(&finding.text))
            }),
        },
        Page::Explanation { text, trouble, .. } => match (text, trouble.as_deref().map(plain)) {
            (Some(text), None) => text.clone(),
            (Some(text), Some(trouble)) => format!("OLD DATA: {trouble}\n\n{text}"),
            (None, Some(trouble)) => trouble.into_owned(),
            (None, None) => "Asking the daemon".into(),
        },
    })
}

fn page(frame: &mut Frame, area: Rect, state: &mut State, text: &str) {
    let mut lines: Vec<_> = text.lines().flat_map(|line| wrap(&plain(line), area.width.into())).collect();
    let [top, rest] = Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
    state.stride = rest.height.into();
    state.scroll = state.scroll.min(lines.len().saturating_sub(state.stride));
    let last = lines.len().min(state.scroll + state.stride);
    let title = format!("━ Lines {} to {last} of {} {}", state.scroll + 1, lines.len(), "━".repeat(area.width.into()));
    frame.render_widget(Line::from(title).cyan(), top);
    frame.render_widget(Paragraph::new(lines.split_off(state.scroll)), rest);
}

/// Breaks a line at spaces. What follows a label and a gap goes on under itself.
fn wrap(mut text: &str, width: usize) -> Vec<Line<'static>> {
    let value = text.split_once("  ").map_or(text, |(_, value)| value.trim_start());
    let hanging = Some(text.len() - value.len()).filter(|indent| *indent < width / 4).unwrap_or(0);
    let (mut lines, mut indent) = (Vec::new(), 0);
    loop {
        let fit = fitting(text, (width - indent).max(2));
        let gap = text[..fit].rfind(' ').filter(|gap| fit < text.len() && *gap > hanging);
        let (now, later) = text.split_at(gap.map_or(fit, |gap| gap + 1));
        lines.push(Line::from(" ".repeat(indent) + now));
        if later.is_empty() || now.is_empty() {
            return lines;
        }
        (text, indent) = (later, hanging);
    }
}
