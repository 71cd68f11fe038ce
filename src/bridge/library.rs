//! The bridge's library, and a file for it that the dynamic linker can load.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::StatVfsMountFlags;

use sys::user::own_uid;

/// The shared object. Packages install it as `PREFIX/lib/qpwatch/` and then [`FILE_NAME`].
pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libqpwatch_bridge.so"));
pub const FILE_NAME: &str = "libqpwatch_bridge.so";

/// Who else must be able to load the library, as a process that cannot prints an error of ld.so's.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// A child that has become another user.
    OtherUsers,
    /// The tasks that a launcher starts on other nodes, which usually share the home.
    OtherNodes,
}

/// The installed library, or else a copy that this writes.
pub fn file(reach: Reach) -> anyhow::Result<PathBuf> {
    installed().map_or_else(|| unpacked(reach), Ok)
}

/// What separates the entries of `LD_PRELOAD`.
pub fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

fn installed() -> Option<PathBuf> {
    let file = std::env::current_exe().ok()?.parent()?.parent()?.join("lib/qpwatch").join(FILE_NAME);
    (file.is_file() && loadable_from(&file).is_ok()).then_some(file)
}

fn unpacked(reach: Reach) -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
    let temporary = [variable("TMPDIR").unwrap_or("/tmp".into()), "/dev/shm".into()];
    let own = temporary.map(|dir| dir.join(format!("qpwatch-bridge-{}", own_uid())));
    let mut places: Vec<_> = cache.map(|cache| cache.join("qpwatch")).into_iter().chain(own).collect();
    if reach == Reach::OtherUsers {
        places.sort_by_key(|dir| !is_open_to_all(dir));
    }
    let mut failures = Vec::new();
    for dir in places {
        match unpack_in(&dir) {
            Ok(file) => return Ok(file),
            Err(error) => failures.push(format!("{}: {error:#}", dir.display())),
        }
    }
    bail!("there is no place for the bridge's library; set XDG_CACHE_HOME to one\n{}", failures.join("\n"))
}

/// Whether every user can pass through the directories above `dir`. One that is missing would be made private.
fn is_open_to_all(dir: &Path) -> bool {
    dir.ancestors().skip(1).all(|above| fs::metadata(above).is_ok_and(|about| about.mode() & 0o001 != 0))
}

fn unpack_in(dir: &Path) -> anyhow::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let about = fs::symlink_metadata(dir)?;
    ensure!(about.uid() == own_uid() && about.mode() & 0o022 == 0, "another user could change what is in it");
    loadable_from(dir)?;
    set_mode(dir, 0o755)?;
    // A file is named after its content and never replaced: over NFS that would crash the jobs
    // on other nodes that have it mapped.
    let mut hash = DefaultHasher::new();
    hash.write(BYTES);
    let file = dir.join(format!("{:016x}-{FILE_NAME}", hash.finish()));
    if !file.exists() {
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(BYTES)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(&file) {
            Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => return Err(failed.error.into()),
            _ => {}
        }
    }
    ensure!(fs::read(&file)? == BYTES, "{} is damaged", file.display());
    set_mode(&file, 0o644)?;
    Ok(file)
}

/// Whatever the umask was. Thousands of ranks come here at once, so this writes only where it must.
fn set_mode(path: &Path, mode: u32) -> std::io::Result<()> {
    if fs::metadata(path)?.mode() & 0o777 == mode {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn loadable_from(path: &Path) -> anyhow::Result<()> {
    ensure!(!path.as_os_str().as_bytes().iter().any(is_separator), "LD_PRELOAD cannot hold a space or a colon");
    let mount = rustix::fs::statvfs(path).context("cannot examine its file system")?;
    ensure!(!mount.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}
