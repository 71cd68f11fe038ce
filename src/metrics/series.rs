//! Which series there are: a report, the events so far and the agent's cost, as one page.

use std::collections::BTreeMap;
use std::fmt::Display;

use strum::IntoEnumIterator;

use super::cost::Cost;
use super::hangs::{self, Hangs};
use super::jobs;
use super::page::{Labels, Page, with};
use model::report::port::PortFault;
use model::report::{Cause, Event, EventKind, Method, Port, Process, Report, Status, Visibility};

/// The events since the daemon started.
#[derive(Default)]
pub struct EventCounts {
    events: BTreeMap<EventKind, u64>,
    stalls: BTreeMap<Cause, u64>,
}

impl EventCounts {
    pub fn count(&mut self, event: &Event) {
        *self.events.entry(event.event).or_default() += 1;
        if event.event == EventKind::Stuck {
            *self.stalls.entry(event.cause.unwrap_or(Cause::Unknown)).or_default() += 1;
        }
    }
}

pub fn render(
    report: &Report,
    out_of_sight: &[&Process],
    counts: &EventCounts,
    hangs: &Hangs,
    cost: Option<Cost>,
    max_jobs: usize,
) -> String {
    let mut page = Page::new();
    node(&mut page, report);
    coverage(&mut page, report);
    page.gauge("processes_out_of_sight", "Processes whose queues can no longer be read", out_of_sight.len() as f64);
    jobs::add(&mut page, report, out_of_sight, max_jobs);
    hangs::add(&mut page, hangs, max_jobs);
    ports(&mut page, &report.ports);
    events(&mut page, counts);
    agent(&mut page, cost);
    page.text()
}

