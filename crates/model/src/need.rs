//! What detection asks to have read, and by when.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::evidence::ProcId;
use crate::units::Time;

/// "Read this by this time." A need stands until it is withdrawn, and is met again and again.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub task: Task,
    pub by: Time,
    /// The shortest time from one such read to the next.
    pub gap: Duration,
    /// A verdict waits for it. Other needs are routine, and are met less often where they are dear.
    pub urgent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Process(ProcId, Read),
    Ports,
    /// All the QPs that the kernel shows on a device.
    DeviceQps(String),
}

/// What there is to read of a process. Routine needs are served in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Read {
    /// The queues that wait for a completion.
    Suspects,
    /// The kernel's view of a few of those.
    KernelQps,
    /// Every queue that is listed.
    Sweep,
    Activity,
    /// The call that it is inside.
    Call,
    /// Which queues there are.
    Listing,
}

impl Read {
    pub const ALL: [Self; 6] =
        [Self::Suspects, Self::KernelQps, Self::Sweep, Self::Activity, Self::Call, Self::Listing];

    /// Whether the process's source does it. A source takes one request at a time.
    pub fn is_of_queues(self) -> bool {
        matches!(self, Self::Suspects | Self::Sweep | Self::Listing)
    }
}

/// The queues that `Read::Suspects` is for, by position, most pressing first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Suspects {
    /// These need an observation that is `confirmed`.
    pub confirm: Vec<u32>,
    /// Any observation will do for these.
    pub sample: Vec<u32>,
    /// One of them has changed, as it would if it were being closed.
    pub may_be_closing: bool,
}

/// What `Read::Call` is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallQuestion {
    /// Unwind its stacks, and watch the call that it is inside.
    Locate,
    /// Whether that call has returned.
    Check { with_lines: bool },
}
