//! What the bridge does, and leaves undone, inside a process.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::process::Uid;

use super::await_bridge;
use crate::support::node::{USERS, isolated};
use crate::support::ucx::{Loader, Ucx, User, has_bridge, private_tmp, threads};
use crate::support::{json, qpwatch, wait_for};

fn name(pid: u32) -> String {
    format!("qpwatch.1/{}/{pid}", std::fs::read_link("/proc/self/ns/pid").unwrap().display())
}

fn has_socket(pid: u32) -> bool {
    std::fs::read_to_string("/proc/self/net/unix").unwrap().contains(&format!("@{}\n", name(pid)))
}

struct Client(UnixStream);

impl Client {
    fn of(pid: u32, uid: u32) -> Self {
        let address = SocketAddr::from_abstract_name(name(pid)).unwrap();
        let connect = move || {
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(uid), None).unwrap();
            UnixStream::connect_addr(&address).unwrap()
        };
        Self(std::thread::spawn(connect).join().unwrap())
    }

    fn owner(pid: u32) -> Self {
        await_bridge(pid);
        Self::of(pid, User::UID)
    }

    fn ask(&mut self, request: &str) -> io::Result<String> {
        self.0.write_all(format!("{request}\0").as_bytes())?;
        let mut head = [[0; 4]; 2];
        self.0.read_exact(head.as_flattened_mut())?;
        let [errno, length] = head.map(u32::from_ne_bytes);
        let mut body = vec![0; length as usize];
        self.0.read_exact(&mut body)?;
        if errno == 0 { Ok(String::from_utf8(body).unwrap()) } else { Err(io::Error::from_raw_os_error(errno as i32)) }
    }

    fn workers(&mut self) -> io::Result<Vec<String>> {
        Ok(self.ask("L/uct/worker")?.split_terminator('\0').map(|name| format!("/uct/worker/{name}")).collect())
    }
}

fn start(user: &User, steps: &str) -> Loader {
    Loader::start(user.run().args(user.loading(Ucx::Debian, steps)))
}

/// With UCX mapped and never called, so that it has no thread or descriptor of its own.
fn start_unused(user: &User, steps: &str) -> Loader {
    let mut words = user.loading(Ucx::Debian, steps);
    words[1] = "map".into();
    Loader::start(user.run().args(words))
}

#[test]
fn a_process_without_ucx_or_that_opts_out_gets_no_thread_and_no_socket() {
    let user = User::new();
    let plain = Loader::start(user.run().arg(&user.loader).args(["thread", "wait"]));
    wait_for("its own thread's end", || (threads(plain.pid).len() == 1).then_some(()));
    let steps = user.loading(Ucx::Debian, "worker wait");
    let opted_out = Loader::start(user.run().env("QPWATCH_DISABLE", "1").args(&steps));
    let untouched = Loader::start(user.command("env").args(&steps));
    assert_eq!(threads(opted_out.pid).len(), threads(untouched.pid).len());
    assert!(!has_socket(plain.pid) && !has_socket(opted_out.pid));
}

#[test]
fn a_process_that_publishes_by_itself_is_left_to_it() {
    isolated(|| {
        let user = private_tmp();
        let _vfs = user.ucx_vfs();
        let steps = user.loading(Ucx::Fuse, "worker wait");
        let [under_run, untouched] =
            [user.run(), user.command("env")].map(|mut command| Loader::start(command.args(&steps)));
        wait_for("the bridge to bow out", || {
            (threads(under_run.pid).len() == threads(untouched.pid).len()).then_some(())
        });
        assert!(!has_bridge(under_run.pid) && !has_socket(under_run.pid));
    });
}

#[test]
fn it_serves_names_values_and_links_of_two_copies_of_ucx() {
    let user = User::new();
    let mut run = user.run();
    run.args(user.loading(Ucx::Debian, "worker wait")).args(&user.loading(Ucx::Wheel, "worker wait")[1..]);
    let mut loader = Loader::start(&mut run);
    let mut client = Client::owner(loader.pid);
    let [worker] = &client.workers().unwrap()[..] else { panic!("not one worker") };
    let ifaces = client.ask(&format!("L{worker}/iface")).unwrap();
    let iface = format!("{worker}/iface/{}", ifaces.split('\0').next().unwrap());
    client.ask(&format!("L{iface}")).unwrap();
    assert!(client.ask(&format!("K{iface}/memory_domain")).unwrap().contains("component/"));
    assert_eq!(client.ask("R/ucs/global_opts/log_level").unwrap(), "ERROR\n");
    assert_eq!(client.ask("R/uct/nothing").unwrap_err().kind(), io::ErrorKind::NotFound);
    loader.advance();
    assert_eq!(client.workers().unwrap().len(), 2);
}