/// One series for every word of a vocabulary, zeros included, so that the first of anything shows as a rise.
fn by_word<W: IntoEnumIterator + Display + Copy>(
    labels: &[(&'static str, String)],
    name: &'static str,
    count: impl Fn(W) -> u64,
) -> Vec<(Labels, f64)> {
    W::iter().map(|word| (with(labels, name, word), count(word) as f64)).collect()
}

fn node(page: &mut Page, report: &Report) {
    let status = by_word(&[], "status", |status: Status| (status == report.status).into());
    page.gauges("status", "1 for the node's status, 0 for the others", status);
    page.gauge("complete", "0 if something could not be seen or decided", report.complete.into());
    page.gauge("report_timestamp_seconds", "When these metrics were taken", report.time.as_second() as f64);
    let qps = report.counts.each().map(|(state, count)| (with(&[], "state", state), count as f64));
    page.gauges("qps", "Queue pairs, by state", qps);
    page.gauge("qps_in_error", "QPs in the error state whose job waits", report.qps_in_error as f64);
    let processes = by_word(&[], "visibility", |visibility: Visibility| {
        report.processes.iter().filter(|process| process.visibility == visibility).count() as u64
    });
    page.gauges("processes", "UCX and RDMA processes, by how well they can be seen", processes);
}

fn coverage(page: &mut Page, report: &Report) {
    let all = || report.processes.iter().filter_map(|process| process.coverage.as_ref());
    let read = by_word(&[], "method", |method: Method| all().filter(|one| one.method == method).count() as u64);
    page.gauges("read_processes", "Processes, by whether their memory or their files are read", read);
    let unexamined: u64 = all().map(|one| one.unexamined).sum();
    page.gauge("unexamined_qps", "QPs that were found and not yet read", unexamined as f64);
    let oldest = all().filter_map(|one| one.oldest_look_s).fold(0.0, f64::max);
    page.gauge("oldest_look_seconds", "The age of the oldest sample of any QP", oldest);
}

fn ports(page: &mut Page, ports: &[Port]) {
    let all = || ports.iter().map(|port| (with(&with(&[], "device", &port.device), "port", port.port), port));
    let up = all().filter_map(|(labels, port)| Some((labels, f64::from(port.state.as_ref()? == "active"))));
    page.gauges("port_up", "1 if the port is active", up);
    let rates = all().filter_map(|(labels, port)| Some((labels, port.rate_gbps? * 1e9 / 8.0)));
    page.gauges("port_rate_bytes_per_second", "The port's link rate", rates);
    let faults = all()
        .flat_map(|(labels, port)| by_word(&labels, "fault", |fault: PortFault| port.faults.contains(&fault).into()));
    page.gauges("port_fault", "1 while the port has this fault", faults);
    let growth = all().flat_map(|(labels, port)| {
        let grown = port.growth.iter().filter(|(_, growth)| **growth > 0);
        grown.map(move |(counter, growth)| (with(&labels, "counter", counter), *growth as f64))
    });
    page.counters("port_growth", "Growth of error, retransmission and congestion counters", growth);
}

fn events(page: &mut Page, counts: &EventCounts) {
    let events = by_word(&[], "event", |kind: EventKind| counts.events.get(&kind).copied().unwrap_or(0));
    page.counters("events", "Events, by kind", events);
    let stalls = by_word(&[], "cause", |cause: Cause| counts.stalls.get(&cause).copied().unwrap_or(0));
    page.counters("stalls", "QPs that became stuck, by cause", stalls);
}

fn agent(page: &mut Page, cost: Option<Cost>) {
    page.gauges("build_info", "The agent's version", [(with(&[], "version", env!("CARGO_PKG_VERSION")), 1.0)]);
    if let Some(cost) = cost {
        page.counters("agent_cpu_seconds", "CPU time of the daemon and its children", [(Vec::new(), cost.cpu_s)]);
        page.gauge("agent_memory_bytes", "Resident memory of the daemon and its readers", cost.memory_bytes as f64);
        page.gauge("agent_readers", "Reader processes", cost.readers as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::example;
    use model::units::Pid;

    /// Series come in no fixed order.
    fn series(report: &Report, max_jobs: usize) -> Vec<String> {
        let mut counts = EventCounts::default();
        counts
            .count(&Event { cause: Some(Cause::LinkDown), ..Event::new(EventKind::Stuck, report.time, "", "".into()) });
        let page = render(
            report,
            &[&report.processes[3]],
            &counts,
            &Hangs {
                jobs: vec![hangs::HungJob { owner: report.jobs[2].owner.clone(), certain: true }],
                lost_node_s: 600.0,
            },
            Some(Cost { cpu_s: 1.5, memory_bytes: 1 << 23, readers: 2 }),
            max_jobs,
        );
        let mut lines: Vec<_> = page.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
        lines.sort();
        lines
    }

    #[test]
    fn names_and_labels_stay_as_released() {
        let page = series(&example::report(), 64).join("\n").replace(env!("CARGO_PKG_VERSION"), "X");
        insta::assert_snapshot!(page);
    }

    #[test]
    fn by_default_no_series_names_a_job_or_a_user() {
        let lines = series(&example::report(), crate::metrics::Settings::default().max_jobs);
        assert!(lines.iter().all(|line| !line.contains("job_id") && !line.contains("uid")), "{lines:#?}");
        assert!(lines.contains(&r#"qpwatch_qps{state="stuck"} 1.0"#.into()));
    }

    #[test]
    fn beyond_the_limit_the_stuck_job_is_kept_and_the_rest_are_counted() {
        let lines = series(&example::report(), 1);
        assert!(lines.contains(&r#"qpwatch_job_qps{job_id="9912",uid="1001",state="stuck"} 1.0"#.into()), "{lines:#?}");
        assert!(lines.iter().all(|line| !line.contains("job_id") || line.contains("9912")));
        assert!(lines.contains(&"qpwatch_jobs_omitted 2.0".into()));
    }

    #[test]
    fn a_job_id_stays_one_short_label_and_a_launchers_pid_is_in_none() {
        let mut report = example::report();
        report.processes[0].owner.job = Some(format!("\"}} 1\nforged 1\x1b{}", "x".repeat(5000)));
        report.processes[1].owner.job = None;
        report.processes[1].owner.launcher = Some(Pid(31337));
        for line in series(&report, 64) {
            assert!(line.starts_with("qpwatch_") && line.len() < 200, "{line}");
            assert!(!line.contains('\x1b') && !line.contains("31337"), "{line}");
        }
    }
}
