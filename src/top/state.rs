//! What is shown and selected, and how answers and keys change it. No I/O.

use std::collections::BTreeSet;
use std::time::Instant;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::feed::Answer;
use super::history::History;
use super::node::{Group, Node, identity};
use model::report::{Process, Qp, Workload};
use model::units::Pid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pane {
    #[default]
    Jobs,
    Ranks,
    Qps,
    Ports,
}

pub const PANES: [Pane; 4] = [Pane::Jobs, Pane::Ranks, Pane::Qps, Pane::Ports];

/// Text that covers the panes.
pub enum Page {
    Help,
    Findings,
    Explanation { of: Subject, text: Option<String>, trouble: Option<String> },
}

pub enum Subject {
    Qp(String),
    Job(String),
}

/// Every QP of one job, which is fetched only while it is wanted.
pub struct Listing {
    pub owner: Workload,
    pub qps: Option<Answer<Vec<Qp>>>,
}

#[derive(Default)]
pub struct State {
    /// None until the first answer.
    pub node: Option<Node>,
    /// Why `node` is missing or old.
    pub trouble: Option<String>,
    pub history: History,
    pub listing: Option<Listing>,
    pub page: Option<Page>,
    /// The page's first line on the screen.
    pub scroll: usize,
    /// How far PageUp and PageDown go.
    pub stride: usize,
    pub focus: Pane,
    pub quit: bool,
    // A selection names its row, so that it stays put when rows change places. None follows the worst.
    job: Option<Workload>,
    rank: Option<Pid>,
    qp: Option<String>,
    port: usize,
}

impl State {
    pub fn take_report(&mut self, answer: Answer<Node>, now: Instant) {
        self.trouble = answer.as_ref().err().cloned();
        let Ok(node) = answer else { return };
        self.history.record(node.groups.iter().flat_map(|group| &group.ranks), now);
        self.node = Some(node);
        if self.job.is_some() && self.chosen_group().is_none() {
            self.choose_job(None);
        }
    }

    pub fn take_listing(&mut self, answer: Answer<Vec<Qp>>) {
        if let Some(listing) = &mut self.listing {
            listing.qps = Some(answer);
        }
    }

    /// The last explanation stays when its QP or its job has gone.
    pub fn take_explanation(&mut self, answer: Answer<String>) {
        if let Some(Page::Explanation { text, trouble, .. }) = &mut self.page {
            *trouble = answer.as_ref().err().cloned();
            *text = answer.ok().or(text.take());
        }
    }

    pub fn groups(&self) -> &[Group] {
        self.node.as_ref().map_or(&[], |node| &node.groups)
    }

    fn chosen_group(&self) -> Option<usize> {
        let chosen = identity(self.job.as_ref()?);
        self.groups().iter().position(|group| identity(&group.job.owner) == chosen)
    }

    pub fn group(&self) -> Option<&Group> {
        self.groups().get(self.chosen_group().unwrap_or(0))
    }

    pub fn ranks(&self) -> &[Process] {
        self.group().map_or(&[], |group| &group.ranks)
    }

    /// The rank to which the QPs are narrowed.
    pub fn rank(&self) -> Option<&Process> {
        self.ranks().iter().find(|rank| Some(rank.pid) == self.rank)
    }

    pub fn qps(&self) -> Vec<&Qp> {
        let all = match (&self.listing, &self.node) {
            (Some(Listing { qps: Some(Ok(qps)), .. }), _) => qps,
            (_, Some(node)) => &node.report.qps,
            _ => return Vec::new(),
        };
        let ranks = self.rank().map_or(self.ranks(), std::slice::from_ref);
        let pids: BTreeSet<_> = ranks.iter().map(|rank| rank.pid).collect();
        all.iter().filter(|qp| pids.contains(&qp.pid)).collect()
    }

