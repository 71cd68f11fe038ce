//! What a rank's threads share: its tree, what has been asked of it, and whether it answers.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::tree::{Entry, Tree};

pub struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

pub struct State {
    pub tree: Tree,
    /// FUSE requests of all kinds.
    pub requests: u64,
    /// Opens of files and listings of directories, by path with `*` for each address and index.
    pub touched: BTreeMap<String, u64>,
    /// Whether a request has been taken and is being kept waiting.
    pub holding: bool,
    wedged: bool,
    pub tick: Duration,
    ticked: Instant,
}

impl Shared {
    pub fn new(tree: Tree, tick: Duration) -> Self {
        let (touched, ticked) = (BTreeMap::new(), Instant::now());
        let state = State { tree, requests: 0, touched, holding: false, wedged: false, tick, ticked };
        Self { state: state.into(), released: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_wedged(&self, wedged: bool) {
        self.lock().wedged = wedged;
        self.released.notify_all();
    }

    /// Counts a request, and keeps it for as long as the rank is wedged.
    pub fn take_request(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.requests += 1;
        state.holding = true;
        state = self.released.wait_while(state, |state| state.wedged).unwrap();
        state.holding = false;
        state
    }
}

impl State {
    /// Moves the streams on if it is time to, and says when it next will be.
    pub fn advance(&mut self) -> Duration {
        if self.ticked.elapsed() >= self.tick {
            self.tree.qps.values_mut().for_each(|qp| qp.endpoint.advance());
            self.ticked = Instant::now();
        }
        self.tick.saturating_sub(self.ticked.elapsed())
    }

    pub fn stat(&mut self, path: &str) -> Option<Entry> {
        self.tree.refresh(|iface| iface == path);
        self.tree.get(path)
    }

    pub fn list(&mut self, path: &str) -> Option<Vec<String>> {
        self.note(path);
        self.stat(path).map(|_| self.tree.list(path))
    }

    pub fn open(&mut self, path: &str) -> Option<Entry> {
        self.note(path);
        // On a loaded machine the main thread can be late, and a healthy stream must not then look stalled.
        let late = self.ticked.elapsed() > 2 * self.tick;
        if let Some(qp) = self.tree.qp_at(path).and_then(|(id, _)| self.tree.qps.get_mut(&id)) {
            qp.opens += 1;
            if late || qp.endpoint.is_saturated() {
                qp.endpoint.advance();
            }
        }
        self.tree.get(path)
    }

    fn note(&mut self, path: &str) {
        let parts = path.split('/').map(|part| if part.starts_with(|c: char| c.is_ascii_digit()) { "*" } else { part });
        *self.touched.entry(parts.collect::<Vec<_>>().join("/")).or_default() += 1;
    }
}
