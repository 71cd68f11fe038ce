//! What OpenSM's log says about its latest sweep.

use anyhow::{Result, ensure};

use crate::fabric::input::{Input, Place, after, word_after};
use crate::fabric::verdict::Verdict;
use crate::report::Status;

#[derive(Default)]
pub struct Log {
    pub up: bool,
    /// The engine whose tables are in the switches; `None` until a routing has run to its end.
    pub engine: Option<String>,
    /// The hosts that ftree took for compute nodes, which alone are in the order file.
    pub compute_nodes: Option<usize>,
    /// Why ftree refused the fabric.
    refusal: Option<String>,
    failed: bool,
    end: Place,
}

impl Log {
    pub fn read(input: Input) -> Result<Self> {
        let (mut log, mut known) = (Self::default(), false);
        log.end = input.lines(4096, |line| {
            known |= log.take(line.text);
            Ok(())
        })?;
        ensure!(known, "{}: no line of OpenSM's log found", log.end);
        Ok(log)
    }

    /// Says whether the line is OpenSM's.
    fn take(&mut self, line: &str) -> bool {
        let text = after(line, "-> ").unwrap_or(line).trim();
        if text.contains("SUBNET UP") {
            (self.up, self.failed) = (true, false);
        } else if let Some((head, _)) = text.split_once(" tables configured on all switches") {
            (self.up, self.engine) = (false, head.rsplit(' ').next().map(Into::into));
        } else if text.contains("building routing with 'ftree'") || text.contains("Entering DISCOVERING state") {
            (self.up, self.engine, self.refusal) = (false, None, None);
        } else if text.contains("building routing with") {
            (self.up, self.engine) = (false, None);
        } else if text.contains("Errors during initialization") {
            (self.up, self.failed) = (false, true);
        } else if let Some(reason) = after(text, "ERR AB") {
            self.refusal.get_or_insert_with(|| format!("ERR AB{}", reason.trim_end_matches(':')));
        } else if text.contains(" of them CNs)") {
            self.compute_nodes = word_after(text, "ports (").and_then(|number| number.parse().ok());
        } else {
            return line.contains("] 0x");
        }
        true
    }

    pub fn fell_back(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine != "ftree")
    }

    pub fn judge(&self, verdict: &mut Verdict) {
        let end = &self.end;
        if self.failed {
            let text = format!("{end}: the subnet did not come up, as OpenSM met errors during initialization");
            verdict.add(Status::Critical, text, "read the ERR lines of the log");
        } else if !self.up {
            let stage = if self.engine.is_some() { "SUBNET UP" } else { "routing has run to its end" };
            let text = format!("{end}: the log ends before {stage}");
            verdict.add(Status::Unknown, text, "give --wait while OpenSM works, and run it with -d2 to flush its log");
        } else if self.engine.is_none() {
            let text = format!("{end}: the log does not say which engine routed the subnet");
            verdict.add(Status::Unknown, text, "run opensm with -D 0x43");
        }
        if let Some(engine) = self.engine.as_ref().filter(|_| self.fell_back()) {
            let (text, remedy) = match &self.refusal {
                Some(reason) => (
                    format!("ftree gave up ({reason}) and OpenSM fell back to {engine}"),
                    "restore missing cables, or list the root switches with opensm -a",
                ),
                None => (format!("the subnet is routed by {engine}, not ftree"), "run opensm with -R ftree"),
            };
            verdict.add(Status::Critical, text, remedy);
        }
    }
}