#[test]
fn it_answers_only_its_owner() {
    let user = User::new();
    let loader = start(&user, "worker wait");
    assert!(Client::owner(loader.pid).workers().is_ok());
    for other in [0, USERS[1], USERS[2]] {
        assert!(Client::of(loader.pid, other).workers().is_err(), "uid {other}");
    }
    // With no uid mapped, the owner and all others look alike from inside.
    let unmapped = Loader::start(user.run().args(["unshare", "-U"]).args(user.loading(Ucx::Debian, "thread wait")));
    await_bridge(unmapped.pid);
    assert!(Client::of(unmapped.pid, USERS[1]).ask("L/").is_err());
}

#[test]
fn bad_requests_and_too_many_clients_cost_only_their_connections() {
    let user = User::new();
    let mut loader = start(&user, "worker wait");
    for request in ["", "W/ucs/global_opts/log_level", "Luct", &format!("L/{}", "x".repeat(5000))] {
        assert!(Client::owner(loader.pid).ask(request).is_err(), "{request}");
    }
    let mut clients: Vec<_> = (0..17).map(|_| Client::owner(loader.pid)).collect();
    assert_eq!(clients.iter_mut().filter_map(|client| client.workers().ok()).count(), 16);
    assert!(loader.finish().success());
}

#[test]
fn forks_and_the_exit_go_well_while_it_is_read_without_pause() {
    let user = User::new();
    for _ in 0..5 {
        let mut loader = start(&user, "worker wait forks 20");
        let mut client = Client::owner(loader.pid);
        client.workers().unwrap();
        let reading = std::thread::spawn(move || while client.workers().is_ok() {});
        assert!(loader.finish().success());
        reading.join().unwrap();
        assert!(!has_socket(loader.pid));
    }
}

#[test]
fn a_child_of_fork_and_the_program_after_exec_get_a_bridge_of_their_own() {
    let user = User::new();
    let mut run = user.run();
    let conda = user.loading(Ucx::Conda, "worker wait");
    run.args(user.loading(Ucx::Debian, "worker wait exec")).arg(&user.loader).arg("map").arg(&conda[2]);
    run.args(["thread", "wait", "detach"]).args(&conda[1..]);
    let mut loader = Loader::start(&mut run);
    let parent = loader.pid;
    let mut before = Client::owner(parent);
    assert!(before.workers().is_ok());

    loader.advance();
    assert!(before.workers().is_err());
    assert!(Client::owner(parent).ask("L/").unwrap().contains("ucs"));

    loader.advance();
    assert_ne!(loader.pid, parent);
    assert_eq!(Client::owner(loader.pid).workers().unwrap().len(), 1);
    wait_for("the parent's socket to close", || (!has_socket(parent)).then_some(()));
}

#[test]
fn a_forked_helper_is_not_taken_for_a_rank() {
    isolated(|| {
        let user = User::new();
        let helper = start(&user, "worker helper");
        await_bridge(helper.running.pid());
        let (code, report) = json(qpwatch().args(["check", "-i", "1", "--json"]));
        let pids: Vec<_> = report["processes"].as_array().unwrap().iter().map(|it| it["pid"].as_u64()).collect();
        assert_eq!((code, pids), (0, vec![Some(helper.running.pid().into())]), "{report}");
        assert!(!has_socket(helper.pid));
    });
}

#[test]
fn a_program_that_ends_its_main_thread_first_still_exits() {
    let user = User::new();
    let mut loader = start_unused(&user, "thread wait end-main");
    Client::owner(loader.pid).ask("L/").unwrap();
    assert!(loader.finish().success());
}

#[test]
fn a_program_linked_with_musl_runs_without_a_bridge() {
    let user = User::new();
    let script = "echo 'int main(void) { return 42; }' | musl-gcc -x c -o program - && exec ./program";
    let output = user.run().args(["sh", "-c", script]).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(42), &b""[..]), "{output:?}");
}

#[test]
fn descriptors_that_the_program_closes_and_reuses_are_left_alone() {
    let user = User::new();
    let mut loader = start_unused(&user, "thread wait reuse-descriptors wait check-descriptors exec true");
    let mut client = Client::owner(loader.pid);
    client.ask("L/").unwrap();
    loader.advance();
    assert!(client.ask("L/").is_err());
    wait_for("the bridge to give up", || (!has_bridge(loader.pid)).then_some(()));
    assert!(loader.finish().success());
}
