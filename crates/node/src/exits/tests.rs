use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use super::*;
use crate::discovery::Key;
use model::evidence::Facts;

fn target(child: &Child, devices: &[&str]) -> Target {
    let pid = Pid(child.id());
    let facts = Facts {
        pid,
        alive: true,
        owner: Workload::default(),
        command: None,
        rank: Some(3),
        as_rank: Default::default(),
        ucx: false,
        other_rdma: false,
        devices: devices.iter().map(ToString::to_string).collect(),
        ports: Vec::new(),
        stopped: false,
        access: Access::Nothing,
    };
    Target { key: Key { pid, start: Stat::read(pid).unwrap().start, tree: "".into() }, facts, address: None }
}

fn shell() -> Child {
    Command::new("sh").stdin(Stdio::piped()).spawn().unwrap()
}

#[test]
fn an_end_is_told_once_with_its_status_or_signal_and_the_devices_last_held() {
    let (outbox, ends) = mpsc::channel();
    let exits = Exits::start(move |ended| outbox.send(ended).unwrap()).unwrap();
    for (line, how) in [("exit 0", "exit status 0"), ("exit 3", "exit status 3"), ("kill -KILL $$", "SIGKILL")] {
        let mut child = shell();
        for devices in [&[][..], &["mlx5_0"], &[]] {
            exits.follow(&[target(&child, devices)]);
        }
        writeln!(child.stdin.as_ref().unwrap(), "{line}").unwrap();
        let options = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&child)), options)
            .unwrap();
        exits.follow(&[]);
        child.wait().unwrap();
        let told: Vec<_> = ends.try_iter().map(|it| (it.end.pid.0, it.end.rank, it.end.how(), it.devices)).collect();
        assert_eq!(told, [(child.id(), Some(3), how.into(), vec!["mlx5_0".into()])]);
    }
}

#[test]
#[ignore = "needs root, in the machine's first namespaces"]
fn the_connector_has_the_status_of_a_process_that_was_reaped_at_once() {
    let connector = Connector::open().unwrap();
    let mut child = shell();
    writeln!(child.stdin.as_ref().unwrap(), "exit 7").unwrap();
    child.wait().unwrap();
    let mut descriptors = [rustix::event::PollFd::new(&connector, rustix::event::PollFlags::IN)];
    let status = loop {
        let deadline = rustix::event::Timespec { tv_sec: 90, tv_nsec: 0 };
        assert_eq!(rustix::event::poll(&mut descriptors, Some(&deadline)), Ok(1));
        if let Some((_, status)) = connector.next_exit().filter(|(pid, _)| pid.0 == child.id()) {
            break status;
        }
    };
    assert_eq!(libc::WEXITSTATUS(status), 7);
}
