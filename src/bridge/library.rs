//! The bridge's library, and a file for it that the dynamic linker can load.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::StatVfsMountFlags;

use crate::sys::user::own_uid;

/// The shared object. Packages install it as `PREFIX/lib/qpwatch/` and then [`FILE_NAME`].
pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libqpwatch_bridge.so"));
pub const FILE_NAME: &str = "libqpwatch_bridge.so";

/// The value of `LD_PRELOAD` that adds the bridge, or `None` if it is there already.
pub fn preload() -> anyhow::Result<Option<OsString>> {
    let mut list = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if list.as_bytes().split(is_separator).any(|entry| entry.ends_with(FILE_NAME.as_bytes())) {
        return Ok(None);
    }
    // Last, since sanitizers and allocators want to come first.
    if !list.is_empty() {
        list.push(":");
    }
    list.push(installed().map_or_else(unpacked, Ok)?);
    Ok(Some(list))
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

fn installed() -> Option<PathBuf> {
    let file = std::env::current_exe().ok()?.parent()?.parent()?.join("lib/qpwatch").join(FILE_NAME);
    (file.is_file() && loadable_from(&file).is_ok()).then_some(file)
}

/// The home comes first: launchers pass `LD_PRELOAD` on to other nodes, which usually share it.
fn unpacked() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
    let temporary = [variable("TMPDIR").unwrap_or("/tmp".into()), "/dev/shm".into()];
    let own = temporary.map(|dir| dir.join(format!("qpwatch-bridge-{}", own_uid())));
    let mut failures = Vec::new();
    for dir in cache.map(|cache| cache.join("qpwatch")).into_iter().chain(own) {
        match unpack_in(&dir) {
            Ok(file) => return Ok(file),
            Err(error) => failures.push(format!("{}: {error:#}", dir.display())),
        }
    }
    bail!("there is no place for the bridge's library; set XDG_CACHE_HOME to one\n{}", failures.join("\n"))
}

fn unpack_in(dir: &Path) -> anyhow::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let about = fs::symlink_metadata(dir)?;
    ensure!(about.uid() == own_uid() && about.mode() & 0o022 == 0, "another user could change what is in it");
    loadable_from(dir)?;
    // A file is named after its content and never replaced: over NFS that would crash the jobs
    // on other nodes that have it mapped.
    let mut hash = DefaultHasher::new();
    hash.write(BYTES);
    let file = dir.join(format!("{:016x}-{FILE_NAME}", hash.finish()));
    if !file.exists() {
        let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(dir)?;
        draft.write_all(BYTES)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(&file) {
            Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => return Err(failed.error.into()),
            _ => {}
        }
    }
    ensure!(fs::read(&file)? == BYTES, "{} is damaged", file.display());
    Ok(file)
}

fn loadable_from(path: &Path) -> anyhow::Result<()> {
    ensure!(!path.as_os_str().as_bytes().iter().any(is_separator), "LD_PRELOAD cannot hold a space or a colon");
    let mount = rustix::fs::statvfs(path).context("cannot examine its file system")?;
    ensure!(!mount.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}
