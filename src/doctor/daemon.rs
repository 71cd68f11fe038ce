//! Whether the daemon runs, and has the rights and the files that its work needs.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;

use super::{Check, Facts, child};
use crate::client;
use crate::config::Config;
use model::report::Report;
use node::proc;
use sys::user::own_uid;

/// Without any one of these, root's daemon cannot read other users' jobs.
const FOR_OTHER_USERS: CapabilitySet =
    CapabilitySet::SETUID.union(CapabilitySet::SETGID).union(CapabilitySet::SYS_PTRACE);

/// A daemon of root's. Its unit may give it less than root's shell has.
#[derive(Clone, Copy)]
pub struct RootDaemon {
    pub pid: i32,
    pub capabilities: CapabilitySet,
}

/// Fails unless a daemon answers. `None` if it is a user's, or in another pid namespace.
pub fn find(socket: Option<PathBuf>) -> anyhow::Result<Option<RootDaemon>> {
    client::ask::<Report>(socket.as_deref(), &serde_json::json!({"op": "dump"}), child::TIMEOUT)?;
    let sockets = socket.map_or_else(Config::sockets_to_try, |socket| vec![socket]);
    Ok(sockets.iter().find_map(|socket| UnixStream::connect(socket).ok()).and_then(|stream| root_behind(&stream)))
}

fn root_behind(stream: &UnixStream) -> Option<RootDaemon> {
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    let status = proc::read(format!("/proc/{}/status", peer.pid())).ok()?;
    let bits = u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("CapEff:"))?.trim(), 16).ok()?;
    (peer.uid() == 0).then_some(RootDaemon { pid: peer.pid(), capabilities: CapabilitySet::from_bits_retain(bits) })
}

/// `None` where a configuration that is refused explains why none runs.
pub fn check(facts: &Facts) -> Option<Check> {
    const NAME: &str = "daemon";
    if let Some(error) = &facts.daemon_error {
        let remedy = match facts.uid {
            0 => "`systemctl enable --now qpwatch`; `qpwatch check` needs no daemon",
            _ => "`qpwatch daemon &`; `qpwatch check` and `qpwatch run --watch DIR` need no daemon",
        };
        return facts
            .config_error
            .is_none()
            .then(|| Check::blind(NAME, error.lines().next().unwrap_or_default(), remedy));
    }
    let lacking = facts.root_daemon.map_or(CapabilitySet::empty(), |daemon| FOR_OTHER_USERS - daemon.capabilities);
    if lacking.is_empty() {
        return Some(Check::ok(NAME, "the daemon answers"));
    }
    let names: Vec<_> = lacking.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let detail = format!("the daemon lacks {}, so it cannot read other users' jobs", names.join(", "));
    Some(Check::blind(NAME, detail, "compare CapabilityBoundingSet in `systemctl cat qpwatch` with the packaged unit"))
}

/// Whether the files that the configuration names are there.
pub async fn file_checks(config: &Config, daemon: Option<RootDaemon>) -> Vec<Check> {
    let mut checks = Vec::new();
    if let Some(dir) = &config.hook.summary_dir {
        // The epilog writes the summaries. The daemon writes there only to agree with other nodes on an action.
        checks.push(summary_dir(dir, daemon.filter(|_| !config.action.is_empty())).await);
    }
    if !config.action.is_empty() {
        checks.push(actions(config).await);
    }
    checks
}

async fn summary_dir(dir: &Path, daemon: Option<RootDaemon>) -> Check {
    const NAME: &str = "summary-dir";
    let shown = dir.display();
    match child::test("-d", dir).await {
        None => return Check::blind(NAME, format!("{shown} does not answer"), "repair its file system"),
        Some(false) => {
            return Check::blind(NAME, format!("{shown} is missing"), "mount its file system, or make the directory");
        }
        Some(true) if own_uid() != 0 => return Check::ok(NAME, format!("{shown} is there")),
        Some(true) => {}
    }
    if child::test("-w", dir).await != Some(true) {
        return Check::blind(NAME, format!("root cannot write to {shown}"), "mount it read-write, without root_squash");
    }
    if let Some(daemon) = daemon
        && child::test("-w", Path::new(&format!("/proc/{}/root{shown}", daemon.pid))).await != Some(true)
    {
        let remedy = format!("add ReadWritePaths={shown} with `systemctl edit qpwatch`, and restart it");
        return Check::blind(NAME, format!("the daemon's sandbox keeps it from writing to {shown}"), remedy);
    }
    Check::ok(NAME, format!("summaries can be written to {shown}"))
}

async fn actions(config: &Config) -> Check {
    const NAME: &str = "actions";
    let mut programs: Vec<_> = config.action.iter().map(|action| action.program()).collect();
    let found = child::programs(&config.tools(), &programs).await.unwrap_or_default();
    programs.retain(|program| !found.iter().any(|path| path.ends_with(program)));
    if programs.is_empty() {
        return Check::ok(NAME, "each action's program is there");
    }
    let detail = format!("{} cannot be run", programs.join(", "));
    Check::blind(NAME, detail, "install it and make it executable, or correct `command` in its [[action]]")
}
