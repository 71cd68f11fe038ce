//! Where files are unless the configuration says otherwise, for root and for other users.

use std::path::{Path, PathBuf};

use sys::user::own_uid;

pub const SITE_FILE: &str = "/etc/qpwatch/qpwatch.toml";
pub const NODE_SOCKET: &str = "/run/qpwatch/qpwatch.sock";
pub const NODE_STATE_DIR: &str = "/var/lib/qpwatch";

/// The directory of a file's drop-in fragments.
pub fn fragment_dir(file: &Path) -> PathBuf {
    file.with_added_extension("d")
}

/// A user's own directory on this node. Batch jobs often lack `/run/user`, and their `TMPDIR`
/// differs from a login shell's, so only a fixed path lets one find a daemon that the other started.
pub fn private_dir() -> PathBuf {
    format!("/tmp/qpwatch-{}", own_uid()).into()
}

pub fn user_file() -> Option<PathBuf> {
    Some(home_dir("XDG_CONFIG_HOME", ".config").filter(|_| own_uid() != 0)?.join("qpwatch/qpwatch.toml"))
}

pub fn socket() -> PathBuf {
    if own_uid() == 0 { NODE_SOCKET.into() } else { private_dir().join("qpwatch.sock") }
}

pub fn state_dir() -> PathBuf {
    if own_uid() == 0 {
        return NODE_STATE_DIR.into();
    }
    // Many nodes share one home.
    let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
    home_dir("XDG_STATE_HOME", ".local/state").map_or(private_dir().join("state"), |dir| dir.join("qpwatch").join(node))
}

fn home_dir(variable: &str, below_home: &str) -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(below_home)))
}
