//! What the bridge does, and leaves undone, inside a process.

use std::io;

use super::client::{Client, name};
use super::{BRIDGE_DESCRIPTORS, HIGH_DESCRIPTOR, assert_observed, await_bridge, compile, descriptors};
use crate::support::node::{USERS, isolated};
use crate::support::ucx::{Loader, Ucx, User, has_bridge, threads};
use crate::support::{json, qpwatch, wait_for};

fn has_socket(pid: u32) -> bool {
    std::fs::read_to_string("/proc/self/net/unix").unwrap().contains(&format!("@{}\n", name(pid)))
}

fn start(user: &User, steps: &str) -> Loader {
    Loader::start(user.run().args(user.loading(Ucx::Debian, steps)))
}

/// `tests/data/bridge/state.c`, linked to UCX.
fn start_linked(user: &User, steps: &str) -> Loader {
    let program = compile("state", &["-DWITH_UCX", "-lucp", "-lucs"], &user.home.path().join("state"));
    Loader::start(user.run().arg(program).args(steps.split(' ')))
}

#[test]
#[ignore = "needs root and UCX"]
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
#[ignore = "needs root and UCX"]
fn it_serves_names_values_and_links_of_two_copies_of_ucx() {
    let user = User::new();
    let mut run = user.run();
    run.args(user.loading(Ucx::Debian, "worker wait")).args(&user.loading(Ucx::Wheel, "worker wait")[1..]);
    let mut loader = Loader::start(&mut run);
    let mut client = Client::owner(loader.pid);
    let [worker] = &client.workers().unwrap()[..] else { panic!("not one worker") };
    let iface = client.list(&format!("{worker}/iface")).unwrap().remove(0);
    client.ask(&format!("L{iface}")).unwrap();
    assert!(client.ask(&format!("K{iface}/memory_domain")).unwrap().contains("component/"));
    assert_eq!(client.ask("R/ucs/global_opts/log_level").unwrap(), "ERROR\n");
    assert_eq!(client.ask("R/uct/nothing").unwrap_err().kind(), io::ErrorKind::NotFound);
    loader.advance();
    assert_eq!(client.workers().unwrap().len(), 2);
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn it_answers_only_its_owner() {
    let user = User::new();
    let loader = start(&user, "worker wait");
    assert!(Client::owner(loader.pid).workers().is_ok());
    for other in [0, USERS[1], USERS[2]] {
        assert!(Client::of(loader.pid, other).workers().is_err(), "uid {other}");
    }
    // With no uid mapped, the owner and all others look alike from inside.
    let unmapped = Loader::start(user.run().args(["unshare", "-U"]).args(user.loading(Ucx::Debian, "worker wait")));
    await_bridge(unmapped.pid);
    assert!(Client::of(unmapped.pid, USERS[1]).ask("L/").is_err());
}

#[test]
#[ignore = "needs root and UCX"]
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
#[ignore = "needs root and UCX"]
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
#[ignore = "needs root and UCX"]
fn a_child_of_fork_and_the_program_after_exec_get_a_bridge_of_their_own() {
    let user = User::new();
    let mut run = user.run();
    let conda = user.loading(Ucx::Conda, "worker wait");
    run.args(user.loading(Ucx::Debian, "worker wait exec")).args(&conda).arg("detach");
    run.args(&user.loading(Ucx::Wheel, "worker wait")[1..]);
    let mut loader = Loader::start(&mut run);
    let parent = loader.pid;
    let mut before = Client::owner(parent);
    assert!(before.workers().is_ok());

    loader.advance();
    assert!(before.workers().is_err());
    assert!(Client::owner(parent).ask("L/").unwrap().contains("ucs"));

    loader.advance();
    assert_ne!(loader.pid, parent);
    assert_eq!(Client::owner(loader.pid).workers().unwrap().len(), 2, "its own, and the copy of its parent's");
    wait_for("the parent's socket to close", || (!has_socket(parent)).then_some(()));
}

#[test]
#[ignore = "needs root and UCX"]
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
#[ignore = "needs root and UCX"]
fn a_program_that_ends_its_main_thread_first_still_exits() {
    let user = User::new();
    let mut loader = start_linked(&user, "start stop wait end-main");
    Client::owner(loader.pid).ask("L/").unwrap();
    assert!(loader.finish().success());
}

#[test]
#[ignore = "needs root and musl"]
fn a_program_linked_with_musl_runs_without_a_bridge() {
    let user = User::new();
    let script = "echo 'int main(void) { return 42; }' | musl-gcc -x c -o program - && exec ./program";
    let output = user.run().args(["sh", "-c", script]).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(42), &b""[..]), "{output:?}");
}

#[test]
#[ignore = "needs root and UCX"]
fn descriptors_that_the_program_closes_and_reuses_are_left_alone() {
    let user = User::new();
    let mut loader = start_linked(&user, "start stop wait fill-descriptors wait check-descriptors");
    let mut client = Client::owner(loader.pid);
    client.ask("L/").unwrap();
    loader.advance();
    assert!(client.ask("L/").is_err());
    wait_for("the bridge to give up", || (!has_bridge(loader.pid)).then_some(()));
    assert_eq!(loader.finish().code(), Some(42));
}

#[test]
#[ignore = "needs root and UCX"]
fn a_program_that_closes_every_descriptor_before_it_starts_ucx_is_served() {
    let user = User::new();
    for steps in ["wait close-all start wait", "start stop wait close-all start wait"] {
        let mut loader = start_linked(&user, steps);
        loader.advance();
        assert_eq!(Client::owner(loader.pid).workers().unwrap().len(), 1, "{steps}");
    }
}

#[test]
#[ignore = "needs root and UCX"]
fn clients_take_no_low_descriptor() {
    let user = User::new();
    let loader = start_linked(&user, "start stop close-all start stop wait");
    let mut clients = [Client::owner(loader.pid), Client::owner(loader.pid)];
    for client in &mut clients {
        client.ask("L/").unwrap();
    }
    let (low, high): (Vec<u32>, Vec<u32>) =
        descriptors(loader.pid).into_iter().partition(|number| *number < HIGH_DESCRIPTOR);
    assert_eq!((low, high.len()), (vec![0, 1, 2], BRIDGE_DESCRIPTORS + clients.len()));
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn a_container_whose_main_thread_has_ended_is_observed() {
    isolated(|| {
        let user = User::new();
        let mut run = user.run();
        run.args(["unshare", "-Urpfm", "--mount-proc"]).args(user.loading(Ucx::Debian, "worker wait end-main"));
        let mut container = Loader::start(&mut run);
        let pid = crate::support::node::children(container.running.pid())[0];
        drop(container.running.0.stdin.take());
        let state = || procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().state;
        wait_for("the main thread's end", || (state() == 'Z').then_some(()));
        assert_observed(qpwatch(), &[pid]);
    });
}
