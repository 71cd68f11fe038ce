//! A client that reads without pause, and with none of qpwatch's care, while real endpoints come and go.

use std::io::{self, ErrorKind};
use std::process::Stdio;

use super::client::Client;
use crate::mlx5::support::adapter::with_adapter;
use crate::mlx5::support::job::{Job, Transport};
use crate::support::ucx::Ucx;
use crate::support::{Running, wait_for};

/// What has gone since it was listed is empty.
fn unless_gone<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

/// Reads one file of every endpoint that has it.
fn read_all(client: &mut Client, file: &str) -> io::Result<Vec<String>> {
    let mut values = Vec::new();
    for worker in unless_gone(client.workers())? {
        for iface in unless_gone(client.list(&format!("{worker}/iface")))? {
            unless_gone(client.list(&iface))?;
            for endpoint in unless_gone(client.list(&format!("{iface}/ep")))? {
                values.push(unless_gone(client.ask(&format!("R{endpoint}/{file}")))?);
            }
        }
    }
    values.retain(|value| !value.is_empty());
    Ok(values)
}

fn read_until_exit(job: &Job, words: &str) {
    let mut process = Running::start(job.command(None, words).stdout(Stdio::null()));
    let mut client = Client::owner(process.pid());
    let mut count = 0;
    while let Ok(values) = read_all(&mut client, "qp_num") {
        count += values.len();
    }
    let status = wait_for("the program's end", || process.0.try_wait().unwrap());
    println!("{words}: {count} reads");
    assert!(status.success() && count > 0, "{words}: {status} after {count} reads");
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn address_sanitizer_sees_no_use_of_freed_memory() {
    with_adapter(|| {
        let job = Job::new(Ucx::Sanitized, Transport::Rc).env(("UCX_MEM_EVENTS", "n"));
        read_until_exit(&job.env(("ASAN_OPTIONS", "verify_asan_link_order=0:detect_leaks=0")), "churn-asan 1000");
    });
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_lingering_ud_endpoint_leaves_the_tree_before_its_memory_is_unmapped() {
    // Whatever does not fit in a gap of the heap gets pages of its own, which `free` unmaps.
    let own_pages = "glibc.malloc.mmap_threshold=0:glibc.malloc.top_pad=0:glibc.malloc.tcache_count=0";
    with_adapter(|| {
        let job =
            Job::new(Ucx::Conda, Transport::Ud).env(("GLIBC_TUNABLES", own_pages)).env(("UCX_UD_LINGER_TIMEOUT", "5s"));
        let (mut sender, mut receiver) = job.pair();
        for _ in 0..7 {
            sender.connect(&mut receiver);
        }
        // UCX frees closed endpoints only on an interface that stays in use.
        sender.tell("close");
        sender.connect(&mut receiver);
        let mut client = Client::owner(sender.pid);
        let is_closed =
            |flags: &String| u32::from_str_radix(flags.trim().trim_start_matches("0x"), 16).unwrap() & 1 == 1;
        let mut lists_closed =
            || read_all(&mut client, "flags").expect("the process has crashed").iter().any(is_closed);
        wait_for("a closed endpoint to be listed", || lists_closed().then_some(()));
        wait_for("all closed endpoints to leave the tree", || (!lists_closed()).then_some(()));
        assert_eq!(sender.exit_status(), None);
    });
}
