//! Taking the socket's path, from nobody or from a daemon that has died.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::net::UnixListener;

use crate::client;
use crate::config::private_dir;

/// The right to the path. Dropping it removes the socket.
pub struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // The next daemon reuses what cannot be removed.
        let _ = fs::remove_file(&self.path);
    }
}

pub fn claim(path: &Path) -> anyhow::Result<(Claim, UnixListener)> {
    bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

fn bind(path: &Path) -> anyhow::Result<(Claim, UnixListener)> {
    const TAKEN: &str = "another daemon is already running there; stop it, or choose another --socket";
    ensure!(path.as_os_str().len() < 108, "a socket's path can have at most 107 bytes; choose a shorter --socket");
    make_parent(path)?;
    let found = fs::symlink_metadata(path).ok();
    ensure!(found.is_none_or(|found| found.file_type().is_socket()), "something that is not a socket is in the way");

    // Without the lock, two daemons that start together could each take the other's socket for a leftover.
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let lock = options.open(path.with_added_extension("lock"))?;
    if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) || client::connect(path, Duration::from_secs(1)).is_ok()
    {
        bail!(TAKEN);
    }
    // If this fails, so does binding.
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    let claim = Claim { path: path.into(), _lock: lock };
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok((claim, listener))
}

fn make_parent(socket: &Path) -> anyhow::Result<()> {
    let Some(dir) = socket.parent().filter(|dir| !dir.as_os_str().is_empty()) else { return Ok(()) };
    if dir == private_dir() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let found = fs::symlink_metadata(dir)?;
        let own = found.is_dir() && found.uid() == sys::user::own_uid() && found.mode() & 0o022 == 0;
        ensure!(own, "{} is not yours alone; choose another --socket", dir.display());
    } else if !dir.exists() {
        fs::create_dir_all(dir)?;
        // Whatever the umask, every user must get through.
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
