//! The packages and `cargo install`, built with the quick profile and used as a site would use them.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::support::daemon::json_lines;
use super::support::node::{Node, isolated};
use super::support::{QPWATCH, Running, json, scratch, wait_for};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const CONFIG: &str = "/etc/qpwatch/qpwatch.toml";
const BRIDGE: &str = "/usr/lib/qpwatch/libqpwatch_bridge.so";
const PLUGIN: &str = "/usr/lib/qpwatch/spank_qpwatch.so";

/// Runs a command that must succeed, and gives what it printed.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}: {said}{}", String::from_utf8_lossy(&output.stderr));
    said
}

#[track_caller]
fn sh(script: &str, argument: impl AsRef<Path>) -> String {
    run(Command::new("bash").args(["-eo", "pipefail", "-c", script, "bash"]).arg(argument.as_ref()).current_dir("/"))
}

/// Where the tests themselves were built, so that what is compiled there is not compiled again.
fn target() -> &'static Path {
    Path::new(QPWATCH).ancestors().nth(2).unwrap()
}

/// The .deb and the .rpm.
fn build(out: &Path, revision: &str) -> [PathBuf; 2] {
    let cache = std::env::var("QPWATCH_TEST_CACHE").unwrap_or("/var/cache/qpwatch-tests".into());
    let path = format!("{cache}/zig/bin:{}", std::env::var("PATH").unwrap());
    let mut build = Command::new(format!("{CHECKOUT}/packaging/build"));
    build.args(["--profile", "dev", "--revision", revision, "--out"]).arg(out);
    let made = run(build.env("PATH", path).env("CARGO_TARGET_DIR", target()).env("CARGO_NET_OFFLINE", "true"));
    made.lines().map(PathBuf::from).collect::<Vec<_>>().try_into().unwrap()
}

