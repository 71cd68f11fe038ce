//! Keeps readers that cannot be killed out of Slurm's steps.
//!
//! A FUSE request that its server has taken ends only when the server answers or dies. With `proctrack/cgroup`,
//! Slurm drains a node on which a step's process outlives the step. So root's readers leave the step, and a user's,
//! which cannot, send no request to a server that may outlive it.

use std::fs;
use std::path::{Path, PathBuf};

use model::units::Pid;
use node::proc::Task;
use sys::live_thread;

pub const REFUSAL: &str = "its FUSE mount is not read from inside another Slurm step, where a read that hangs would \
     get the node drained: start the job with `qpwatch run`, or have qpwatch's daemon started on the node";

const OWN_CGROUPS: &str = "/proc/self/cgroup";

/// A Slurm step's cgroup in one hierarchy.
#[derive(Debug, PartialEq)]
struct Step<'a> {
    /// Empty for cgroup v2.
    controllers: &'a str,
    path: &'a Path,
}

impl<'a> Step<'a> {
    /// From a line of `/proc/PID/cgroup`, whose path may go on below the step.
    fn parse(line: &'a str) -> Option<Self> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_step = |dir: &&Path| dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step_"));
        Some(Self { controllers, path: Path::new(path).ancestors().filter(is_step).last()? })
    }

    /// Slurm tracks a step's processes in these. In the others it only limits them.
    fn is_tracking(&self) -> bool {
        self.controllers.is_empty() || self.controllers.split(',').any(|name| name == "freezer")
    }

    /// Whether Slurm kills the processes of `other` when it ends this step. The extern step, which adopts ssh
    /// sessions, ends only with the whole job.
    fn ends_with(&self, other: &Self) -> bool {
        let is_same_job = self.controllers == other.controllers && self.path.parent() == other.path.parent();
        self == other || is_same_job && self.path.ends_with("step_extern")
    }

    fn hierarchy_root(&self) -> PathBuf {
        Path::new("/sys/fs/cgroup").join(self.controllers)
    }
}

fn tracking_steps(cgroups: &str) -> impl Iterator<Item = Step<'_>> {
    cgroups.lines().filter_map(Step::parse).filter(Step::is_tracking)
}

/// Moves this process out of the step that it is in. Only root can, and `may_wait_for` sees whether it did.
/// The reader still ends with its parent, whose socket closes.
pub fn leave() {
    let cgroups = fs::read_to_string(OWN_CGROUPS).unwrap_or_default();
    for step in cgroups.lines().filter_map(Step::parse) {
        let processes = fs::OpenOptions::new().write(true).open(step.hierarchy_root().join("cgroup.procs"));
        // The kernel takes 0 for the writer.
        let _ = processes.and_then(|mut processes| std::io::Write::write_all(&mut processes, b"0"));
    }
}

/// Whether a request to the FUSE mount that `server` serves may hang without harm to the node.
pub fn may_wait_for(server: Option<Pid>) -> bool {
    let ours = fs::read_to_string(OWN_CGROUPS).unwrap_or_default();
    let theirs = server.and_then(|pid| Task { pid, tid: live_thread(pid).0 }.read("cgroup").ok());
    server_ends_with_reader(&ours, &theirs.unwrap_or_default())
}

fn server_ends_with_reader(ours: &str, theirs: &str) -> bool {
    tracking_steps(ours).all(|own| tracking_steps(theirs).any(|other| own.ends_with(&other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_read_from_a_step_only_if_its_server_ends_with_that_step() {
        let v1 = |step| format!("6:freezer:/slurm/uid_7/{step}\n3:cpuset:/slurm/uid_7/{step}/task_0\n0::/\n");
        let v2 = |step| format!("0::/system.slice/slurmstepd.scope/{step}/user/task_1\n");
        let outside = "6:freezer:/\n0::/user.slice/session-1.scope\n";
        for cgroups in [v1, v2] as [fn(&'static str) -> String; 2] {
            let server = cgroups("job_5/step_0");
            for (reader, may) in [
                ("job_5/step_0", true),
                ("job_5/step_extern", true),
                ("job_5/step_1", false),
                ("job_5/step_batch", false),
                ("job_6/step_0", false),
                ("job_6/step_extern", false),
            ] {
                assert_eq!(server_ends_with_reader(&cgroups(reader), &server), may, "{reader}");
            }
            assert!(server_ends_with_reader(outside, &server));
            assert!(!server_ends_with_reader(&server, outside) && !server_ends_with_reader(&server, ""));
        }
    }

    #[test]
    fn a_step_that_slurm_only_limits_holds_no_reader() {
        assert!(server_ends_with_reader("3:cpuset:/slurm/uid_7/job_5/step_1\n6:freezer:/\n", ""));
    }
}
