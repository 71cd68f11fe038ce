//! The fixed vocabularies of reports and events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An enum whose values are spelled the same in JSON, in the journal and for people.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident, $case:tt { $($body:tt)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumIter, strum::IntoStaticStr)]
        #[serde(rename_all = $case)]
        #[strum(serialize_all = $case)]
        $(#[$meta])*
        pub enum $name { $($body)* }
    };
}
pub(crate) use words;

words! {
    /// Ordered so that the greatest wins: a blind spot never hides a fault.
    #[derive(Default)]
    Status, "kebab-case" { #[default] Ok, Unknown, Warning, Critical }
}

impl Status {
    /// The monitoring-plugin convention.
    pub fn exit_code(self) -> std::process::ExitCode {
        match self {
            Self::Ok => 0,
            Self::Warning => 1,
            Self::Critical => 2,
            Self::Unknown => 3,
        }
        .into()
    }
}

words! {
    /// Worst first.
    QpState, "kebab-case" { Stuck, Suspect, Unknown, Unpolled, Active, Idle }
}

words! {
    Visibility, "kebab-case" { Observed, Stale, Unresponsive, Denied, NoVfs, NoUcx, OptedOut }
}

words! {
    Activity, "kebab-case" { Polling, Computing, Gpu, Io, Blocked, Sleeping, Stopped, Unknown }
}

words! {
    Transport, "snake_case" { RcMlx5, DcMlx5, RcVerbs, Ud, Verbs }
}

words! {
    Cause, "kebab-case" { LinkDown, LinkErrors, Retransmitting, ReceiverNotReady, QpError, NotPolling, Unknown }
}

words! {
    #[derive(Default)]
    JobState, "kebab-case" { Communicating, Working, Waiting, Suspended, #[default] Unknown }
}

impl JobState {
    pub fn is_moving(self) -> bool {
        matches!(self, Self::Communicating | Self::Working)
    }
}

words! {
    /// How a process's queues are reached: UCX's tree in one of three ways, or libibverbs' own memory.
    #[schemars(rename = "Source")]
    TreeAccess, "kebab-case" { Mount, Directory, Bridge, Verbs }
}

words! {
    /// Whether counters are read from the process's memory or from its files.
    Method, "kebab-case" { Direct, Vfs }
}

words! {
    /// What kind of call a rank is inside.
    CallKind, "kebab-case" {
        /// It returns once other ranks have done their part: `MPI_Recv`.
        Communication,
        /// A call into a GPU runtime.
        Gpu,
        /// Any other call into a communication library, which a program may repeat while it hangs: `MPI_Test`.
        Poll,
        /// The program's own sleep.
        Sleep,
        /// A wait for a file, a pipe, a lock, a child, or another job.
        Wait,
        /// None: it runs its own code.
        Running,
    }
}

words! {
    /// What shows that a job has made no progress for long enough.
    Basis, "kebab-case" {
        /// No rank's call has returned, and there was no traffic.
        Calls,
        /// No rank's call has returned, but its traffic cannot be seen.
        CallsOnly,
        /// Its RDMA traffic has ceased.
        Silence,
    }
}
