//! One run of ibqueryerrors, put together from its lines.

use anyhow::{Result, bail, ensure};

use super::report::{Counter, Covers, FailedPath, FailedQuery, Unparsed};
use super::syntax::{self, Form, Heading};
use crate::ids::{End, Name, PortNum};
use crate::input::{Input, Line, Place, after};
use crate::rate::Rate;

pub const LIMIT_MIB: u64 = 256;
const UNPARSED_KEPT: usize = 20;

#[derive(Default)]
pub struct Scan {
    pub counters: Vec<Counter>,
    /// Each listed port, in order.
    pub rows: Vec<Row>,
    pub failed_paths: Vec<FailedPath>,
    pub failed_queries: Vec<FailedQuery>,
    pub no_subnet_manager: bool,
    pub nodes_checked: Option<u64>,
    pub ports_checked: Option<u64>,
    pub bad_ports: Option<u64>,
    pub query_failures: u64,
    pub thresholds: String,
    /// From the very last line of a run.
    pub suppressed: Option<Vec<String>>,
    pub unparsed: Vec<Unparsed>,
    pub unparsed_count: u64,
    /// The first line that was not understood and looks as if it reported a fault.
    pub doubtful: Option<Place>,
    pub saw_stderr: bool,
    /// The last line of standard output.
    pub end: Place,
    node: Option<(Name, Heading)>,
}

pub struct Row {
    pub end: End,
    pub heading: Heading,
    /// False where the line with its node's name is missing.
    pub named: bool,
    pub counters: std::ops::Range<usize>,
    pub peer: Option<End>,
    pub down: bool,
    pub rate: Option<Rate>,
    pub supported: Option<Rate>,
}

/// What is carried from line to line within one file.
#[derive(Default)]
struct Reading {
    file: String,
    /// Lines before the first that is understood: a title, unless none follows.
    title: Option<Vec<(u64, String)>>,
    /// The start of a line of standard output, into which standard error broke.
    fragment: String,
}

impl Scan {
    /// `stdout` may hold both streams.
    pub fn read(stdout: Input, stderr: Option<Input>) -> Result<Self> {
        let mut scan = Self { saw_stderr: stderr.is_some(), ..Self::default() };
        scan.end = scan.read_one(stdout)?;
        if let Some(stderr) = stderr {
            scan.read_one(stderr)?;
        }
        let failures = scan.no_subnet_manager || !scan.failed_paths.is_empty() || !scan.failed_queries.is_empty();
        if scan.node.is_none() && scan.rows.is_empty() && scan.nodes_checked.is_none() && !failures {
            match scan.unparsed.first() {
                Some(Unparsed { file, line, text }) => {
                    bail!("{file}, line {line}: expected a report of ibqueryerrors, found: {text}")
                }
                None => bail!("{}: no report of ibqueryerrors found", scan.end),
            }
        }
        Ok(scan)
    }

    fn read_one(&mut self, input: Input) -> Result<Place> {
        let mut reading = Reading { file: input.name().into(), title: Some(Vec::new()), ..Reading::default() };
        let end = input.lines(LIMIT_MIB, |line| self.untangle(line, &mut reading))?;
        for (number, text) in reading.title.into_iter().flatten() {
            self.not_understood(&reading.file, number, &text);
        }
        Ok(end)
    }

    /// Standard output is written in blocks, so in a shared file a warning can land in the middle of one of its lines.
    fn untangle(&mut self, line: Line, reading: &mut Reading) -> Result<()> {
        if let Some(warning) = after(line.text, "ibwarn: [") {
            let (head, text) = line.text.split_at(line.text.len() - warning.len() - "ibwarn: [".len());
            let starts = ["GUID 0x", "Link info:", "Errors for ", "Data Counters for ", "## "];
            let begun = starts.iter().any(|start| head.contains(start) || start.starts_with(head.trim_start()));
            if begun || !reading.fragment.is_empty() {
                reading.fragment += if reading.fragment.is_empty() { head.trim_start() } else { head };
            }
            return self.take(Line { text, ..line }, reading);
        }
        if reading.fragment.is_empty() {
            return self.take(line, reading);
        }
        let text = std::mem::take(&mut reading.fragment) + line.text;
        self.take(Line { text: &text, ..line }, reading)
    }

    fn take(&mut self, line: Line, reading: &mut Reading) -> Result<()> {
        let form = syntax::form(line.text);
        let from_stderr = form.as_ref().is_some_and(Form::is_stderr);
        self.saw_stderr |= from_stderr;
        // A port's line that was cut between two counters would pass for whole.
        if !line.ended && self.nodes_checked.is_none() && self.node.is_some() && !from_stderr {
            return Ok(());
        }
        // Behind a log prefix, the blank line above the summary is not blank.
        if matches!(form, Some(Form::NodesChecked(_))) {
            let prefix_words = line.text.split_whitespace().take_while(|word| *word != "##").count();
            let is_blank = |last: &mut Unparsed| {
                last.line + 1 == line.number && last.text.split_whitespace().count() == prefix_words
            };
            self.unparsed_count -= u64::from(self.unparsed.pop_if(is_blank).is_some());
        }
        if form.map_or(Ok(false), |form| self.apply(form))? {
            reading.title = None;
        } else if let Some(title) =
            reading.title.as_mut().filter(|title| title.len() < 100 && !tells_of_fault(line.text))
        {
            title.push((line.number, line.text.into()));
        } else {
            self.not_understood(&reading.file, line.number, line.text);
        }
        Ok(())
    }

