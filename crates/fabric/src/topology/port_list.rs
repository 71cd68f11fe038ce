//! What `ibnetdiscover -p` prints: a line for each port.
//!
//! `CA 2 1 0x0000aa0000000101 4x SDR - SW 11 4 0x0000bb0000000040 ( 'host16 mlx5_0' - 'leaf4' )`

use anyhow::{Context, Result, ensure};

use super::{Described, NodeType, Topology};
use crate::ids::Guid;
use crate::rate::Rate;

/// Passes over a line of any other form.
pub fn take_port_line(topology: &mut Topology, line: &str) -> Result<()> {
    const DAMAGED: &str = "a port's line is cut or damaged";

    let (head, names) = line.split_once('\'').unwrap_or((line, ""));
    let words: Vec<_> = head.split_ascii_whitespace().collect();
    // A log prefix may come first.
    let Some((start, near)) = (0..words.len()).find_map(|at| Some((at, end(&words[at..])?))) else {
        return Ok(());
    };
    topology.lacks_node_guids = true;
    let rest = &words[start + 4..];
    let Some(dash) = rest.iter().position(|word| *word == "-") else {
        // A port without a cable.
        ensure!(names.contains('\''), DAMAGED);
        return Ok(());
    };
    let far = end(&rest[dash + 1..]).context(DAMAGED)?;
    let (near_name, far_name) =
        names.rsplit_once("' )").and_then(|(names, _)| names.split_once("' - '")).context(DAMAGED)?;
    let rate = Rate::parse(&rest[..dash].join(" "));
    topology.connect(Described { name: near_name, ..near }, Described { name: far_name, ..far }, rate)
}

/// From a node's type, a LID, a port's number and its GUID. The name is left empty.
fn end(words: &[&str]) -> Option<Described<'static>> {
    let [node_type, lid, port, guid, ..] = words else { return None };
    let node_type = match *node_type {
        "SW" => NodeType::Switch,
        "CA" => NodeType::Adapter,
        "RT" => NodeType::Router,
        _ => return None,
    };
    let port: u8 = port.parse().ok()?;
    let port_guid = Guid::parse(guid.strip_prefix("0x")?)?;
    // An adapter's ports have GUIDs in a row, so that of its first port can stand for the node.
    let ports_before = if node_type == NodeType::Switch { 0 } else { port.saturating_sub(1) };
    let node = Guid(port_guid.0.wrapping_sub(ports_before.into()));
    Some(Described { node, system: None, name: "", node_type, port_count: 0, port, port_guid, lid: lid.parse().ok()? })
}
