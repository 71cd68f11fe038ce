//! The ways in which `tests/softmlx5/programs/allreduce.c` is brought to an end, and the right verdict on each.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::mlx5::support::adapter::{command_on, control};
use crate::support::wait_for;

pub const NODES: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    DroppedPackets,
    /// The same, in a job whose bridge does not learn its peers.
    DroppedPacketsToUnknownPeers,
    FailedQp,
    Crash,
    Killed,
    OutOfMemory,
    Abort,
    Cancelled,
    Normal,
}

impl Fate {
    /// For `env`, before the rank's command.
    pub fn variables(self) -> &'static str {
        if self == Self::DroppedPackets { "QPWATCH_PEERS=1" } else { "QPWATCH_PEERS=0" }
    }

    /// The job runs in `dir`, and prints to `output` there. `rank_1` is that rank's pid on node 2.
    pub fn bring_about(self, dir: &Path, rank_1: u64) {
        let make = |file: &str| fs::write(dir.join(file), "").unwrap();
        match self {
            Self::DroppedPackets | Self::DroppedPacketsToUnknownPeers => {
                make("pause");
                wait_for_line(dir, "paused");
                control("drop node 3");
                fs::remove_file(dir.join("pause")).unwrap();
            }
            Self::FailedQp => _ = control("fail node 2"),
            Self::Killed => {
                assert!(command_on(Some(2), "kill").args(["-9", &rank_1.to_string()]).status().unwrap().success())
            }
            Self::Crash => make("crash"),
            Self::OutOfMemory => make("hog"),
            Self::Abort => make("abort"),
            Self::Normal => make("finish"),
            Self::Cancelled => unreachable!("that takes a scheduler"),
        }
    }

    #[track_caller]
    pub fn assert_is_told(self, verdict: &Value, text: &str) {
        println!("{self:?}:\n{text}");
        let (end, suspect) = (&verdict["end"], &verdict["suspects"][0]);
        let (kind, status) = match self {
            Self::DroppedPackets | Self::DroppedPacketsToUnknownPeers | Self::FailedQp => ("transport", "critical"),
            Self::Crash | Self::Killed => ("signal", "warning"),
            Self::OutOfMemory => ("out-of-memory", "warning"),
            Self::Abort => ("exit", "warning"),
            Self::Cancelled => ("cancelled", "ok"),
            Self::Normal => ("normal", "ok"),
        };
        assert_eq!(
            json!([end["kind"], verdict["status"], verdict["ranks"]]),
            json!([kind, status, NODES]),
            "{verdict}"
        );
        match self {
            Self::DroppedPackets => assert_eq!(json!([suspect["host"], suspect["rank"]]), json!(["node3", null])),
            Self::DroppedPacketsToUnknownPeers => assert!(text.contains("which side is at fault is unknown")),
            Self::Cancelled | Self::Normal => assert_eq!(json!([end["rank"], verdict["suspects"]]), json!([null, []])),
            _ => {
                assert_eq!(json!([end["rank"], end["host"], suspect["rank"]]), json!([1, "node2", 1]), "{verdict}");
                assert_eq!(verdict["suspects"].as_array().unwrap().len(), 1);
                assert!(text.contains("rank 1 on node2 ended first"));
            }
        }
    }
}

pub fn wait_for_line(dir: &Path, line: &str) {
    wait_for(line, || fs::read_to_string(dir.join("output")).ok()?.lines().any(|it| it == line).then_some(()));
}

/// A cgroup whose processes may have 300 MiB.
pub struct MemoryLimit(PathBuf);

impl MemoryLimit {
    pub fn create(user: u32) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, limit, swap) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => (format!("/sys/fs/cgroup/memory{own}"), "memory.limit_in_bytes", "memory.swappiness"),
            None => ("/sys/fs/cgroup".into(), "memory.max", "memory.swap.max"),
        };
        let this = Self(tempfile::Builder::new().prefix("qpwatch-test").tempdir_in(parent).unwrap().keep());
        fs::set_permissions(&this.0, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        fs::write(this.0.join(limit), "300M").unwrap();
        // The file is missing where there is no swap to account for.
        let _ = fs::write(this.0.join(swap), "0");
        std::os::unix::fs::chown(this.processes(), Some(user), None).unwrap();
        this
    }

    pub fn processes(&self) -> PathBuf {
        self.0.join("cgroup.procs")
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            wait_for("the cgroup to empty", || fs::remove_dir(&self.0).ok());
        }
    }
}
