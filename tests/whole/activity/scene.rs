//! A real process with UCX mapped, beside a plain tree that bears its pid and a sysfs with one port.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::rank::Rank;
use crate::support::daemon::Setup;
use crate::support::{json, qpwatch, scratch};

const PORT: &str = "class/infiniband/mlx5_0/ports/1";

pub struct Scene {
    pub rank: Rank,
    dir: tempfile::TempDir,
}

impl Scene {
    /// Its one QP is idle, and its port is up.
    pub fn idle(rank: Rank) -> Self {
        let scene = Self { rank, dir: scratch() };
        for (file, value) in [("qp_num", "0x1a2b"), ("bb_max", "1016"), ("unsignaled", "0"), ("available", "1016")] {
            scene.set_qp(file, value);
        }
        scene.advance_to(510);
        std::os::unix::fs::symlink("../../../../md/mlx5_0", scene.iface().join("memory_domain")).unwrap();
        for (file, value) in [("state", "4: ACTIVE"), ("phys_state", "5: LinkUp"), ("rate", "200 Gb/sec (4X HDR)")] {
            scene.set_port(file, value);
        }
        scene.set_port("link_layer", "InfiniBand");
        for counter in ["counters/symbol_error", "hw_counters/local_ack_timeout_err", "hw_counters/rnr_nak_retry_err"] {
            scene.set_port(counter, 100);
        }
        scene
    }

    /// Its QP owes ten completions, for good.
    pub fn stalled(rank: Rank) -> Self {
        let scene = Self::idle(rank);
        scene.set_qp("available", 1006);
        scene
    }

    pub fn trees(&self) -> PathBuf {
        self.dir.path().join("trees")
    }

    pub fn sysfs(&self) -> PathBuf {
        self.dir.path().join("sys")
    }

    fn iface(&self) -> PathBuf {
        self.trees().join(format!("{}/uct/worker/0x55d0/iface/0x55e0", self.rank.pid()))
    }

    fn set(&self, path: PathBuf, value: impl std::fmt::Display) {
        let draft = self.dir.path().join("draft");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, format!("{value}\n")).unwrap();
        fs::rename(draft, path).unwrap();
    }

    fn set_qp(&self, file: &str, value: impl std::fmt::Display) {
        self.set(self.iface().join("ep/0x5600").join(file), value);
    }

    pub fn set_port(&self, file: &str, value: impl std::fmt::Display) {
        self.set(self.sysfs().join(PORT).join(file), value);
    }

    /// Sends up to this index have been posted, and as many have completed.
    pub fn advance_to(&self, index: u16) {
        self.set_qp("prev_sw_pi", index);
        self.set_qp("sig_pi", index);
    }

    /// Adds `check`'s arguments to a command that runs qpwatch.
    pub fn check_with(&self, mut qpwatch: Command, more: &[&str]) -> (i32, Value) {
        json(
            qpwatch
                .args(["check", "--json", "-i", "3", "-p"])
                .arg(self.trees())
                .arg("--sysfs")
                .arg(self.sysfs())
                .args(more),
        )
    }

    pub fn check(&self) -> (i32, Value) {
        self.check_with(qpwatch(), &[])
    }

    pub fn daemon(&self) -> Setup {
        Setup::new().watch(self.trees()).args(["--sysfs".into(), self.sysfs()])
    }
}
