//! Whether Slurm brings the bridge into every task, where the site has told it to.

use super::Check;
use super::slurm::{PACKAGE_DIR, Slurm};
use model::report::Status;

pub const NAME: &str = "rollout";
pub const TURN_ON: &str = "add `include /usr/lib/qpwatch/spank.conf` as the last line of Slurm's plugstack.conf";
const INSTALL: &str = "install the qpwatch package on this node, or install it again";

/// `None` if Slurm has not been told to.
pub fn check(slurm: &Slurm) -> Option<Check> {
    let plugin = slurm.first_mention().map(|line| plugin(slurm, line));
    let task_prolog =
        slurm.task_prolog.as_ref().map(|script| Check::ok(NAME, format!("TaskProlog {script} preloads the bridge")));
    let check = plugin.or(task_prolog)?;
    Some(match &slurm.bridge_error {
        Some(error) if check.status == Status::Ok => {
            Check::blind(NAME, format!("{} cannot be preloaded: {error}", slurm.bridge()), INSTALL)
        }
        _ => check,
    })
}

/// `line` is the first of plugstack.conf that names qpwatch.
fn plugin(slurm: &Slurm, line: &[String]) -> Check {
    let conf = slurm.plugstack_conf.display();
    if line.get(1).is_some_and(|path| path.ends_with('\r')) {
        let detail = format!("{conf} has Windows line endings, so Slurm does not find the plugin");
        return Check::blind(NAME, detail, "convert it with dos2unix");
    }
    if !["include", "optional", "required"].contains(&line[0].as_str()) || line.len() < 2 {
        let detail = format!("Slurm does not understand the line {:?} in {conf}", line.join(" "));
        return Check::blind(NAME, detail, format!("in its place, {TURN_ON}"));
    }
    let Some(position) = slurm.position("qpwatch") else {
        return Check::blind(
            NAME,
            format!("{} is missing or loads no plugin, so jobs here run unwatched", line[1]),
            INSTALL,
        );
    };
    if let Some(complaint) = &slurm.complaint {
        let remedy = match complaint.contains("Incompatible") {
            true => "upgrade qpwatch to a release that knows this Slurm",
            false => INSTALL,
        };
        return Check::blind(NAME, format!("Slurm does not load the plugin: {complaint}"), remedy);
    }
    if slurm.plugstack[position][0] == "required" {
        let detail = "the plugin is `required`, so every job fails where it is missing";
        return Check::harmful(NAME, detail, format!("in place of that line, {TURN_ON}"));
    }
    if slurm.position("pyxis").is_some_and(|pyxis| pyxis > position) {
        let detail = "the plugin comes before pyxis, so it cannot see what a container has";
        return Check::harmful(NAME, detail, format!("move its line to the end of {conf}"));
    }
    Check::ok(NAME, "Slurm's plugin preloads the bridge in every task")
}

/// What the plugin needs of enroot, and other ways of preloading that harm jobs.
pub fn container_checks(slurm: &Slurm) -> Vec<Check> {
    let has_pyxis = slurm.position("pyxis").is_some();
    let has_plugin = slurm.position("qpwatch").is_some();
    let mut checks = Vec::new();
    if let Some(script) = &slurm.task_prolog {
        if has_pyxis {
            let detail =
                format!("Slurm runs TaskProlog {script} inside pyxis's containers, and fails those that lack it");
            checks.push(Check::harmful("task-prolog", detail, format!("take it out of slurm.conf, and {TURN_ON}")));
        } else if has_plugin {
            let detail = format!("TaskProlog {script} preloads the bridge too, without the plugin's precautions");
            checks.push(Check::harmful("task-prolog", detail, "take qpwatch out of the TaskProlog"));
        }
    }
    if slurm.enroot_sets_preload {
        let detail = "a file in enroot's environ.d replaces each image's LD_PRELOAD with the bridge";
        checks.push(Check::harmful(
            "enroot",
            detail,
            "remove /etc/enroot/environ.d/qpwatch.env; Slurm's plugin appends it",
        ));
    } else if has_pyxis && has_plugin && !slurm.enroot_mounts_bridge {
        let detail = format!("pyxis's containers do not have {PACKAGE_DIR}, so jobs in them run unwatched");
        checks.push(Check::blind(
            "enroot",
            detail,
            "copy /usr/share/qpwatch/bridge/qpwatch.fstab to /etc/enroot/mounts.d",
        ));
    }
    checks
}
