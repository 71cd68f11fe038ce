//! Programs with and without `run` and the bridge: they may differ only as `docs/bridge.md` lists.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output};

use super::{BRIDGE_DESCRIPTORS, HIGH_DESCRIPTOR, compile};
use crate::support::node::for_all_users;
use crate::support::{QPWATCH, scratch};

const WITH_UCX: [&str; 3] = ["-DWITH_UCX", "-lucp", "-lucs"];
/// The status with which `state.c` ends when all went well.
const FINISHED: Option<i32> = Some(42);

/// A home, with programs in it.
struct Home {
    dir: tempfile::TempDir,
    qpwatch: PathBuf,
    uid: Option<u32>,
}

impl Home {
    fn new() -> Self {
        Self { dir: scratch(), qpwatch: QPWATCH.into(), uid: None }
    }

    fn of_user(uid: u32) -> Self {
        let dir = scratch();
        std::os::unix::fs::chown(&dir, Some(uid), Some(uid)).unwrap();
        Self { qpwatch: for_all_users(QPWATCH, dir.path()), dir, uid: Some(uid) }
    }

    /// Builds `state.c`, which commands then name as `./NAME`.
    fn build(&self, name: &str, flags: &[&str]) {
        compile("state", flags, &self.dir.path().join(name));
    }

