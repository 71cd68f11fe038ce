//! What the parent and its readers say to each other: postcard messages, each behind its length.

use std::time::Duration;

use anyhow::ensure;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::watch::{Input, Order};
use model::evidence::ProcId;
use node::discovery::{Address, Findings, Search};
use node::exits::Ended;

/// A listing of the most queues that a process may have fits, with a sample of each.
const LARGEST_MESSAGE: usize = 32 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// For the node reader: what to look for from now on.
    Search(Search),
    /// Where a process's tree is. Comes before its first order, and again if that changes.
    Open(ProcId, Address),
    Close(ProcId),
    Order(Order),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// With the CPU time that it took.
    Input(Input, Duration),
    /// From the node reader, whenever they change.
    Findings(Findings),
    /// From the node reader, as soon as it knows.
    Ended(Ended),
    /// The reader runs, though it has nothing to say yet.
    Beat,
}

pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> anyhow::Result<()> {
    let start = out.len();
    out.extend([0; 4]);
    *out = postcard::to_extend(message, std::mem::take(out))?;
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    Ok(())
}

/// Takes the whole messages off the front of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &mut Vec<u8>) -> anyhow::Result<Vec<T>> {
    let (mut messages, mut rest) = (Vec::new(), &bytes[..]);
    while let Some((length, body)) = rest.split_first_chunk() {
        let length = u32::from_ne_bytes(*length) as usize;
        ensure!(length <= LARGEST_MESSAGE, "a message of {length} bytes is beyond the limit");
        let Some((message, after)) = body.split_at_checked(length) else { break };
        messages.push(postcard::from_bytes(message)?);
        rest = after;
    }
    bytes.drain(..bytes.len() - rest.len());
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole_and_within_the_limit() {
        let mut bytes = Vec::new();
        ["one", "two"].iter().for_each(|word| encode(word, &mut bytes).unwrap());
        let last = bytes.pop().unwrap();
        assert_eq!(decode::<String>(&mut bytes).unwrap(), ["one"]);
        bytes.push(last);
        assert_eq!(decode::<String>(&mut bytes).unwrap(), ["two"]);
        assert!(decode::<String>(&mut vec![0xff; 4]).is_err());
    }
}
