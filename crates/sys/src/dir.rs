//! Making, listing and pruning directories.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Makes a directory with exactly this mode, whatever the umask, unless it is there.
pub fn make_dir(dir: &Path, mode: u32) -> anyhow::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    if let Some(parent) = dir.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        make_dir(parent, 0o755)?;
    }
    match fs::create_dir(dir) {
        Err(_) if dir.is_dir() => Ok(()),
        made => made.and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode))),
    }
    .with_context(|| format!("cannot create {}", dir.display()))
}

/// The JSON files of a directory, in order.
pub fn json_files(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files: Vec<_> = fs::read_dir(dir)?.flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    files.sort();
    Ok(files)
}

/// Removes all but the `keep` newest entries of a directory.
pub fn prune(dir: &Path, keep: usize) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut aged: Vec<_> =
        entries.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()))).collect();
    aged.sort();
    for (_, path) in aged.iter().rev().skip(keep) {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}

/// The time since it was modified. `None` if that lies in the future.
pub fn age(metadata: &fs::Metadata) -> Option<std::time::Duration> {
    metadata.modified().ok()?.elapsed().ok()
}
