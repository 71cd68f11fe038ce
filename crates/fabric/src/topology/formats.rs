//! The ways a topology is written: a `.lst` of OpenSM or ibdiagnet, and the output of `ibnetdiscover`.

use anyhow::{Context, Result, bail, ensure};

use super::{Described, NodeType, Topology, port_list};
use crate::ids::Guid;
use crate::input::{Input, after, quoted, word_after};
use crate::rate::Rate;

const LIMIT_MIB: u64 = 512;

struct Cable<'a> {
    near: Described<'a>,
    far: Described<'a>,
    rate: Option<Rate>,
}

pub fn read(input: Input) -> Result<Topology> {
    let mut topology = Topology::default();
    let (mut record, mut origin) = (None::<String>, None);
    let mut system = None;
    let end = input.lines(LIMIT_MIB, |line| {
        let text = line.text;
        if after(text, "{ ").is_some() && text.contains(" Ports:") {
            let cable = listed_cable(text).context("a cable's line is cut or damaged")?;
            topology.connect(cable.near, cable.far, cable.rate)?;
        } else if let Some(guid) = word_after(text, "# Initiated from node ") {
            origin = Guid::parse(guid);
        } else if after(text, "vendid=").is_some() {
            // A node's record starts here, and need not give a system.
            system = None;
        } else if let Some(guid) = word_after(text, "sysimgguid=") {
            system = Guid::parse(guid);
        } else if let Some((head, _)) = node_id(text) {
            if head.contains('[') && head.trim_end().ends_with([']', ')']) {
                let cable = record.as_deref().and_then(|record| discovered_cable(record, text));
                let cable = cable.context("a port's line is cut or damaged")?;
                topology.connect(Described { system, ..cable.near }, cable.far, cable.rate)?;
            } else {
                record = Some(text.into());
            }
        } else if record.is_none() {
            port_list::take_port_line(&mut topology, text)?;
        }
        Ok(())
    })?;
    ensure!(
        !topology.nodes.is_empty(),
        "{end}: no cable found; expected a .lst file or the text that ibnetdiscover prints"
    );
    topology.origin = origin.and_then(|guid| topology.find(guid));
    topology.exclude_parts_of_switches();

    // A cable is listed from both ends, except by ibdiagnet, which lists at least an adapter's only once.
    let ports = || topology.nodes.iter().flat_map(|node| node.cables().map(move |(number, port)| (node, number, port)));
    let twice = ports().any(|(node, _, port)| {
        (!node.is_switch || end.file.contains("opensm-subnet"))
            && port.listed
            && topology.port(port.peer).is_some_and(|far| far.listed)
    });
    let from_ibnetdiscover = record.is_some() || topology.lacks_node_guids;
    if let Some((node, number, _)) = ports().find(|(_, _, port)| !port.listed && (twice || from_ibnetdiscover)) {
        bail!("{end}: the file is cut, as it lacks the line for {} port {number}", node.name);
    }
    Ok(topology)
}

/// `{ CA Ports:01 … {name} LID:0002 PN:01 } { SW … } PHY=4x LOG=ACT SPD=2.5`
fn listed_cable(text: &str) -> Option<Cable<'_>> {
    let (near, rest) = listed_end(text)?;
    let (far, rest) = listed_end(rest)?;
    let speed = word_after(rest, "SPD=")?;
    let rate = word_after(rest, "PHY=").and_then(|width| Rate::parse(&format!("{width} {speed}")));
    Some(Cable { near, far, rate })
}

fn listed_end(text: &str) -> Option<(Described<'_>, &str)> {
    let text = after(text, "{ ")?;
    let (head, rest) = text.split_once('{')?;
    let tail = after(rest, "} LID:")?;
    let hex = |text, marker| u8::from_str_radix(word_after(text, marker)?, 16).ok();
    let end = Described {
        node: Guid::parse(word_after(head, "NodeGUID:")?)?,
        name: &rest[..rest.len() - tail.len() - "} LID:".len()],
        system: word_after(head, "SystemGUID:").and_then(Guid::parse),
        node_type: match head.get(..2)? {
            "SW" => NodeType::Switch,
            "Rt" | "RT" => NodeType::Router,
            _ => NodeType::Adapter,
        },
        port_count: hex(head, "Ports:")?,
        port: hex(tail, "PN:")?,
        port_guid: Guid::parse(word_after(head, "PortGUID:")?)?,
        lid: u16::from_str_radix(tail.split_once(' ')?.0, 16).ok()?,
    };
    Some((end, tail.split_once('}')?.1))
}

/// Splits a line before its node id, such as `"S-b8599f0300b00040"`.
fn node_id(text: &str) -> Option<(&str, &str)> {
    let (head, rest) = text.split_once('"')?;
    matches!(rest.get(..2)?, "S-" | "H-" | "R-").then_some((head, rest))
}

/// From `Switch 8 "S-…" # "leaf04" base port 0 lid 11 lmc 0`, and `[1] "H-…"[1](GUID) # "node013" lid 22 4xSDR`.
fn discovered_cable<'a>(record: &'a str, text: &'a str) -> Option<Cable<'a>> {
    let (own_head, own) = node_id(record)?;
    let (head, far) = node_id(text)?;
    let (far_port, comment) = far.split_once('"')?.1.split_once('#')?;
    let own_comment = own.split_once('#')?.1;
    // A log prefix may hold brackets too, so the port is in the last pair that holds a number.
    let end = |id: &str, port: &str, comment: &'a str, lid: &str| {
        let node = Guid::parse(id.split_once('"')?.0.get(2..)?)?;
        let port_guid = port.trim_end().strip_suffix(')').and_then(|port| Guid::parse(port.rsplit_once('(')?.1));
        Some(Described {
            node,
            name: quoted(comment)?,
            system: None,
            node_type: match id.get(..1)? {
                "S" => NodeType::Switch,
                "R" => NodeType::Router,
                _ => NodeType::Adapter,
            },
            port_count: 0,
            port: port.rsplit('[').find_map(|part| part.split_once(']')?.0.parse().ok())?,
            port_guid: port_guid.unwrap_or(node),
            lid: word_after(lid, "lid ")?.parse().ok()?,
        })
    };
    let own_lid = if own.starts_with('S') { own_comment.rsplit_once('"')?.1 } else { comment };
    let port_count = own_head.split_ascii_whitespace().next_back()?.parse().ok()?;
    let near = Described { port_count, ..end(own, head, own_comment, own_lid)? };
    let after_name = comment.rsplit_once('"')?.1;
    let rate = after_name.split_ascii_whitespace().find_map(Rate::parse);
    Some(Cable { near, far: end(far, far_port, comment, after_name)?, rate })
}
