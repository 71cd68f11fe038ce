//! The child processes that make every call which can block, their protocol and their supervision.
//!
//! A reader is this binary started again. There is one for each uid and gid that owns a tree, and one
//! node reader, which keeps the parent's privileges to search the node and read ports and activity.
//! The node reader starts an unwinder for each user whose stacks are wanted.

mod calls;
pub mod child;
mod node_reader;
pub mod protocol;
mod slurm_step;
mod trees;
mod unwinder;
mod unwinders;
mod wire;

use anyhow::Context;
use nix::unistd::{Gid, Uid, getegid, geteuid, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use node::discovery::Ids;

/// Serves the parent on standard input, a socket, until it hangs up. Without `ids` this is the node reader.
pub fn serve(ids: Option<Ids>) -> anyhow::Result<()> {
    prepare()?;
    let wire = wire::Wire::from_stdin()?;
    match ids {
        Some(ids) => {
            become_user(ids, &[])?;
            trees::serve(wire)
        }
        None => node_reader::serve(wire),
    }
}

/// Serves the node reader in the same way.
pub fn serve_stacks(ids: Ids, groups: &[u32]) -> anyhow::Result<()> {
    prepare()?;
    become_user(ids, groups)?;
    unwinder::serve()
}

fn prepare() -> anyhow::Result<()> {
    // What the parent's own caller left open, such as a pipe, must not live on in a read beyond killing.
    close_inherited();
    // Or `ps` would show `exe`, which it was started through.
    rustix::thread::set_name(c"qpwatch")?;
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    Ok(())
}

/// Closes every descriptor but the standard three. Only for the start of a process.
pub fn close_inherited() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).filter(|fd| *fd > 2).collect();
    for fd in open {
        #[allow(unsafe_code)]
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe {
            libc::close(fd)
        };
    }
}

fn become_user(ids: Ids, groups: &[u32]) -> anyhow::Result<()> {
    slurm_step::leave();
    set_ids(ids, groups).with_context(|| format!("cannot become uid {} and gid {}", ids.uid, ids.gid))
}

/// FUSE admits only a caller whose real, effective and saved ids are all the owner's.
fn set_ids(ids: Ids, groups: &[u32]) -> anyhow::Result<()> {
    let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
    if (uid, gid) != (geteuid(), getegid()) {
        setgroups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
        // The user may kill this process, but not take it over.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}
