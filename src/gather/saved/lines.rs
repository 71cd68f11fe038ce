//! The lines of saved output: which node each came from, and which of them say that a node failed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use job::hostlist;
use sys::words::is_word;

#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub number: usize,
    /// The word before the first `: `, where pdsh and clush put a host and `srun --label` a task's number.
    pub label: Option<&'a str>,
    pub text: &'a str,
}

/// The lines that are not blank, less the marks of quoted mail.
pub fn split(text: &str) -> impl Iterator<Item = Line<'_>> {
    let lines = text.lines().zip(1..).flat_map(|(line, number)| line.split('\r').map(move |part| (part, number)));
    lines.filter(|(line, _)| !line.trim_start().is_empty()).map(|(line, number)| {
        let line = line.trim_start_matches("> ");
        match split_label(line) {
            Some((label, text)) => Line { number, label: Some(label), text },
            None => Line { number, label: None, text: line },
        }
    })
}

fn split_label(line: &str) -> Option<(&str, &str)> {
    let (label, rest) = line.trim_start().split_once(':')?;
    Some((label, rest.strip_prefix(' ')?)).filter(|_| is_word(label, "._-@"))
}

/// The lines of one source, joined. A launcher mixes the lines of its nodes, and may break one anywhere.
#[derive(Default)]
pub struct Stream<'a> {
    pub text: String,
    /// Each line, with its offset in `text`.
    lines: Vec<(usize, Line<'a>)>,
}

impl<'a> Stream<'a> {
    /// One stream for each label. A line without a label continues the line before it.
    pub fn gather(lines: &[Line<'a>]) -> Vec<Self> {
        let mut streams = BTreeMap::<_, Self>::new();
        let mut label = None;
        for line in lines {
            label = line.label.or(label);
            let stream = streams.entry(label).or_default();
            stream.lines.push((stream.text.len(), *line));
            stream.text.push_str(line.text);
        }
        streams.into_values().collect()
    }

    /// The line that holds `offset`, and whether it begins there.
    pub fn line_at(&self, offset: usize) -> (Line<'a>, bool) {
        let (start, line) = self.lines[self.lines.partition_point(|(start, _)| *start <= offset) - 1];
        (line, start == offset)
    }
}

/// What a line that is no part of a report has to say.
pub enum Complaint {
    /// These hosts failed, unless their reports are there after all.
    OfHosts(Vec<String>),
    /// Some node failed, and the line does not say which.
    Unattributed,
}

impl Line<'_> {
    /// The label, if it is likely a host's name and not the first word of a title.
    pub fn host(&self) -> Option<&str> {
        let is_name = |label: &str| label.starts_with(|c: char| c.is_ascii_lowercase()) && !label.contains('@');
        self.label.filter(|label| is_name(label) || label.parse::<IpAddr>().is_ok())
    }

    /// The label as the name of a node: a host, or a task of srun.
    pub fn source(&self) -> Option<String> {
        self.label.map(|label| if label.parse::<u32>().is_ok() { format!("task {label}") } else { label.to_owned() })
    }

    /// `from_launcher`: the text has reports with labels, so that other labels are nodes too.
    pub fn complaint(&self, from_launcher: bool) -> Option<Complaint> {
        let label = self.label.filter(|_| !self.text.contains("{\""))?;
        let hosts_before_colon = |text: &str| {
            let hosts = text.split_once(':')?.0.split(" (").next().filter(|hosts| !hosts.contains(' '))?;
            hostlist::expand(hosts).ok().map(Complaint::OfHosts)
        };
        match label {
            "srun" => hosts_before_colon(self.text.strip_prefix("error: ")?).or(Some(Complaint::Unattributed)),
            _ if label == "clush" || label.starts_with("pdsh@") => {
                hosts_before_colon(self.text).or(Some(Complaint::Unattributed))
            }
            "qpwatch" | "ssh" | "bash" | "sh" => Some(Complaint::Unattributed),
            _ => {
                let is_task = label.parse::<u32>().is_ok();
                let is_numbered_host = self.host().is_some() && label.contains(|c: char| c.is_ascii_digit());
                let is_node = self.text.starts_with("qpwatch: ")
                    || is_numbered_host
                    || (from_launcher && (is_task || self.host().is_some()));
                is_node.then(|| Complaint::OfHosts(self.source().into_iter().collect()))
            }
        }
    }

    /// Whether it is the headline of a report that was printed for people, without --json.
    pub fn is_headline(&self) -> bool {
        let starts = ["OK on ", "WARNING on ", "CRITICAL on ", "UNKNOWN on "];
        self.label.is_none() && starts.iter().any(|start| self.text.starts_with(start))
    }
}
