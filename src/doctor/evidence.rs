//! What verdicts need besides the queues: perf, access to memory, ports, the kernel log, settings and a daemon.

use super::{Check, Facts};
use crate::report::text::or_dash;
use crate::report::{Port, Status};

/// Described in one check; a node with virtual functions can have hundreds.
const MAX_PORTS: usize = 16;

pub fn checks(facts: &Facts) -> Vec<Check> {
    vec![perf(facts), ptrace(facts), ports(facts), kernel_log(facts), config(facts), daemon(facts)]
}

fn perf(facts: &Facts) -> Check {
    match &facts.perf_refusal {
        None => Check::ok("perf", "perf events can tell polling from computing"),
        Some((reason, remedy)) => Check::blind("perf", format!("{reason}, so most stalls stay unconfirmed"), *remedy),
    }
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
        1 | 2 => Check::blind(NAME, blind, "run qpwatch as root, or `sysctl kernel.yama.ptrace_scope=0`"),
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

fn daemon(facts: &Facts) -> Check {
    let Some(error) = &facts.daemon_error else { return Check::ok("daemon", "the daemon answers") };
    let remedy = match facts.uid {
        0 => "`systemctl enable --now qpwatch`; `qpwatch check` needs no daemon",
        _ => "`qpwatch daemon &`; `qpwatch check` and `qpwatch run --watch DIR` need no daemon",
    };
    Check::blind("daemon", error.lines().next().unwrap_or_default(), remedy)
}
