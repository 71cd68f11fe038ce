//! The hooks by themselves, called as each scheduler calls them.

mod nhc;
mod pbs_lsf;
mod snippets;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::node::{Node, USERS, isolated, ucx_mounts};
use crate::support::{qpwatch, scratch};

const SLURM: &str = "SLURM_JOB_ID=77 SLURM_JOB_UID=1 SLURM_JOB_GID=1 SLURM_JOB_USER=daemon SLURMD_NODENAME=n1";
const REQUIRED: &str = "[ports]\nrequired = ['mlx5_0:1']";

/// Writes one file of port mlx5_0:1, so that no reader sees a part of it.
pub fn set_port(sysfs: &Path, file: &str, value: &str) {
    let port = sysfs.join("class/infiniband/mlx5_0/ports/1");
    fs::create_dir_all(port.join("counters")).unwrap();
    fs::write(port.join("draft"), format!("{value}\n")).unwrap();
    fs::rename(port.join("draft"), port.join(file)).unwrap();
}

/// A node with one active port and no daemon.
struct Site(TempDir);

impl Site {
    /// `config` goes on from the `[hook]` section.
    fn new(config: &str) -> Self {
        let site = Self(scratch());
        let dir = site.0.path().display();
        let places = format!("state_dir = '{dir}/state'\nsocket = '{dir}/socket'\nsysfs = '{dir}/sys'");
        let text = format!("[job]\nscheduler = 'none'\n[daemon]\n{places}\n[hook]\nstart_vfs = false\n{config}");
        fs::write(site.0.path().join("qpwatch.toml"), text).unwrap();
        site.set("state", "4: ACTIVE");
        site.set("counters/symbol_error", "500");
        site
    }

    fn set(&self, file: &str, value: &str) {
        set_port(&self.0.path().join("sys"), file, value);
    }

    fn job(&self, arguments: &str) -> (i32, Value) {
        let config = self.0.path().join("qpwatch.toml");
        crate::support::json(qpwatch().args(["job", "--json", "--config"]).arg(config).args(arguments.split(' ')))
    }

    /// The exit code, standard output, and the notes that go to standard error for want of a journal.
    fn hook(&self, variables: &str, arguments: &str) -> (i32, String, String) {
        let mut hook = qpwatch();
        hook.env_clear().env("HOME", self.0.path());
        hook.envs(variables.split(' ').filter_map(|variable| variable.split_once('=')));
        let output = hook
            .arg("hook")
            .arg("--config")
            .arg(self.0.path().join("qpwatch.toml"))
            .args(arguments.split(' '))
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }
}

/// Runs a test where no journal takes the notes.
fn without_journal(body: impl FnOnce()) {
    isolated(|| {
        assert!(Command::new("mount").args(["-t", "tmpfs", "run", "/run"]).status().unwrap().success());
        body();
    });
}

#[test]
#[ignore = "needs root, for namespaces in which no journal runs"]
fn a_hook_that_cannot_do_its_work_says_why_and_exits_0() {
    without_journal(|| {
        for (config, variables, arguments, why) in [
            ("drian = true", SLURM, "prolog", "drian"),
            ("", "", "epilog", "no scheduler names a job"),
            ("", "SLURM_JOB_ID=../x SLURM_JOB_UID=1", "epilog", "is not a job id"),
            ("", "", "prolog 7.head no-such-user", "cannot tell whose job"),
            ("", SLURM, "prologue", "invalid value"),
            ("summary_dir = '/proc/nowhere'", SLURM, "epilog", "cannot write to summary_dir"),
        ] {
            let (code, _, notes) = Site::new(config).hook(variables, arguments);
            assert!(code == 0 && notes.contains(why), "{arguments}: {code} {notes}");
        }
    });
}

#[test]
#[ignore = "needs root, for namespaces in which no journal runs"]
fn a_hook_whose_files_hang_ends_at_its_deadline() {
    without_journal(|| {
        let site = Site::new("");
        fs::create_dir_all(site.0.path().join("state/hook")).unwrap();
        assert!(Command::new("mkfifo").arg(site.0.path().join("state/hook/ports.json")).status().unwrap().success());
        let (code, _, notes) = site.hook(SLURM, "epilog");
        assert!(code == 0 && notes.contains("did not finish in time"), "{notes}");
        assert!(site.0.path().join("state/summaries/77/n1.1.json").exists());
    });
}

#[test]
#[ignore = "needs root, for namespaces in which no journal runs"]
fn with_draining_off_the_journal_says_what_would_have_drained() {
    without_journal(|| {
        let site = Site::new(REQUIRED);
        site.set("state", "1: DOWN");
        let (code, _, notes) = site.hook(SLURM, "prolog");
        assert!(
            code == 0 && notes.contains("would have drained") && notes.contains("port mlx5_0:1 is down"),
            "{notes}"
        );
    });
}

#[test]
#[ignore = "needs root, to write other users' summaries"]
fn pbs_and_lsf_are_told_to_requeue_in_their_own_codes() {
    let site = Site::new(&format!("drain = true\n{REQUIRED}"));
    let calls = [
        ("", "prolog 7.head daemon daemon --name"),
        ("LSB_JOBID=7 LSFUSER=daemon", "prolog"),
        ("", "epilog 7.head daemon"),
    ];
    assert_eq!(calls.map(|(variables, arguments)| site.hook(variables, arguments).0), [0, 0, 0]);
    site.set("state", "1: DOWN");
    assert_eq!(calls.map(|(variables, arguments)| site.hook(variables, arguments).0), [2, 1, 0]);
    assert_eq!(fs::read_dir(site.0.path().join("state/summaries/7.head")).unwrap().count(), 2);
    assert_eq!(site.job("7").1["job"], "7.head");
}

