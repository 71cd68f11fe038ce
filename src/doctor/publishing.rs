//! Whether UCX publishes its queues in the way that the site chose: through the bridge, or by itself, which takes its
//! FUSE module, FUSE, `ucx_vfs` and two directories.

use std::path::Path;

use super::facts::MOUNT_DIR;
use super::processes::{RUN, names, remedy};
use super::{Check, Facts, rollout};
use model::report::{Status, Visibility};

pub fn checks(facts: &Facts) -> Vec<Check> {
    let Some(slurm) = facts.slurm.as_ref().filter(|_| facts.files.is_some() && facts.programs.is_some()) else {
        let detail = format!("{MOUNT_DIR}, Slurm's configuration or a directory on PATH does not answer");
        return vec![Check::blind("files", detail, "find the hung file system in `findmnt`, and `umount -l` it")];
    };
    if let Some(check) = rollout::check(slurm) {
        return vec![check];
    }
    if facts.bridged {
        return vec![Check::ok(rollout::NAME, "jobs start under `qpwatch run`, which needs nothing of the node")];
    }
    let count = |visibility| facts.report.processes.iter().filter(|process| process.visibility == visibility).count();
    if count(Visibility::NoVfs) > 0 && facts.willing.is_empty() {
        // Their UCX has no FUSE module, as `no-vfs` says, so no ucx_vfs would help them.
        return Vec::new();
    }
    let build = build(facts);
    let checks = match build.status {
        Status::Ok if facts.prolog_starts_vfs && facts.willing.is_empty() && facts.program("ucx_vfs").is_some() => {
            vec![build, Check::ok("ucx-vfs", "Slurm's prolog starts ucx_vfs for each job"), fuse(facts)]
        }
        Status::Ok => vec![build, server(facts), fuse(facts), socket_dir(facts), mount_dir(facts)],
        _ => vec![build],
    };
    let excuse = if facts.accepted.contains(&Visibility::NoVfs) {
        "no-vfs is accepted in [watch]"
    } else if count(Visibility::NoVfs) == 0 && count(Visibility::Observed) > 0 {
        "not needed by the jobs here now"
    } else {
        return checks;
    };
    checks.into_iter().map(|check| check.excused(excuse)).collect()
}

/// A running process shows whether its own UCX has the module; otherwise the one on the path must stand for it.
fn build(facts: &Facts) -> Check {
    const NAME: &str = "ucx";
    let willing: Vec<_> =
        facts.report.processes.iter().filter(|process| facts.willing.contains(&process.pid)).collect();
    if !willing.is_empty() {
        return Check::ok(NAME, format!("the UCX in {} has FUSE, and waits for ucx_vfs", names(&willing)));
    }
    let reason = match (facts.program("ucx_vfs"), facts.program("ucx_info")) {
        (Some(server), _) => return Check::ok(NAME, format!("built with FUSE: it has {}", server.display())),
        _ if !facts.served.is_empty() => return Check::ok(NAME, "a build with FUSE is in use"),
        (None, Some(info)) => format!("the UCX of {} was built without FUSE", info.display()),
        (None, None) => "no UCX with FUSE is on PATH".into(),
    };
    Check::blind(
        NAME,
        format!("jobs would publish no queues: nothing preloads the bridge, and {reason}"),
        remedy(facts),
    )
}

fn server(facts: &Facts) -> Check {
    const NAME: &str = "ucx-vfs";
    let unserved: Vec<_> = facts.users().difference(&facts.served).copied().collect();
    match unserved.first() {
        // Root asks on behalf of the users, and seldom runs jobs itself.
        Some(0) if facts.willing.is_empty() && !facts.served.is_empty() => {}
        Some(0) if facts.willing.is_empty() => {
            let remedy = format!("`systemctl enable --now ucx-vfs@USER` for each user; or {}", rollout::TURN_ON);
            return Check::blind(NAME, "ucx_vfs runs for no user, and no prolog starts it", remedy);
        }
        Some(uid) => {
            let start =
                if *uid == facts.uid { "ucx_vfs start".into() } else { format!("systemctl start ucx-vfs@{uid}") };
            let remedy = format!("`{start}` before the job starts; or {RUN}");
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
        // Root asks on behalf of the users.
        Some(device) if device.mode & 0o006 != 0o006 && (facts.uid == 0 || facts.uid != device.owner) => {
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
    let users = facts.users().into_iter().filter(|uid| *uid != 0 || !facts.willing.is_empty());
    let Some((uid, home)) = users.map(|uid| (uid, facts.socket_home(uid))).find(|(_, home)| facts.lacks(home)) else {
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
