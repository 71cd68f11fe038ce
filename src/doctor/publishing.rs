//! What UCX needs to publish its queues by itself: its FUSE module, FUSE, `ucx_vfs` and two directories.

use std::path::Path;

use super::facts::MOUNT_DIR;
use super::processes::{RUN, names};
use super::{Check, Facts};
use crate::report::{Process, Status, Visibility};

pub fn checks(facts: &Facts) -> Vec<Check> {
    let all = &facts.report.processes;
    let silent: Vec<_> = all.iter().filter(|process| process.visibility == Visibility::NoVfs).collect();
    let mut checks = vec![build(facts, &silent), server(facts)];
    if facts.files.is_some() && facts.programs.is_some() {
        checks.extend([fuse(facts), socket_dir(facts), mount_dir(facts)]);
    } else {
        let detail = format!("{MOUNT_DIR}, a directory to watch or one on PATH does not answer");
        checks.push(Check::blind("files", detail, "find the hung file system in `findmnt`, and `umount -l` it"));
    }
    let excuse = match silent.is_empty() {
        _ if facts.accepted.contains(&Visibility::NoVfs) => "no-vfs is accepted in [watch]",
        _ if facts.bridged => "not needed under `qpwatch run`",
        true if all.iter().any(|process| process.visibility == Visibility::Observed) => {
            "not needed by the jobs here now"
        }
        _ => return checks,
    };
    let excused = |check: Check| if check.name == "files" { check } else { check.excused(excuse) };
    checks.into_iter().map(excused).collect()
}

/// A running process shows whether its own UCX has the module; otherwise the one on the path must stand for it.
fn build(facts: &Facts, silent: &[&Process]) -> Check {
    const NAME: &str = "ucx";
    let remedy = format!("{RUN}; or use a UCX built with --with-fuse3, such as HPC-X's");
    let (willing, unable): (Vec<_>, Vec<_>) = silent.iter().partition(|process| facts.willing.contains(&process.pid));
    if !unable.is_empty() {
        let detail = format!("the UCX in {} was built without FUSE, or has its VFS turned off", names(&unable));
        return Check::blind(NAME, detail, remedy);
    }
    if !willing.is_empty() {
        return Check::ok(NAME, format!("the UCX in {} has FUSE, and waits for ucx_vfs", names(&willing)));
    }
    match (facts.program("ucx_vfs"), facts.program("ucx_info")) {
        (Some(server), _) => Check::ok(NAME, format!("built with FUSE: it has {}", server.display())),
        _ if !facts.served.is_empty() => Check::ok(NAME, "a build with FUSE is in use"),
        (None, Some(info)) => Check::blind(
            NAME,
            format!("the UCX of {} was built without FUSE: it has no ucx_vfs", info.display()),
            remedy,
        ),
        (None, None) => {
            Check::blind(NAME, "no UCX is on PATH, and most builds have no FUSE and publish nothing", remedy)
        }
    }
}

fn server(facts: &Facts) -> Check {
    const NAME: &str = "ucx-vfs";
    let unserved: Vec<_> = facts.users().difference(&facts.served).copied().collect();
    match unserved.first() {
        // Root asks on behalf of the users, and seldom runs jobs itself.
        Some(0) if facts.willing.is_empty() && !facts.served.is_empty() => {}
        Some(uid) => {
            let start =
                if *uid == facts.uid { "ucx_vfs start".into() } else { format!("systemctl start ucx-vfs@{uid}") };
            let remedy = match facts.program("ucx_vfs") {
                None if facts.willing.is_empty() => RUN.into(),
                _ => format!("`{start}` before the job starts; or {RUN}"),
            };
            return Check::blind(NAME, format!("ucx_vfs is not running for uid {}", list(&unserved)), remedy);
        }
        None if !facts.willing.is_empty() => {
            return Check::blind(
                NAME,
                "ucx_vfs runs, but not every process has reached it",
                "start it before the job, from the job's own UCX, with the job's group, /tmp and UCX_VFS_SOCK_PATH",
            );
        }
        None => {}
    }
    Check::ok(NAME, format!("ucx_vfs runs for uid {}", list(&facts.served)))
}

fn list<'a>(uids: impl IntoIterator<Item = &'a u32>) -> String {
    uids.into_iter().map(u32::to_string).collect::<Vec<_>>().join(", ")
}

fn fuse(facts: &Facts) -> Check {
    let (detail, remedy) = match facts.file("/dev/fuse") {
        None => ("there is no /dev/fuse", "`modprobe fuse` as root, or pass /dev/fuse into the container"),
        Some(device) if device.mode & 0o006 != 0o006 && facts.users().iter().any(|uid| *uid != device.owner) => {
            ("/dev/fuse is closed to users", "`chmod 666 /dev/fuse` as root")
        }
        Some(_) if facts.program("fusermount3").is_none() => {
            ("fusermount3 is not on PATH", "install the fuse3 package")
        }
        Some(_) => return Check::ok("fuse", "/dev/fuse and fusermount3 are there"),
    };
    Check::blind("fuse", detail, format!("{remedy}; `qpwatch run` needs no FUSE"))
}

fn socket_dir(facts: &Facts) -> Check {
    const NAME: &str = "socket-dir";
    let Some((uid, home)) =
        facts.users().into_iter().map(|uid| (uid, facts.socket_home(uid))).find(|(_, home)| facts.lacks(home))
    else {
        return Check::ok(NAME, "ucx_vfs has a place for its socket");
    };
    let check = Check::blind(
        NAME,
        format!("{} is missing, where ucx_vfs puts its socket from UCX 1.18 on", home.display()),
        format!(
            "`install -d -m 700 -o {uid} {}` as root, or set UCX_VFS_SOCK_PATH for ucx_vfs and the job",
            quoted(&home)
        ),
    );
    if server(facts).status == Status::Ok { check.excused("the ucx_vfs that runs does without") } else { check }
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

fn mount_dir(facts: &Facts) -> Check {
    const NAME: &str = "mount-dir";
    let Some(dir) = facts.file(MOUNT_DIR) else {
        let detail = format!("{MOUNT_DIR} is not there yet, and the first user's ucx_vfs would lock the others out");
        return Check { remedy: Some(format!("`mkdir -m 1777 {MOUNT_DIR}`")), ..Check::ok(NAME, detail) };
    };
    if dir.mode & 0o003 == 0o003 {
        return Check::ok(NAME, format!("{MOUNT_DIR} is open to every user"));
    }
    let check = Check::blind(
        NAME,
        format!("{MOUNT_DIR} belongs to uid {} with mode {:o}, which locks other users out", dir.owner, dir.mode),
        format!("`chmod 1777 {MOUNT_DIR}` as root, or give each user's ucx_vfs its own `-d DIR`"),
    );
    if facts.uid != 0 && facts.uid == dir.owner { check.excused("it is yours") } else { check }
}
