//! The forms of one line of ibqueryerrors, on either stream.

use super::counters;
use super::report::{Counter, FailedPath, FailedQuery};
use super::slow::Measured;
use crate::ids::{End, Guid, Name, PortNum};
use crate::input::{after, quoted, word_after};
use crate::rate::{Rate, Speed};

pub enum Form<'a> {
    Node {
        name: &'a str,
        heading: Heading,
    },
    Port {
        guid: Guid,
        port: PortNum,
        counters: &'a str,
    },
    Link(LinkInfo),
    NodesChecked(u64),
    PortsChecked {
        all: u64,
        bad: u64,
    },
    QueryFailures(u64),
    Thresholds(&'a str),
    Suppressed(&'a str),
    FailedPath(FailedPath),
    FailedQuery(FailedQuery),
    NoSubnetManager,
    /// Says nothing that another line does not.
    Chatter,
}

pub struct LinkInfo {
    pub down: bool,
    pub peer: Option<End>,
    pub rate: Option<Rate>,
    /// The most that both ends can do.
    pub supported: Option<Rate>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Heading {
    Switch,
    Adapter,
    /// Under `--counters`, which reads no errors.
    Traffic,
}

impl Form<'_> {
    pub fn is_stderr(&self) -> bool {
        matches!(self, Self::FailedPath(_) | Self::FailedQuery(_) | Self::NoSubnetManager | Self::Chatter)
    }
}

pub fn form(text: &str) -> Option<Form<'_>> {
    // A name is free text and may hold any marker, so markers count only before it.
    let head = text.split('"').next()?;
    if let Some(form) = after(head, "GUID 0x").and_then(port) {
        Some(form)
    } else if after(head, "Link info:").is_some() {
        link(text).map(Form::Link)
    } else if let Some(guid) = after(head, "Errors for ").filter(|_| head.len() < text.len()) {
        Some(Form::Node {
            name: quoted(text)?,
            heading: if guid.is_empty() { Heading::Adapter } else { Heading::Switch },
        })
    } else if head.contains("Data Counters for 0x") {
        Some(Form::Node { name: quoted(text)?, heading: Heading::Traffic })
    } else if let Some((head, rest)) = text.split_once(" query failed on ") {
        failed_query(head, rest)
    } else if let Some(rest) = after(text, "(DR path ").filter(|rest| rest.contains("bad status")) {
        failed_path(rest)
    } else if let Some(rest) = after(text, "##") {
        summary(rest.trim())
    } else if text.contains("Query SA failed") {
        Some(Form::NoSubnetManager)
    } else {
        let chatter = ["sim_connect: attached", "_do_madrpc failed", "_do_madrpc: recv failed"];
        chatter.iter().any(|marker| text.contains(marker)).then_some(Form::Chatter)
    }
}

fn port(text: &str) -> Option<Form<'_>> {
    let (head, counters) = text.split_once(':')?;
    let port = match word_after(head, "port")? {
        "ALL" => PortNum::ALL,
        number => PortNum(number.parse().ok()?),
    };
    Some(Form::Port { guid: Guid::parse(head.split_ascii_whitespace().next()?)?, port, counters })
}

/// Appends each `[Name == 7]` or `[Name == 1008 (3.938KB)]`. `None` when the rest of the line is something else.
pub fn counters(end: &End, text: &str, into: &mut Vec<Counter>) -> Option<()> {
    let first = into.len();
    let mut rest = text.trim_ascii();
    while !rest.is_empty() {
        let (entry, tail) = rest.strip_prefix('[')?.split_once(']')?;
        let mut words = entry.split_ascii_whitespace();
        let (name, "==", value) = (words.next()?, words.next()?, words.next()?.parse().ok()?) else { return None };
        // Only 64-bit counters are printed with a rounded value beside them.
        let wide = match words.next() {
            Some(rounded) => rounded.starts_with('(').then_some(true)?,
            None => false,
        };
        let parent = into[first..].last_mut();
        match parent.and_then(|parent| Some((counters::detail(&parent.counter, name)?, parent))) {
            Some((detail, parent)) => _ = parent.details.insert(detail, value),
            None => into.push(Counter::new(end.clone(), name, value, wide)),
        }
        rest = tail.trim_ascii_start();
    }
    (into.len() > first).then_some(())
}