    /// Says whether the line makes sense where it stands.
    fn apply(&mut self, form: Form) -> Result<bool> {
        let opens_run = matches!(form, Form::Node { .. } | Form::NodesChecked(_));
        ensure!(!opens_run || self.nodes_checked.is_none(), "a second run starts here; save each in a file of its own");
        match form {
            Form::Node { name, heading } => self.node = Some((name.into(), heading)),
            Form::Port { guid, port, counters } => {
                // Where the heading was lost, the name above belongs to another node.
                let same = |row: &Row| row.heading != Heading::Switch || row.end.guid == guid;
                let last = |name: &Name| self.rows.last().filter(|row| Name::ptr_eq(&row.end.node, name));
                let node = self.node.clone().filter(|(name, _)| last(name).is_none_or(same));
                let named = node.is_some();
                let (node, heading) = node.unwrap_or_else(|| (guid.to_string().into(), Heading::Switch));
                let (end, first) = (End { guid, node, port }, self.counters.len());
                let whole = syntax::counters(&end, counters, &mut self.counters).is_some();
                self.rows.push(Row {
                    end,
                    heading,
                    named,
                    counters: first..self.counters.len(),
                    peer: None,
                    down: false,
                    rate: None,
                    supported: None,
                });
                return Ok(whole);
            }
            Form::Link(info) => match self.rows.last_mut().filter(|row| row.peer.is_none() && !row.down) {
                Some(row) => {
                    (row.down, row.peer) = (info.down, info.peer);
                    (row.rate, row.supported) = (info.rate, info.supported);
                }
                None => return Ok(false),
            },
            Form::NodesChecked(nodes) => self.nodes_checked = Some(nodes),
            Form::PortsChecked { all, bad } => (self.ports_checked, self.bad_ports) = (Some(all), Some(bad)),
            Form::QueryFailures(failures) => self.query_failures = failures,
            Form::Thresholds(list) => self.thresholds = list.into(),
            Form::Suppressed(list) => self.suppressed = Some(list.split_whitespace().map(Into::into).collect()),
            Form::FailedPath(path) => self.failed_paths.push(path),
            Form::FailedQuery(query) => self.failed_queries.push(query),
            Form::NoSubnetManager => self.no_subnet_manager = true,
            Form::Chatter => {}
        }
        Ok(true)
    }

    fn not_understood(&mut self, file: &str, line: u64, text: &str) {
        let text = text.trim();
        if tells_of_fault(text) {
            self.doubtful.get_or_insert_with(|| Place { file: file.into(), line });
        } else if text.ends_with(['$', '#', '%']) || text.contains("$ ") || text.contains("# ib") {
            // A shell prompt.
            return;
        }
        self.unparsed_count += 1;
        if self.unparsed.len() < UNPARSED_KEPT {
            self.unparsed.push(Unparsed { file: file.into(), line, text: text.chars().take(200).collect() });
        }
    }

    pub fn complete(&self) -> bool {
        self.nodes_checked.is_some() && self.ports_checked.is_some()
    }

    /// As when the ports' lines were picked out with grep.
    pub fn has_only_ports(&self) -> bool {
        self.node.is_none() && self.nodes_checked.is_none() && !self.rows.is_empty()
    }

    pub fn saw(&self, heading: Heading) -> bool {
        self.rows.iter().any(|row| row.heading == heading)
    }

    /// How many ports with errors are listed, as the summary counts them.
    pub fn listed_ports(&self) -> u64 {
        self.rows.iter().filter(|row| row.heading != Heading::Traffic && row.end.port != PortNum::ALL).count() as u64
    }

    /// The output does not name its flags, but its ports per node show them: about 1 for adapters alone, the size of a
    /// switch for switches alone, and 2 to 6 for a whole fabric.
    pub fn covers(&self) -> Option<Covers> {
        let (switches, adapters) = (self.saw(Heading::Switch), self.saw(Heading::Adapter));
        let (nodes, ports) = (self.nodes_checked?.max(1), self.ports_checked?);
        Some(match ports as f64 / nodes as f64 {
            ..1.5 if !switches => Covers::Adapters,
            each @ 8.0.. if !adapters && (each >= 20.0 || ports.is_multiple_of(nodes)) => Covers::Switches,
            _ if nodes == 1 => {
                if adapters {
                    Covers::Adapters
                } else {
                    Covers::Switches
                }
            }
            _ => Covers::All,
        })
    }
}

fn tells_of_fault(text: &str) -> bool {
    let marks = ["GUID 0x", "bad status", "query failed", "iberror", "ibpanic"];
    marks.iter().any(|mark| text.contains(mark)) || text.contains(" == ") && text.contains(']')
}
