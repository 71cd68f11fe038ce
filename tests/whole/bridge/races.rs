//! The races in UCX's tree, made to happen every time in real builds of UCX.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::process::{Command, Stdio};

use super::client::Client;
use super::compile;
use crate::support::Running;
use crate::support::ucx::{Loader, Ucx, User};

fn races(user: &User, mode: &str, copies: &[Ucx]) -> Command {
    let mut run = user.run();
    run.arg(compile("races", &["-ldl"], &user.home.path().join("races"))).arg(mode);
    run.args(copies.iter().map(|ucx| ucx.libucp()));
    run
}

#[test]
#[ignore = "needs root and UCX"]
fn no_removal_overlaps_a_read_however_ucx_was_built_named_or_loaded() {
    let user = User::new();
    for (mode, copies) in [
        ("remove", &[Ucx::Debian][..]),
        ("remove-lazily", &[Ucx::Debian]),
        ("remove", &[Ucx::Conda]),
        ("remove-lazily", &[Ucx::Debian, Ucx::Wheel]),
    ] {
        let mut program = Loader::start(&mut races(&user, mode, copies));
        let mut client = Client::owner(program.pid);
        for copy in 0..copies.len() {
            if copy > 0 {
                program.advance();
            }
            // The program may have ended before the last answer is sent.
            let _ = client.ask(&format!("R/slow{copy}"));
        }
        assert!(program.finish().success(), "{mode} {copies:?}");
    }
}

#[test]
#[ignore = "needs root and UCX"]
fn a_read_that_never_ends_holds_the_program_up_only_for_a_while() {
    let user = User::new();
    let mut program = Loader::start(&mut races(&user, "deadlock", &[Ucx::Debian]));
    let mut client = Client::owner(program.pid);
    client.send("R/slow0").unwrap();
    assert!(program.finish().success());
}

#[test]
#[ignore = "needs root and UCX"]
fn an_interface_whose_refresh_was_lost_is_refreshed_once_it_is_marked_dirty() {
    let user = User::new();
    for ucx in [Ucx::Debian, Ucx::Conda, Ucx::Wheel] {
        let mut program =
            Running::start(races(&user, "lose-refresh", &[ucx]).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut said = BufReader::new(program.0.stdout.take().unwrap()).lines();
        said.next().unwrap().unwrap();
        let mut client = Client::owner(program.pid());
        assert_eq!(client.ask("R/qpwatch/protected").unwrap(), "1\n", "{ucx:?}");
        let iface = client.first_iface();
        writeln!(program.0.stdin.as_ref().unwrap(), "{}", iface.rsplit('/').next().unwrap()).unwrap();
        said.next().unwrap().unwrap();

        let unrefreshed = [format!("{iface}/memory_domain")];
        assert_eq!([client.list(&iface).unwrap(), client.list(&iface).unwrap()], [unrefreshed.clone(), unrefreshed]);
        client.ask(&format!("D{iface}")).unwrap();
        assert!(client.list(&iface).unwrap().len() > 1, "{ucx:?}");

        for no_iface in [format!("{iface}0"), format!("{iface}/capability"), "/uct/worker".into()] {
            assert_eq!(client.ask(&format!("D{no_iface}")).unwrap_err().kind(), ErrorKind::NotFound);
        }
    }
}
