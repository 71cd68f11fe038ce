//! Whether a process moves data over TCP, as against heartbeats.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::{netlink, proc};
use model::units::Pid;
use sys::pool::lock;

/// Bytes a second on one socket.
const DATA_RATE: f64 = 2e3;
const MOST_DESCRIPTORS: usize = 4096;
/// Looks that begin or end this close together share one list of the node's sockets.
const LIST_LASTS: Duration = Duration::from_millis(150);

/// Bytes sent and received, by the socket's inode.
type Counters = HashMap<u64, u64>;

pub struct TcpTotals {
    at: Instant,
    bytes: Counters,
}

impl TcpTotals {
    pub fn read(pid: Pid) -> Self {
        let thread = sys::live_thread(pid);
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
        if namespace(&thread.to_string()) != namespace("self") {
            // The kernel lists only our own namespace's sockets, so its interfaces stand for one.
            return Self { at: Instant::now(), bytes: [(0, interface_bytes(thread))].into() };
        }
        let inodes = socket_inodes(thread);
        let all = if inodes.is_empty() { Arc::default() } else { all_sockets() };
        let bytes = inodes.into_iter().filter_map(|inode| Some((inode, *all.get(&inode)?))).collect();
        Self { at: Instant::now(), bytes }
    }

    pub fn has_moved_since(&self, earlier: &Self) -> bool {
        // A single heartbeat must not pass for a stream because the look was short.
        let seconds = (self.at - earlier.at).as_secs_f64().max(1.0);
        let growth = |(inode, bytes): (&u64, &u64)| bytes.saturating_sub(*earlier.bytes.get(inode).unwrap_or(&0));
        self.bytes.iter().map(growth).any(|bytes| bytes as f64 >= DATA_RATE * seconds)
    }
}

fn all_sockets() -> Arc<Counters> {
    static LAST: Mutex<Option<(Instant, Arc<Counters>)>> = Mutex::new(None);
    let mut last = lock(&LAST);
    last.take_if(|(at, _)| at.elapsed() > LIST_LASTS);
    last.get_or_insert_with(|| (Instant::now(), netlink::tcp::bytes_by_inode().unwrap_or_default().into())).1.clone()
}

fn socket_inodes(thread: Pid) -> Vec<u64> {
    let inode = |descriptor: u32| {
        let target = std::fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let descriptors = proc::numbered(format!("/proc/{thread}/fd"), MOST_DESCRIPTORS).unwrap_or_default();
    descriptors.into_iter().filter_map(inode).collect()
}

fn interface_bytes(thread: Pid) -> u64 {
    let interfaces = procfs::process::Process::new(thread.0 as i32).and_then(|process| process.dev_status());
    interfaces.unwrap_or_default().values().map(|interface| interface.recv_bytes + interface.sent_bytes).sum()
}