    /// `RUN` among the words stands for `run`.
    fn output(&self, line: &str, run: &[&OsStr]) -> Output {
        let words = shlex::split(line).unwrap();
        let mut words = words.iter().flat_map(|word| if word == "RUN" { run.to_vec() } else { vec![word.as_ref()] });
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.dir).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.dir.path()).env("TMPDIR", self.dir.path());
        command.env("UCX_TLS", "tcp,self").env("UCX_NET_DEVICES", "lo").env("UCX_LOG_LEVEL", "error");
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command.output().unwrap()
    }

    /// Runs a command line with `qpwatch run` in the place of `RUN`, and with nothing there. Asserts that both end
    /// with `status` and print the same. Gives the number of descriptors that the bridge had.
    #[track_caller]
    fn compare_with(&self, options: &[&str], line: &str, status: Option<i32>) -> usize {
        let run: Vec<&OsStr> =
            [self.qpwatch.as_ref(), "run".as_ref()].into_iter().chain(options.iter().map(AsRef::as_ref)).collect();
        let (plain, bridged) = (self.output(line, &[]), self.output(line, &run));
        assert_eq!(plain.status.code(), status, "without run: {line}: {plain:?}");
        assert_eq!(text(&bridged.stderr), text(&plain.stderr), "{line}");
        assert_eq!(bridged.status, plain.status, "{line}");
        let (plain, bridged) = (text(&plain.stdout), text(&bridged.stdout));
        assert_eq!(comparable(&bridged), comparable(&plain), "{line}");
        let high = |output: &str| output.lines().filter(|line| is_high_descriptor(line)).count();
        high(&bridged) - high(&plain)
    }

    #[track_caller]
    fn compare(&self, line: &str) -> usize {
        self.compare_with(&[], line, FINISHED)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn is_high_descriptor(line: &str) -> bool {
    let number = line.strip_prefix("descriptor ").and_then(|rest| rest.split(' ').next()?.parse::<u32>().ok());
    number.is_some_and(|number| number >= HIGH_DESCRIPTOR)
}

/// The lines that must be the same.
fn comparable(output: &str) -> Vec<&str> {
    let is_added_variable =
        |line: &str| line.starts_with("variable LD_PRELOAD=") || line.starts_with("variable ASAN_OPTIONS=");
    output.lines().filter(|line| !is_added_variable(line) && !is_high_descriptor(line)).collect()
}

#[test]
fn signals_masks_limits_descriptors_and_the_environment_pass_through_run() {
    let home = Home::new();
    home.build("state", &[]);
    // The watcher is to find no process or port, as it would print their events.
    let empty = scratch();
    let config = format!("watch.paths = [{0:?}]\ndaemon.sysfs = {0:?}\n", empty.path());
    std::fs::write(home.dir.path().join("empty.toml"), config).unwrap();
    for line in ["RUN ./state print", "./state unusual env Z=1 A=2 RUN ./state thread print"] {
        assert_eq!(home.compare(line), 0);
        assert_eq!(home.compare_with(&["--watch", "seen", "--config", "empty.toml"], line, FINISHED), 0);
    }
    home.compare_with(&[], "RUN sh -c 'kill -TERM $$'", None);
    home.compare_with(&[], "RUN echo -- --watch '' -h", Some(0));
}

#[test]
fn opting_out_removes_what_an_outer_run_has_added() {
    let home = Home::new();
    let run = [OsStr::new(QPWATCH), OsStr::new("run")];
    for variables in ["", "LD_PRELOAD=libm.so.6 ASAN_OPTIONS=detect_leaks=0"] {
        let line = format!("env {variables} RUN env QPWATCH_DISABLE=Yes RUN printenv LD_PRELOAD ASAN_OPTIONS");
        assert_eq!(home.output(&line, &run), home.output(&line, &[]));
    }
}

#[test]
fn a_container_runtime_that_copies_the_environment_does_not_get_the_bridge() {
    let home = Home::new();
    home.build("apptainer", &[]);
    let output = home.output("env LD_PRELOAD=libm.so.6 RUN ./apptainer print", &[QPWATCH.as_ref(), "run".as_ref()]);
    assert!(text(&output.stdout).contains("variable LD_PRELOAD=libm.so.6\n"), "{output:?}");
}

#[test]
#[ignore = "needs UCX, user namespaces and a static C library"]
fn a_program_is_unchanged_while_its_ucx_is_served() {
    let home = Home::new();
    home.build("state", &WITH_UCX);
    home.build("fixed", &[&WITH_UCX[..], &["-no-pie", "-fno-pie"]].concat());
    home.build("static", &["-static"]);
    assert_eq!(home.compare("RUN ./state thread print"), 0, "UCX is linked and not used");
    assert_eq!(home.compare("RUN ./state unshare"), 0);
    assert_eq!(home.compare("./state unusual RUN ./state close-all start print stop"), BRIDGE_DESCRIPTORS);
    assert_eq!(home.compare("RUN ./fixed thread start print"), BRIDGE_DESCRIPTORS);
    assert_eq!(home.compare("prlimit --nofile=64 RUN ./state start print"), 0);
    assert_eq!(home.compare("./state unusual RUN ./static thread print"), 0);
}

#[test]
#[ignore = "needs UCX and gcc's sanitizers"]
fn sanitized_programs_run_unchanged() {
    let home = Home::new();
    let build = |name, flags: &[&str]| home.build(name, &[flags, &WITH_UCX].concat());
    build("address", &["-fsanitize=address,undefined"]);
    build("own-options", &["-fsanitize=address", "-DOWN_ASAN_OPTIONS"]);
    build("static-runtime", &["-fsanitize=address", "-static-libasan"]);
    build("thread", &["-fsanitize=thread"]);
    // Sanitizers of this age crash at random where the kernel randomizes many bits of an address.
    let compare = |line: &str| home.compare(&format!("env UCX_MEM_EVENTS=n setarch -R {line} thread start print stop"));
    assert_eq!(compare("env LSAN_OPTIONS=detect_leaks=0 RUN ./address"), BRIDGE_DESCRIPTORS);
    assert_eq!(compare("RUN env ASAN_OPTIONS=detect_leaks=0 ./address"), BRIDGE_DESCRIPTORS);
    assert_eq!(compare("RUN env ASAN_OPTIONS=detect_leaks=0 QPWATCH_DISABLE=1 ./address"), 0);
    assert_eq!(compare("RUN ./own-options"), BRIDGE_DESCRIPTORS);
    assert_eq!(compare("env LSAN_OPTIONS=detect_leaks=0 RUN ./static-runtime"), 0);
    assert_eq!(compare("RUN ./thread"), 0);
}

#[test]
#[ignore = "needs UCX and valgrind"]
fn valgrind_finds_nothing_more() {
    let home = Home::new();
    home.build("state", &WITH_UCX);
    let valgrind = "valgrind -q --leak-check=full --error-exitcode=9";
    let line = format!("env UCX_MEM_EVENTS=n UCX_MODULES=none RUN {valgrind} ./state start print stop");
    assert_eq!(home.compare(&line), BRIDGE_DESCRIPTORS);
}

#[test]
#[ignore = "needs UCX and Python"]
fn pythons_multiprocessing_works_with_every_start_method() {
    let home = Home::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/bridge/pools.py");
    assert_eq!(home.compare(&format!("RUN python3 '{script}'")), BRIDGE_DESCRIPTORS);
}

#[test]
#[ignore = "needs root and UCX"]
fn tight_limits_on_threads_and_memory_are_left_to_the_program() {
    // A uid that no other test uses, since the limit on threads counts all of a user's.
    let home = Home::of_user(54_321);
    home.build("state", &WITH_UCX);
    home.compare("prlimit --nproc=2 RUN ./state start stop");
    home.compare("prlimit --nproc=3 RUN ./state start thread stop");
    home.compare("prlimit --stack=4000000000 --as=6000000000 RUN ./state start stop");
}

#[test]
#[ignore = "needs root"]
fn a_child_of_another_user_loads_the_library_though_the_home_is_private() {
    let (home, shared) = (Home::new(), scratch());
    std::fs::set_permissions(&home.dir, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let child = "setpriv --reuid 2 --regid 2 --clear-groups /bin/true";
    let line = format!("sh -c 'umask 077; exec \"$@\"' sh env TMPDIR={} RUN {child}", shared.path().display());
    home.compare_with(&[], &line, Some(0));
}