#[test]
fn nhc_hears_only_of_the_nodes_own_faults() {
    let probe = |name, local| format!("[[probe]]\nname = '{name}'\nlocal = {local}\ncommand = ['false']\n");
    let verdict = |site: &Site| {
        let (code, line, _) = site.hook("", "health --nhc");
        format!("{code} {line}")
    };
    let site = Site::new(&probe("remote", false));
    assert_eq!(verdict(&site), "0 ");
    site.set("counters/symbol_error", "600");
    assert_eq!(verdict(&site), "1 qpwatch: port mlx5_0:1 has errors (symbol_error +100)\n");
    site.set("state", "1: DOWN");
    assert!(verdict(&site).contains("(symbol_error +100); port mlx5_0:1 is down"));
    assert_eq!(verdict(&Site::new(&probe("own", true))), "1 qpwatch: probe own failed\n");
}

#[test]
fn errors_that_an_epilog_saw_first_still_reach_nhc() {
    let site = Site::new("");
    assert_eq!((site.hook("", "health --nhc").0, site.hook(SLURM, "prolog").0), (0, 0));
    site.set("counters/symbol_error", "600");
    assert_eq!((site.hook(SLURM, "epilog").0, site.hook("", "health --nhc").0), (0, 1));
}

#[test]
#[ignore = "needs /usr/sbin/nologin"]
fn a_probes_program_is_found_with_no_path_and_a_missing_one_is_not_the_nodes_fault() {
    let code = |program: &str| {
        Site::new(&format!("[[probe]]\nname = 'p'\nlocal = true\ncommand = ['{program}']")).hook("", "health --nhc").0
    };
    // It lies in /usr/sbin, and fails.
    assert_eq!([code("nologin"), code("no-such-program")], [1, 0]);
}

#[test]
#[ignore = "needs root, to write other users' summaries"]
fn a_summary_under_a_claimed_array_form_does_not_pass_for_its_owners() {
    let site = Site::new("");
    let array = "SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=7";
    site.hook(&format!("{SLURM} {array}"), "epilog");
    site.hook(&format!("SLURM_JOB_ID=78 SLURM_JOB_UID=2 SLURMD_NODENAME=n2 {array}"), "epilog");
    let summaries = site.0.path().join("state/summaries");
    let forged = fs::read_to_string(summaries.join("77/n1.1.json")).unwrap().replace("n1", "n2");
    fs::write(summaries.join("78/n2.2.json"), forged).unwrap();
    let (_, verdict) = site.job("70_7 --user 1");
    assert_eq!((&verdict["job"], &verdict["nodes"]), (&json!("77"), &json!(1)), "{verdict}");
}

#[test]
#[ignore = "needs root, for namespaces in which no journal runs"]
fn the_summary_is_its_owners_alone_and_has_what_grew_during_the_job() {
    without_journal(|| {
        let site = Site::new("");
        site.hook(SLURM, "prolog");
        site.set("counters/symbol_error", "507");
        let notes = site.hook(SLURM, "epilog").2;
        assert!(
            notes.contains("job 77 of uid 1 on n1: watched for 0 s") && notes.contains("symbol_error +7"),
            "{notes}"
        );
        let path = site.0.path().join("state/summaries/77/n1.1.json");
        let (file, summary) = (path.metadata().unwrap(), fs::read_to_string(&path).unwrap());
        assert_eq!((file.uid(), file.mode() & 0o777), (1, 0o400));
        assert_eq!(serde_json::from_str::<Value>(&summary).unwrap()["ports"][0]["growth"], json!({"symbol_error": 7}));
    });
}

#[test]
#[ignore = "needs root and FUSE"]
fn the_epilog_clears_its_users_stale_mounts_and_no_others() {
    isolated(|| {
        let [mut dead, alive, mut foreign] = [0, 0, 1].map(|user| Node::with("--ranks 1").user(USERS[user]).start());
        let tree = |node: &Node| node.parent().join(node.pid(0).to_string());
        dead.crash();
        foreign.crash();
        crate::support::wait_for("the rank to be reaped", || {
            (!Path::new(&format!("/proc/{}", dead.pid(0))).exists()).then_some(())
        });
        Site::new("").hook(SLURM, "epilog");
        assert_eq!(ucx_mounts(), [tree(&alive), tree(&foreign)]);
        assert!(dead.parent().exists() && !tree(&dead).exists());
    });
}

#[test]
#[ignore = "needs root and FUSE"]
fn unkillable_saves_the_threads_that_are_blocked() {
    isolated(|| {
        let (site, node) = (Site::new(""), Node::start("--ranks 1"));
        node.tell("wedge 0");
        let reader =
            crate::support::Running::start(Command::new("ls").arg(node.parent().join(format!("{}/uct", node.pid(0)))));
        node.wait_until_holding(0);
        crate::support::signal(reader.pid(), rustix::process::Signal::KILL);
        crate::support::wait_for("evidence of the reader", || {
            assert_eq!(site.hook("SLURM_JOB_ID=77", "unkillable").0, 0);
            let file =
                fs::read_dir(site.0.path().join("state/unkillable")).unwrap().map(|it| it.unwrap().path()).max()?;
            let evidence: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
            evidence["blocked"]
                .as_array()?
                .iter()
                .find(|it| it["pid"] == reader.pid() && it["command"] == "ls")
                .map(drop)
        });
        node.tell("release 0");
    });
}
