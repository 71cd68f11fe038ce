//! What verdicts need besides the queues: perf, access to memory, ports, the kernel log and settings.

use rustix::thread::CapabilitySet;

use super::{Check, Facts};
use model::report::text::or_dash;
use model::report::{Port, Status};

/// Described in one check; a node with virtual functions can have hundreds.
const MAX_PORTS: usize = 16;

pub fn checks(facts: &Facts) -> Vec<Check> {
    vec![perf(facts), calls(facts), ptrace(facts), ports(facts), kernel_log(facts), config(facts)]
}

fn perf(facts: &Facts) -> Check {
    const NAME: &str = "perf";
    const EFFECT: &str = "so most stalls stay unconfirmed";
    // Only Debian's and Ubuntu's kernels have levels above 2, at which they ask for CAP_SYS_ADMIN.
    let is_restricted = facts.perf_paranoia > 2;
    let setting = format!("kernel.perf_event_paranoid is {}", facts.perf_paranoia);
    let daemon_is_admin = facts.root_daemon.map(|daemon| daemon.capabilities.contains(CapabilitySet::SYS_ADMIN));
    match &facts.perf_refusal {
        _ if is_restricted && daemon_is_admin == Some(false) => Check::blind(
            NAME,
            format!("{setting} and the daemon lacks CAP_SYS_ADMIN, {EFFECT}"),
            "give it that as the packaged unit does, or `sysctl kernel.perf_event_paranoid=2`",
        ),
        Some((reason, remedy)) => {
            let check = Check::blind(NAME, format!("{reason}, {EFFECT}"), *remedy);
            if is_restricted { excused_by_the_daemon(check, facts) } else { check }
        }
        None if is_restricted && facts.uid == 0 => {
            Check::ok(NAME, format!("root can tell polling from computing, but a user's own check cannot: {setting}"))
        }
        None => Check::ok(NAME, "perf events can tell polling from computing"),
    }
}

/// QPs are watched as well without this, so it leaves the status alone.
fn calls(facts: &Facts) -> Check {
    const NAME: &str = "calls";
    match &facts.breakpoint_refusal {
        None => Check::ok(NAME, "hardware breakpoints can tell whether a rank's call returns"),
        Some(_) if facts.perf_refusal.is_some() => Check::ok(NAME, "without perf, calls are not watched either"),
        Some(why) => Check::ok(NAME, format!("a hang with no RDMA traffic to go by is unknown, as {why}")),
    }
}

/// For what the kernel denies to a user and not to root.
fn excused_by_the_daemon(check: Check, facts: &Facts) -> Check {
    if facts.uid != 0 && facts.root_daemon.is_some() { check.excused("not for the node's daemon") } else { check }
}

fn ptrace(facts: &Facts) -> Check {
    const NAME: &str = "ptrace";
    let scope = facts.ptrace_scope;
    let slow = format!("kernel.yama.ptrace_scope is {scope}, so counters are read the slow way, through the VFS");
    let blind = format!("{slow}, and a wait on UCX's event descriptor is not recognised");
    match scope {
        0 => Check::ok(NAME, "a job's memory may be read"),
        1 | 2 if facts.uid == 0 => {
            Check { remedy: Some("`sysctl kernel.yama.ptrace_scope=0`".into()), ..Check::ok(NAME, slow) }
        }
        1 | 2 => {
            let check = Check::blind(NAME, blind, "run qpwatch as root, or `sysctl kernel.yama.ptrace_scope=0`");
            excused_by_the_daemon(check, facts)
        }
        _ => Check::blind(NAME, blind, "lower it in /etc/sysctl.d and reboot"),
    }
}

fn ports(facts: &Facts) -> Check {
    let ports = &facts.report.ports;
    let name = |port: &Port| format!("{}:{}", port.device, port.port);
    // The findings come worst first.
    let of_ports = |text: &str| ports.iter().any(|port| text.contains(&format!("port {} ", name(port))));
    let findings: Vec<_> =
        facts.report.findings.iter().filter(|found| found.status != Status::Ok && of_ports(&found.text)).collect();
    if let Some(worst) = findings.first() {
        let detail = findings.iter().take(MAX_PORTS).map(|found| found.text.as_str()).collect::<Vec<_>>().join("; ");
        return Check { name: "ports", status: worst.status, detail, remedy: worst.remedy.clone() };
    }
    let describe = |port: &Port| {
        let rate = port.rate_gbps.map(|rate| format!(" at {rate} Gb/s")).unwrap_or_default();
        let gaps =
            if port.unreadable.is_empty() { String::new() } else { format!(" ({})", port.unreadable.join("; ")) };
        format!("{} is {}{rate}{gaps}", name(port), or_dash(port.state.as_ref()))
    };
    match ports.as_slice() {
        [] => Check::ok("ports", "this node has no RDMA port"),
        _ => Check::ok("ports", ports.iter().take(MAX_PORTS).map(describe).collect::<Vec<_>>().join(", ")),
    }
}

fn kernel_log(facts: &Facts) -> Check {
    const NAME: &str = "kernel-log";
    let Some(error) = &facts.kernel_log_error else {
        return Check::ok(NAME, "adapter faults in the kernel log are seen");
    };
    let detail = format!("/dev/kmsg cannot be read, so adapter faults go unseen: {error}");
    let check = Check::blind(NAME, detail, "run qpwatch as root, with /dev/kmsg and CAP_SYSLOG");
    match facts.uid {
        1.. => check.excused("usual for a user"),
        0 if facts.report.ports.is_empty() => check.excused("there is no adapter"),
        0 => check,
    }
}

fn config(facts: &Facts) -> Check {
    match &facts.config_error {
        None => Check::ok("config", "the configuration is valid"),
        Some(error) => Check::blind("config", error, "correct the file; the other checks used the defaults"),
    }
}
