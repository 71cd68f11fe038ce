//! Processes that free endpoints and workers while the daemon reads them.

use std::collections::HashSet;
use std::io::read_to_string;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::support::adapter::with_adapter;
use super::support::job::{Job, Transport};
use super::support::watcher::Watcher;
use crate::support::ucx::Ucx;
use crate::support::{Running, wait_for};

const TRANSPORTS: [Transport; 3] = [Transport::Rc, Transport::Dc, Transport::Ud];

/// The daemon reads as much as it is willing to.
const EAGER: &str = "cpu_budget = 100\ninterval = 0.05";

/// `QPWATCH_TEST_TEARDOWNS=20000` gives the full run.
fn teardowns() -> u32 {
    std::env::var("QPWATCH_TEST_TEARDOWNS").map_or(2000, |number| number.parse().unwrap())
}

/// qpwatch backs off from a process whose endpoints keep vanishing, so many short ones get read more than a long one.
const TEARDOWNS_IN_A_PROCESS: u32 = 700;

#[derive(Default)]
struct Totals {
    closed_endpoints: u32,
    closed_workers: u32,
    /// The ids of the queues that had counters in a report, for each of `TRANSPORTS`.
    read: [HashSet<String>; 3],
}

/// Runs `program` on each transport at once, to its end.
fn run_on_each_transport(job: &Job, program: &str, watcher: &Watcher, totals: &mut Totals) {
    let mut processes = TRANSPORTS.map(|transport| {
        let words = format!("UCX_TLS={} {program} {TEARDOWNS_IN_A_PROCESS}", transport.selection());
        Running::start(job.command(None, &words).stdout(Stdio::piped()))
    });
    wait_for("the processes to end", || {
        for qp in watcher.list("qps").iter().filter(|qp| !qp["pi"].is_null()) {
            let transport = TRANSPORTS.iter().position(|transport| qp["transport"] == transport.name()).unwrap();
            totals.read[transport].insert(qp["id"].to_string());
        }
        processes.iter_mut().all(|process| process.0.try_wait().unwrap().is_some()).then_some(())
    });
    for (transport, process) in TRANSPORTS.iter().zip(&mut processes) {
        let said = read_to_string(process.0.stdout.take().unwrap()).unwrap();
        let status = process.0.wait().unwrap();
        assert!(status.success(), "the process on {transport:?} ended with {status}: {said}");
        let (endpoints, workers) = said.lines().last().unwrap().split_once(' ').unwrap();
        totals.closed_endpoints += endpoints.parse::<u32>().unwrap();
        totals.closed_workers += workers.parse::<u32>().unwrap();
    }
}

fn churn(job: &Job, program: &str) {
    let watcher = Watcher::start(EAGER);
    let mut totals = Totals::default();
    while totals.closed_endpoints < teardowns() {
        run_on_each_transport(job, program, &watcher, &mut totals);
    }
    // A run in which the daemon read nothing would prove nothing.
    wait_for("the daemon to read RC endpoints and DCIs", || {
        let [rc, dc, _] = &totals.read;
        if !rc.is_empty() && !dc.is_empty() {
            return Some(());
        }
        run_on_each_transport(job, program, &watcher, &mut totals);
        None
    });

    let [rc, dc, ud] = totals.read.map(|queues| queues.len());
    println!("closed {} endpoints and {} workers", totals.closed_endpoints, totals.closed_workers);
    println!("read at least {rc} RC endpoints, {dc} DCIs and {ud} UD endpoints; events: {:?}", watcher.event_kinds());
    for alarm in ["stuck", "gone", "lost"] {
        assert!(watcher.events(alarm).is_empty(), "{alarm} was raised");
    }
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn teardowns_under_the_daemon_crash_no_process_and_raise_no_alarm() {
    // Freed memory is overwritten, so that a use of it has consequences.
    with_adapter(|| churn(&overwriting_freed_memory(Job::new(Ucx::Conda, Transport::Rc)), "churn"));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn address_sanitizer_sees_no_use_of_freed_memory_through_the_bridge() {
    with_adapter(|| {
        let job = Job::new(Ucx::Sanitized, Transport::Rc)
            // The sanitizer ends a process at its first report. It and UCX would both take over mmap.
            .env(("ASAN_OPTIONS", "verify_asan_link_order=0:detect_leaks=0"))
            .env(("UCX_MEM_EVENTS", "n"));
        churn(&job, "churn-asan");
    });
}

/// With this byte, a freed UD endpoint reads as one that is open.
fn overwriting_freed_memory(job: Job) -> Job {
    job.env(("MALLOC_PERTURB_", "166")).env(("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"))
}

/// UCX lists a closed UD endpoint again while it lingers, and then frees it without taking it out of the tree.
/// That needs the interface to stay in use, which one open endpoint sees to.
fn outlive_lingering_ud_endpoints(job: Job) {
    let job = job.env(("UCX_UD_LINGER_TIMEOUT", "5s"));
    let watchers = ["true", "false"].map(|direct| Watcher::start(&format!("cpu_budget = 10\ndirect = {direct}")));
    let (mut sender, mut receiver) = job.pair();
    for _ in 0..7 {
        sender.connect(&mut receiver);
    }
    sender.tell("close");
    sender.connect(&mut receiver);
    sender.tell("stream");
    for watcher in &watchers {
        watcher.wait_for_qp(sender.pid, "active");
    }

    // They are freed after 5 to 9 s.
    let end = Instant::now() + Duration::from_secs(18);
    while Instant::now() < end {
        assert_eq!([sender.exit_status(), receiver.exit_status()], [None, None]);
        std::thread::sleep(Duration::from_millis(200));
    }
    for watcher in &watchers {
        assert_eq!(watcher.event_kinds(), [""; 0]);
        wait_for("a complete report", || (watcher.report()["complete"] == true).then_some(()));
    }
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_freed_ud_endpoint_whose_memory_is_reused_is_not_stuck() {
    with_adapter(|| outlive_lingering_ud_endpoints(overwriting_freed_memory(Job::new(Ucx::Conda, Transport::Ud))));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_freed_ud_endpoint_whose_memory_is_unmapped_crashes_no_process() {
    // Whatever does not fit in a gap of the heap gets pages of its own, which `free` unmaps.
    let own_pages = "glibc.malloc.mmap_threshold=0:glibc.malloc.top_pad=0:glibc.malloc.tcache_count=0";
    with_adapter(|| {
        outlive_lingering_ud_endpoints(Job::new(Ucx::Conda, Transport::Ud).env(("GLIBC_TUNABLES", own_pages)))
    });
}