    /// The selected row of a pane, and how many rows it has.
    pub fn cursor(&self, pane: Pane) -> (usize, usize) {
        let (at, rows) = match pane {
            Pane::Jobs => (self.chosen_group(), self.groups().len()),
            Pane::Ranks => (self.ranks().iter().position(|rank| Some(rank.pid) == self.rank), self.ranks().len()),
            Pane::Qps => {
                let qps = self.qps();
                (self.qp.as_ref().and_then(|id| qps.iter().position(|qp| qp.id == *id)), qps.len())
            }
            Pane::Ports => (Some(self.port), self.node.as_ref().map_or(0, |node| node.report.ports.len())),
        };
        (at.unwrap_or(0).min(rows.saturating_sub(1)), rows)
    }

    pub fn press(&mut self, key: KeyEvent) {
        let stride = self.stride.max(1) as isize;
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => self.quit = true,
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-stride),
            KeyCode::PageDown | KeyCode::Char(' ') => self.step(stride),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q') if self.page.is_some() => self.page = None,
            KeyCode::Char('?' | 'h') => self.open(Page::Help),
            KeyCode::Char('f') => self.open(Page::Findings),
            _ if self.page.is_some() => {}
            KeyCode::Char('q') => self.quit = true,
            KeyCode::Tab | KeyCode::Right => self.turn(1),
            KeyCode::BackTab | KeyCode::Left => self.turn(PANES.len() - 1),
            KeyCode::Enter if matches!(self.focus, Pane::Jobs | Pane::Ranks) => {
                self.step(0);
                self.turn(1);
            }
            KeyCode::Enter if self.focus == Pane::Qps => self.explain(),
            KeyCode::Char('e') => self.explain(),
            KeyCode::Char('s') => self.explain_job(),
            KeyCode::Char('a') if self.listing.is_some() => self.listing = None,
            KeyCode::Char('a') => {
                self.hold_job();
                self.listing = self.job.clone().map(|owner| Listing { owner, qps: None });
            }
            KeyCode::Esc => {
                self.choose_job(None);
                self.focus = Pane::Jobs;
            }
            _ => {}
        }
    }

    fn turn(&mut self, by: usize) {
        self.focus = PANES[(self.focus as usize + by) % PANES.len()];
    }

    fn open(&mut self, page: Page) {
        (self.page, self.scroll) = (Some(page), 0);
    }

    /// The selected QP, or the job if it shows none.
    fn explain(&mut self) {
        match self.qps().get(self.cursor(Pane::Qps).0).map(|qp| qp.id.clone()) {
            Some(qp) => self.open(Page::Explanation { of: Subject::Qp(qp), text: None, trouble: None }),
            None => self.explain_job(),
        }
    }

    fn explain_job(&mut self) {
        let owner = self.group().map(|group| &group.job.owner);
        if let Some(job) = owner.and_then(|owner| owner.job_alias.clone().or(owner.name())) {
            self.open(Page::Explanation { of: Subject::Job(job), text: None, trouble: None });
        }
    }

    fn step(&mut self, by: isize) {
        if self.page.is_some() {
            self.scroll = self.scroll.saturating_add_signed(by);
            return;
        }
        let (at, rows) = self.cursor(self.focus);
        let Some(last) = rows.checked_sub(1) else { return };
        let to = at.saturating_add_signed(by).min(last);
        match self.focus {
            Pane::Jobs if to != at => self.choose_job(Some(self.groups()[to].job.owner.clone())),
            Pane::Jobs => {}
            Pane::Ranks => self.rank = Some(self.ranks()[to].pid),
            Pane::Qps => self.qp = Some(self.qps()[to].id.clone()),
            Pane::Ports => return self.port = to,
        }
        self.hold_job();
    }

    /// Keeps the job that is shown, even if another becomes worse.
    fn hold_job(&mut self) {
        self.job = self.group().map(|group| group.job.owner.clone());
    }

    fn choose_job(&mut self, job: Option<Workload>) {
        (self.job, self.rank, self.qp, self.listing) = (job, None, None, None);
    }
}
