//! What OpenSM's log says about its latest sweep.

use anyhow::{Result, ensure};

use crate::input::{Input, Place, after, word_after};
use crate::verdict::Verdict;
use model::report::Status;

#[derive(Default)]
pub struct Log {
    pub up: bool,
    /// The engine whose tables are in the switches; `None` until a routing has run to its end.
    pub engine: Option<String>,
    /// The hosts that ftree took for compute nodes, which alone are in the order file.
    pub compute_nodes: Option<usize>,
    /// The engine that gave up before that one took over.
    refusal: Option<Refusal>,
    /// The same for a routing that is under way.
    pending_refusal: Option<Refusal>,
    failed: bool,
    end: Place,
}

struct Refusal {
    engine: String,
    reason: String,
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
            self.refusal = self.pending_refusal.take();
        } else if text.contains("building routing with 'ftree'") || text.contains("Entering DISCOVERING state") {
            (self.up, self.engine, self.pending_refusal) = (false, None, None);
        } else if text.contains("building routing with") {
            (self.up, self.engine) = (false, None);
        } else if text.contains("Errors during initialization") {
            (self.up, self.failed) = (false, true);
        } else if let Some(reason) = after(text, "ERR AB") {
            let reason = format!("ERR AB{}", reason.trim_end_matches(':'));
            self.pending_refusal.get_or_insert(Refusal { engine: "ftree".into(), reason });
        } else if let Some((engine, reason)) =
            after(text, "ucast_mgr_route: ").and_then(|rest| rest.split_once(": cannot "))
        {
            self.pending_refusal.get_or_insert(Refusal { engine: engine.into(), reason: format!("cannot {reason}") });
        } else if text.contains(" of them CNs)") {
            self.compute_nodes = word_after(text, "ports (").and_then(|number| number.parse().ok());
        } else {
            return line.contains("] 0x");
        }
        true
    }

    /// ftree, or its adaptive form in NVIDIA's OpenSM. No other engine writes an order of hosts.
    fn is_fat_tree(&self) -> bool {
        matches!(self.engine.as_deref(), Some("ftree" | "ar_ftree"))
    }

    /// NVIDIA's adaptive engines, its two for Dragonfly+ included.
    pub fn is_adaptive(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine.starts_with("ar_") || engine.starts_with("dfp"))
    }

    /// minhop is what OpenSM uses when no engine is chosen, or all have failed.
    pub fn fell_back(&self) -> bool {
        let Some(engine) = self.engine.as_ref().filter(|_| !self.is_fat_tree()) else { return false };
        engine == "minhop" || self.refusal.is_some()
    }

    /// The site chose an engine that does not balance a shift among hosts, such as NVIDIA's default, ar_updn.
    pub fn chose_another_engine(&self) -> bool {
        self.engine.is_some() && !self.is_fat_tree() && !self.fell_back()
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
        let Some(engine) = &self.engine else { return };
        match &self.refusal {
            Some(refusal) if self.fell_back() => {
                let text = format!("{} gave up ({}) and OpenSM fell back to {engine}", refusal.engine, refusal.reason);
                verdict.add(Status::Critical, text, "restore missing cables, or list the root switches with opensm -a");
            }
            None if self.fell_back() => {
                let text = format!("the subnet is routed by {engine}, which knows nothing of fat trees");
                verdict.add(
                    Status::Critical,
                    text,
                    "run opensm with -R ftree; NVIDIA's with -R ar_updn or -R ar_ftree",
                );
            }
            _ if self.is_adaptive() => {
                let text =
                    format!("{engine} routes adaptively, and the tables show only each destination's static route");
                verdict.add(Status::Ok, text, "");
            }
            _ => {}
        }
    }
}