/// From here on the machine's own directories take no changes, and the checkout is out of sight.
fn leave_the_machine(layers: &Path) {
    let script = r#"mount -t tmpfs layers "$1"; mount -t tmpfs -o mode=755 run /run
        for top in etc usr var; do
            mkdir "$1/$top" "$1/$top.work"
            mount -t overlay overlay -o "lowerdir=/$top,upperdir=$1/$top,workdir=$1/$top.work" "/$top"
        done
        rm -rf /etc/qpwatch /var/lib/qpwatch"#;
    sh(script, layers);
    sh(r#"mount -t tmpfs hidden "$1""#, CHECKOUT);
}

/// The daemon as its unit starts it, with nothing but its defaults and its configuration.
fn installed_daemon() -> Running {
    let unit = fs::read_to_string("/usr/lib/systemd/system/qpwatch.service").unwrap();
    let mut words = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().split(' ');
    let daemon = Running::start(Command::new(words.next().unwrap()).args(words).current_dir("/"));
    wait_for("the daemon", || installed("events").output().unwrap().status.success().then_some(()));
    daemon
}

fn installed(arguments: &str) -> Command {
    let mut command = Command::new("/usr/bin/qpwatch");
    command.args(arguments.split(' ')).current_dir("/");
    command
}

fn stalls_in_history() -> Vec<serde_json::Value> {
    json_lines(&mut installed("events --json")).into_iter().filter(|event| event["event"] == "stuck").collect()
}

/// Installs one package, catches a stall, and upgrades to another.
fn live_with(install: &str, first: &Path, second: &Path) {
    sh(install, first);
    let changed = fs::read_to_string(CONFIG).unwrap().replacen("\n[watch]\n", "\n[watch]\nstuck_after = 2\n", 1);
    assert!(changed.contains("\nstuck_after = 2\n"));
    fs::write(CONFIG, &changed).unwrap();

    let trees = scratch();
    let mut daemon = installed_daemon();
    let mut simulator = Command::new("/usr/lib/qpwatch/fake-vfs");
    simulator.args(["stall", "--mode", "fuse", "--job", "77", "-p"]).arg(trees.path()).current_dir("/");
    let mut node = Running::start(simulator.stdout(Stdio::null()));
    let stall = wait_for("the stall", || stalls_in_history().pop());
    assert_eq!((stall["job"].as_str(), json(&mut installed("dump --json")).0), (Some("77"), 2));
    for running in [&mut daemon, &mut node] {
        super::support::signal(running.pid(), rustix::process::Signal::TERM);
        running.0.wait().unwrap();
    }

    sh(install, second);
    assert_eq!(fs::read_to_string(CONFIG).unwrap(), changed);
    let _daemon = installed_daemon();
    assert!(stalls_in_history().contains(&stall));
}

fn hold_the_same_files(deb: &Path, rpm: &Path) {
    let files = |listing: String| -> BTreeSet<String> {
        listing.lines().filter(|line| !line.starts_with('d')).map(str::to_owned).collect()
    };
    let in_deb = files(sh(r#"dpkg-deb -c "$1" | awk '{print $1, $2, $3, substr($6, 2)}'"#, deb));
    let format = "[%{FILEMODES:perms} %{FILEUSERNAME}/%{FILEGROUPNAME} %{FILESIZES} %{FILENAMES}\\n]";
    assert_eq!(in_deb, files(sh(&format!(r#"rpm -qp --qf '{format}' "$1""#), rpm)));
    for wanted in [
        "/ucx-vfs@.service",
        "/qpwatch.catalog",
        "/man1/qpwatch-check.1.gz",
        "/completions/qpwatch",
        "/qpwatch.rules.yml",
        "/schema/report.json",
        "/usr/share/qpwatch/slurm/",
        "/usr/lib/qpwatch/spank.conf",
        "/node-exporter/exclude-ucx.flags",
    ] {
        assert!(in_deb.iter().any(|file| file.contains(wanted)), "{wanted} is not among {in_deb:#?}");
    }
}

fn need_no_newer_glibc_than_rhel_8_has() {
    for file in ["/usr/bin/qpwatch", "/usr/lib/qpwatch/fake-vfs", BRIDGE, PLUGIN] {
        let minors = sh(r#"objdump -T "$1" | grep -oP 'GLIBC_2\.\K\d+'"#, file);
        let newest = minors.lines().map(|minor| minor.parse::<u32>().unwrap()).max().unwrap();
        assert!(newest <= 28, "{file} needs glibc 2.{newest}");
        for library in sh(r#"objdump -p "$1" | awk '/NEEDED/ {print $2}'"#, file).lines() {
            let of_glibc = ["libc.", "libm.", "libdl.", "libpthread.", "librt.", "libutil.", "ld-linux"];
            assert!(of_glibc.iter().any(|name| library.starts_with(name)), "{file} needs {library}");
        }
    }
}

/// srun loads its plugins even to print its version, and complains of one that it refuses.
fn slurm_takes_the_plugin() {
    let script = r#"cd "$1"; printf 'ClusterName=c\nSlurmctldHost=localhost\n' >slurm.conf
        echo include /usr/lib/qpwatch/spank.conf >plugstack.conf
        SLURM_CONF=$1/slurm.conf LD_DEBUG=files LD_DEBUG_OUTPUT=loaded srun --version 2>&1
        grep -q spank_qpwatch.so loaded.*"#;
    let said = sh(script, scratch());
    assert!(said.starts_with("slurm") && said.lines().count() == 1, "{said}");
}

#[test]
#[ignore = "needs root, FUSE, zig, dpkg and rpm"]
fn both_packages_hold_the_same_files_catch_a_stall_and_keep_config_and_history_through_an_upgrade() {
    isolated(|| {
        let (out, layers) = (scratch(), scratch());
        let ([deb, rpm], [next_deb, next_rpm]) = (build(out.path(), "1"), build(out.path(), "2"));
        leave_the_machine(layers.path());
        hold_the_same_files(&deb, &rpm);

        live_with(r#"dpkg --no-triggers --path-include='*' -i "$1""#, &deb, &next_deb);
        need_no_newer_glibc_than_rhel_8_has();
        slurm_takes_the_plugin();
        assert_eq!(run(&mut installed("run printenv LD_PRELOAD")).trim(), BRIDGE);
        assert!(sh(r#"zcat "$1""#, "/usr/share/man/man1/qpwatch-top.1.gz").contains("Example"));
        let complete =
            r#". "$1"; COMP_WORDS=(qpwatch expl) COMP_CWORD=1; _qpwatch qpwatch expl qpwatch; echo $COMPREPLY"#;
        assert_eq!(sh(complete, "/usr/share/bash-completion/completions/qpwatch"), "explain\n");
        sh(r#"dpkg --no-triggers --remove "$1"; test -d /var/lib/qpwatch/events"#, "qpwatch");
        sh(r#"dpkg --no-triggers --purge "$1"; test ! -e /var/lib/qpwatch -a ! -e /etc/qpwatch"#, "qpwatch");

        // Debian's glibc is not in rpm's database.
        live_with(r#"rpm --dbpath /var/lib/rpm --nodeps --upgrade "$1""#, &rpm, &next_rpm);
    });
}

#[test]
#[ignore = "needs git and FUSE"]
fn cargo_installs_from_a_git_url_a_binary_that_catches_a_stall() {
    let (prefix, repository) = (scratch(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("qpwatch.git"));
    // With a fixed date, the same sources make the same commit, which is not compiled twice.
    let commit = r#"rm -rf "$1"; git init -q --bare "$1"; export GIT_DIR=$1 GIT_WORK_TREE=.
        export GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'
        git add -A; git -c user.name=test -c user.email=test@localhost commit -qm sources"#;
    run(Command::new("sh").args(["-ec", commit, "sh"]).arg(&repository).current_dir(CHECKOUT));
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--debug", "--locked", "--git", &format!("file://{}", repository.display()), "qpwatch"]);
    // Only the intermediate files are shared: the binary that other tests are running stays as it is.
    install.env("CARGO_BUILD_BUILD_DIR", target()).arg("--target-dir").arg(prefix.path().join("target"));
    run(install.arg("--root").arg(prefix.path()).current_dir(prefix.path()));

    let binary = prefix.path().join("bin/qpwatch");
    let node = Node::start("");
    let stalled = node.stall(1, 2);
    let (code, report) = json(Command::new(&binary).args(["check", "--json", "-i", "2", "-p"]).arg(node.parent()));
    assert_eq!((code, report["qps"][0]["qp_num"].as_str()), (2, Some(&*stalled.qp_num)), "{report}");
    let carried =
        run(Command::new(&binary).args(["run", "cat", "/proc/self/maps"]).env("XDG_CACHE_HOME", prefix.path()));
    assert!(carried.contains("libqpwatch_bridge.so"), "{carried}");
}

#[test]
#[ignore = "needs root, FUSE and node_exporter"]
fn the_shipped_flag_keeps_node_exporter_off_ucxs_mounts() {
    isolated(|| {
        let _node = Node::start("--mode fuse");
        let page = |flags: &[&str]| {
            let mut exporter = Command::new("prometheus-node-exporter");
            exporter.args(["--web.listen-address=127.0.0.1:9100", "--collector.disable-defaults"]);
            let _exporter = Running::start(exporter.arg("--collector.filesystem").args(flags).stderr(Stdio::null()));
            let mut stream = wait_for("node_exporter", || TcpStream::connect("127.0.0.1:9100").ok());
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            std::io::read_to_string(stream).unwrap()
        };
        assert!(page(&[]).contains("fuse.ucx_vfs"));
        let excluded = page(&[include_str!("../../packaging/node-exporter/exclude-ucx.flags").trim()]);
        assert!(excluded.contains("node_filesystem_size_bytes") && !excluded.contains("fuse.ucx_vfs"), "{excluded}");
    });
}
