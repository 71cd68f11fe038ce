//! What the doctor finds out.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use super::child::{self, Access};
use super::daemon::{self, RootDaemon};
use super::slurm::Slurm;
use crate::config::Config;
use crate::pipeline::Check;
use crate::watch::Input;
use model::evidence::Evidence;
use model::report::{Finding, Report, Visibility};
use model::units::Pid;
use node::{activity, kernel_log, proc};
use sys::user::own_uid;

/// Long enough to list the processes, and too short to judge a QP.
const LOOK: Duration = Duration::from_millis(500);
const MAX_PROCESSES: usize = 1 << 20;

pub const MOUNT_DIR: &str = "/tmp/ucx";

#[derive(Default)]
pub struct Facts {
    pub uid: u32,
    pub config_error: Option<String>,
    pub report: Report,
    pub accepted: Vec<Visibility>,
    /// What the search for processes could not see.
    pub blind_spots: Vec<Finding>,
    /// Whether jobs start under `qpwatch run`.
    pub bridged: bool,
    /// `None` if its configuration hung.
    pub slurm: Option<Slurm>,
    /// Whether Slurm's prolog starts `ucx_vfs` for each job, and makes its directories.
    pub prolog_starts_vfs: bool,
    /// The processes that publish nothing although UCX's FUSE thread runs in them.
    pub willing: Vec<Pid>,
    /// The users for whom `ucx_vfs` runs.
    pub served: BTreeSet<u32>,
    /// Those of UCX's and FUSE's programs that are on the path. `None` if the search hung.
    pub programs: Option<Vec<PathBuf>>,
    /// Those that exist, of the files that matter. `None` if one of them hung.
    pub files: Option<BTreeMap<PathBuf, Access>>,
    /// `UCX_VFS_SOCK_PATH`.
    pub socket_pattern: Option<String>,
    /// Reason and remedy.
    pub perf_refusal: Option<(String, &'static str)>,
    pub perf_paranoia: u32,
    pub breakpoint_refusal: Option<String>,
    pub ptrace_scope: u32,
    pub kernel_log_error: Option<String>,
    pub daemon_error: Option<String>,
    pub root_daemon: Option<RootDaemon>,
    /// Of the files that the configuration names.
    pub(super) file_checks: Vec<super::Check>,
}

impl Facts {
    pub async fn gather(config: &Config, socket: Option<PathBuf>) -> anyhow::Result<Self> {
        let daemon = tokio::task::spawn_blocking(move || daemon::find(socket));
        let mut without_stacks = config.clone();
        without_stacks.watch.stacks = false;
        let (mut check, blind_spots) = (Check::start(&without_stacks, LOOK, None)?, Rc::new(Cell::new(Vec::new())));
        let searched = blind_spots.clone();
        check.tap(move |_, input| {
            if let Input::Evidence(Evidence::Searched(found)) = input {
                searched.set(found.clone());
            }
        });
        let tools = config.tools();
        let programs = child::programs(&tools, &["ucx_vfs", "ucx_info", "fusermount3"]);
        let (report, programs, slurm) = tokio::join!(check.run(false, |_, _| {}), programs, Slurm::read(config));
        let (root_daemon, daemon_error) = match daemon.await? {
            Ok(daemon) => (daemon, None),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        let silent = report.processes.iter().filter(|process| process.visibility == Visibility::NoVfs);
        let mut facts = Self {
            uid: own_uid(),
            accepted: config.watch.accept.clone(),
            bridged: std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains(crate::bridge::library::FILE_NAME)),
            willing: silent.map(|process| process.pid).filter(|pid| has_fuse_thread(*pid)).collect(),
            blind_spots: blind_spots.take(),
            served: served_users(),
            programs,
            socket_pattern: std::env::var("UCX_VFS_SOCK_PATH").ok(),
            perf_refusal: activity::try_perf().err(),
            breakpoint_refusal: node::calls::try_breakpoints().err(),
            perf_paranoia: kernel_setting("perf_event_paranoid"),
            ptrace_scope: kernel_setting("yama/ptrace_scope"),
            kernel_log_error: kernel_log::open().err().map(|error| error.to_string()),
            daemon_error,
            root_daemon,
            file_checks: daemon::file_checks(config, root_daemon).await,
            prolog_starts_vfs: config.hook.start_vfs && slurm.as_ref().is_some_and(|slurm| slurm.prolog_calls_hook),
            slurm,
            report,
            ..Self::default()
        };
        let mut wanted: Vec<PathBuf> = vec!["/dev/fuse".into(), MOUNT_DIR.into()];
        wanted.extend(facts.users().into_iter().map(|uid| facts.socket_home(uid)));
        facts.files = child::access(&wanted).await;
        Ok(facts)
    }

    /// Those whose processes wait for `ucx_vfs`; where none does, the caller.
    pub fn users(&self) -> BTreeSet<u32> {
        let waiting = self.report.processes.iter().filter(|process| self.willing.contains(&process.pid));
        let users: BTreeSet<_> = waiting.map(|process| process.owner.uid).collect();
        if users.is_empty() { [self.uid].into() } else { users }
    }

    /// UCX makes the last directory of its socket's path, and this one must be there.
    pub fn socket_home(&self, uid: u32) -> PathBuf {
        let pattern = self.socket_pattern.as_deref().unwrap_or("/run/user/%i/ucx/vfs.sock");
        Path::new(&pattern.replace("%i", &uid.to_string())).ancestors().nth(2).unwrap_or(Path::new("/")).into()
    }

    pub fn file(&self, path: impl AsRef<Path>) -> Option<Access> {
        self.files.as_ref()?.get(path.as_ref()).copied()
    }

    pub fn lacks(&self, path: &Path) -> bool {
        self.files.is_some() && self.file(path).is_none()
    }

    pub fn program(&self, name: &str) -> Option<&Path> {
        self.programs.iter().flatten().map(PathBuf::as_path).find(|path| path.ends_with(name))
    }
}

/// 0 for one that is negative, or that this kernel lacks.
fn kernel_setting(name: &str) -> u32 {
    proc::read(format!("/proc/sys/kernel/{name}")).ok().and_then(|value| value.trim().parse().ok()).unwrap_or_default()
}

fn has_fuse_thread(pid: Pid) -> bool {
    let threads = proc::numbered(format!("/proc/{pid}/task"), 1024).unwrap_or_default();
    threads.into_iter().any(|tid| proc::Task { pid, tid }.read("comm").is_ok_and(|name| name == "fuse\n"))
}

fn served_users() -> BTreeSet<u32> {
    let owner = |pid| {
        proc::read(format!("/proc/{pid}/comm")).ok().filter(|name| name == "ucx_vfs\n")?;
        let status = proc::read(format!("/proc/{pid}/status")).ok().filter(|status| !status.contains("(zombie)"))?;
        proc::number(&status, "Uid:")?.try_into().ok()
    };
    proc::numbered("/proc".into(), MAX_PROCESSES).unwrap_or_default().into_iter().filter_map(owner).collect()
}
