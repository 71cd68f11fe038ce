//! Who waits for whom, from the receives that NCCL has posted.

use std::collections::BTreeSet;

use super::addresses::Addresses;
use super::part::Part;
use super::unreachable::is_of_a_path;
use model::report::JobState;

/// The nodes that are waited for and wait for nobody. A sender whose packets are lost looks the same, and so does any
/// sender between two messages, so there are none while a QP stalls or the job has traffic.
pub fn last_in_line<'a>(parts: &'a [Part<'a>], addresses: &Addresses<'a>) -> Vec<&'a Part<'a>> {
    let loses_packets = |part: &Part| part.stalls.iter().any(is_of_a_path);
    if parts.iter().any(|part| part.state() == JobState::Communicating || loses_packets(part)) {
        return Vec::new();
    }
    let (mut waited_for, mut waiting) = (BTreeSet::new(), BTreeSet::new());
    for part in parts {
        for &peer in part.ranks.iter().flat_map(|rank| &rank.waits_for) {
            let host = addresses.find(peer).map(|end| end.part.host());
            if host != Some(part.host()) {
                waiting.insert(part.host());
                waited_for.extend(host);
            }
        }
    }
    let is_all_seen = |part: &Part| part.ranks.iter().all(|rank| rank.coverage.is_some() || rank.devices.is_empty());
    let is_last =
        |part: &&Part| waited_for.contains(part.host()) && !waiting.contains(part.host()) && is_all_seen(part);
    parts.iter().filter(is_last).collect()
}
