//! Forwarding tables in their three forms: `.fdbs`, `opensm-lfts.dump` and the output of `dump_fts`.

use anyhow::{Context, Result, bail, ensure};

use super::routes::{NO_ENTRY, Routes};
use crate::ids::Guid;
use crate::input::{Input, word_after};

const LIMIT_MIB: u64 = 32 << 10;

/// The table that is being read.
struct Table {
    switch: usize,
    /// Whether its form closes it with a line of its own. The other form lists every LID instead.
    has_footer: bool,
    whole: bool,
}

pub fn read(input: Input, routes: &mut Routes) -> Result<()> {
    let topology = routes.topology;
    let last_lid = topology.nodes.iter().flat_map(|node| node.cables()).map(|(_, port)| port.lid).max().unwrap_or(0);
    let mut seen = vec![false; routes.switches.len()];
    let mut open = None::<Table>;
    let end = input.lines(LIMIT_MIB, |line| {
        if let Some((lid, rest)) = split_lid(line.text) {
            let table = open.as_mut().context("an entry before any switch, so this is cut or no forwarding table")?;
            let finished = || ["yes", "UNREACHABLE", "UNKNOWN", "!"].iter().any(|end| rest.trim_end().ends_with(end));
            let port = out_port(rest).filter(|_| line.ended || finished());
            routes.set(table.switch, lid, port.context("an entry is cut or damaged")?);
            table.whole |= !table.has_footer && lid >= last_lid;
        } else if let Some((guid, has_footer)) = header(line.text) {
            let switch = topology.find(guid).and_then(|node| routes.switch_at(node));
            let switch = switch
                .with_context(|| format!("switch {guid} is not in the topology, which is cut or from another time"))?;
            ensure!(!std::mem::replace(&mut seen[switch], true), "a second table for switch {guid}");
            open = Some(Table { switch, has_footer, whole: false });
        } else if let Some(table) = &mut open {
            ensure!(!line.text.starts_with("0x"), "an entry is cut or damaged");
            table.whole |= line.text.contains("lids dumped");
        }
        Ok(())
    })?;
    let name = |switch: usize| &topology.nodes[routes.switches[switch]].name;
    match (open, seen.iter().position(|seen| !seen)) {
        (None, _) => {
            bail!("{end}: no forwarding table found; expected a .fdbs file, opensm-lfts.dump or dump_fts output")
        }
        (Some(table), _) if !table.whole => bail!("{end}: the file is cut in the table of {}", name(table.switch)),
        (_, Some(switch)) => {
            bail!("{end}: the file is cut or from another time, as it has no table for {}", name(switch))
        }
        _ => Ok(()),
    }
}

fn header(text: &str) -> Option<(Guid, bool)> {
    match word_after(text, "dump_ucast_routes: Switch ") {
        Some(guid) => Some((Guid::parse(guid)?, false)),
        None => Some((Guid::parse(word_after(text, " guid ").filter(|_| text.contains("Unicast lids"))?)?, true)),
    }
}

/// The first word that is a LID of four digits, and what follows it.
#[inline]
pub fn split_lid(text: &str) -> Option<(u16, &str)> {
    let at_start = |text: &'_ str| match *text.as_bytes() {
        [b'0', b'x' | b'X', a, b, c, d, b' ' | b'\t', ..] => {
            [a, b, c, d].into_iter().try_fold(0, |lid, digit| Some(lid << 4 | char::from(digit).to_digit(16)? as u16))
        }
        _ => None,
    };
    if let Some(lid) = at_start(text) {
        return Some((lid, &text[7..]));
    }
    text.match_indices([' ', '\t']).find_map(|(at, _)| Some((at_start(&text[at + 1..])?, &text[at + 8..])))
}

#[inline]
fn out_port(text: &str) -> Option<u8> {
    let bytes = text.as_bytes();
    match bytes[bytes.iter().position(|byte| !matches!(byte, b' ' | b'\t' | b':'))?..] {
        [a @ b'0'..=b'2', b @ b'0'..=b'9', c @ b'0'..=b'9', ref rest @ ..]
            if !rest.first().is_some_and(u8::is_ascii_digit) =>
        {
            ((a - b'0') * 100).checked_add((b - b'0') * 10 + (c - b'0'))
        }
        ref word => word.starts_with(b"UNREACHABLE").then_some(NO_ENTRY),
    }
}