/// `15 1[  ] ==( 4X 2.5 Gbps Active/ LinkUp)==> 0xb8599f0300b00020 5 2[  ] "leaf02" ( Could be 10.0 Gbps)`
fn link(text: &str) -> Option<LinkInfo> {
    let (near, far) =
        text.split_once('>').filter(|(near, _)| near.ends_with(")==")).or_else(|| text.split_once(")==>"))?;
    let mut words = far.split('[').next()?.split_ascii_whitespace();
    let peer = match words.next() {
        Some(guid) => {
            let (guid, port) = (Guid::parse(guid)?, PortNum(words.nth(1)?.parse().ok()?));
            Some(End { guid, node: Name::from(quoted(far)?), port })
        }
        None => None,
    };
    let rate = after(near, "==(").and_then(Rate::parse);
    let supported = rate.zip(far.rsplit_once('"')).map(|(rate, (_, hints))| supported(rate, hints));
    Some(LinkInfo { down: peer.is_none() && near.contains("Down/"), peer, rate, supported })
}

/// The rate, raised by hints such as `(Could be 4X Could be 25.78125 Gbps)`.
fn supported(mut rate: Rate, hints: &str) -> Rate {
    for hint in hints.split("Could be ").skip(1) {
        match hint.split_once('X').and_then(|(lanes, _)| lanes.parse().ok()) {
            Some(lanes) => rate.lanes = lanes,
            None => rate.speed = Speed::parse(hint).unwrap_or(rate.speed),
        }
    }
    rate
}

/// A line of `iblinkinfo --line`: `0xb8599f0300b00040 "leaf04" 11 1[  ]`, and then the same as in ibqueryerrors.
pub fn measured_link(text: &str) -> Option<Measured> {
    let (near, rest) = text.split_at(text.find("] ==(")?);
    let port = near.rsplit_once('[')?.0.split_ascii_whitespace().next_back()?.parse().ok()?;
    let guid = Guid::parse(near.split_ascii_whitespace().next()?)?;
    let from = End { guid, node: quoted(near)?.trim().into(), port: PortNum(port) };
    let info = link(rest)?;
    Some(Measured { from, to: info.peer?, rate: info.rate?, supported: info.supported })
}

fn summary(text: &str) -> Option<Form<'_>> {
    let number_before = |marker| text.split_once(marker)?.0.split_ascii_whitespace().next_back()?.parse().ok();
    if text.starts_with("Summary:") {
        number_before(" nodes checked").map(Form::NodesChecked)
    } else if let Some(all) = number_before(" ports checked") {
        Some(Form::PortsChecked { all, bad: number_before(" ports have")? })
    } else if let Some(list) = text.strip_prefix("Suppressed:") {
        Some(Form::Suppressed(list))
    } else if let Some(list) = text.strip_prefix("Thresholds:") {
        Some(Form::Thresholds(list.trim()))
    } else if text == "(null)" {
        // Printed in place of the thresholds when their file is missing.
        Some(Form::Thresholds(""))
    } else {
        number_before(" PMA query failures").map(Form::QueryFailures)
    }
}

/// `slid 0; dlid 0; 0,1,5,3 Attr 0x11:0) bad status 110; Connection timed out`
fn failed_path(text: &str) -> Option<Form<'_>> {
    let (route, rest) = text.split_once(" Attr ")?;
    let path = route.rsplit([' ', ';']).next()?;
    let status = after(rest, "bad status ")?;
    let (status, error) = status.split_once(';').unwrap_or((status, ""));
    let status = match status.trim().strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16).ok()?,
        None => status.trim().parse().ok()?,
    };
    let (attribute, error) = (rest.split_once(':')?.0.into(), error.trim().into());
    let failed = FailedPath { path: path.into(), status, error, attribute, node: None };
    hops(path).map(|_| Form::FailedPath(failed))
}

/// The ports that a direct route leaves by. It has at most 64.
pub fn hops(path: &str) -> Option<Vec<u8>> {
    let ports: Option<Vec<u8>> = path.split(',').map(|port| port.parse().ok()).collect();
    ports.filter(|ports| ports.len() <= 65).map(|ports| ports[1..].to_vec())
}

/// `print_errors: IB_GSI_PORT_COUNTERS`, and `leaf02, Lid 5 port 255`
fn failed_query<'a>(head: &str, text: &str) -> Option<Form<'a>> {
    let (rest, port) = text.trim_end().rsplit_once(" port ")?;
    let (node, address) = rest.rsplit_once(", ")?;
    Some(Form::FailedQuery(FailedQuery {
        query: head.rsplit(' ').next()?.into(),
        node: node.into(),
        lid: word_after(address, "Lid ").and_then(|lid| lid.parse().ok()),
        port: PortNum(port.parse().ok()?),
    }))
}
