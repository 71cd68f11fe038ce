//! The report on the fabric's port errors as Prometheus text, for node_exporter's textfile collector.

use super::page::{Labels, Page, label_value, with};
use fabric::errors::counters::Kind;
use fabric::errors::report::{Counter, Report};
use fabric::ids::{End, PortNum};
use model::report::Status;

fn at(end: &End) -> Labels {
    vec![("guid", end.guid.to_string()), ("node", label_value(&end.node)), ("port", end.port.to_string())]
}

pub fn text(report: &Report) -> String {
    let mut page = Page::new();
    let statuses = <Status as strum::IntoEnumIterator>::iter();
    let statuses = statuses.map(|status| (with(&[], "status", status), f64::from(status == report.verdict.status)));
    page.gauges("fabric_status", "1 for the status of the last scan", statuses);
    let is_port_error = |counter: &&Counter| counter.kind != Kind::Traffic && counter.end.port != PortNum::ALL;
    let errors = report.counters.iter().filter(is_port_error).map(|counter| {
        let labels = with(&at(&counter.end), "counter", &counter.counter);
        (with(&labels, "kind", counter.kind), counter.value as f64)
    });
    page.gauges("fabric_port_errors", "A port's error counter; absent while it is zero", errors);
    let paths = report.failed_paths.iter().map(|failed| {
        (with(&[("path", failed.path.clone()), ("status", failed.status.to_string())], "error", &failed.error), 1.0)
    });
    page.gauges("fabric_failed_path", "A direct route on which discovery got no answer", paths);
    let queries = report.failed_queries.iter().map(|failed| {
        let lid = failed.lid.map(|lid| lid.to_string()).unwrap_or_default();
        let port = [("node", label_value(&failed.node)), ("lid", lid), ("port", failed.port.to_string())];
        (with(&port, "query", &failed.query), 1.0)
    });
    page.gauges("fabric_failed_query", "A counter query that failed", queries);
    let lost = report.down_ports.iter().filter(|down| down.was.is_some()).map(|down| (at(&down.end), 1.0));
    page.gauges("fabric_link_lost", "A port that is down, and had a link in the earlier topology", lost);
    let slow = report.slow_links.iter().map(|link| (with(&at(&link.from), "rate", link.rate), 1.0));
    page.gauges("fabric_link_slow", "A link below what its ends can do, or below the earlier topology", slow);

    for (name, help, value) in [
        ("fabric_complete", "1 if the last scan was not cut off", Some(report.complete.into())),
        ("fabric_nodes_checked", "Nodes that the last scan reached", report.nodes_checked),
        ("fabric_ports_checked", "Ports that the last scan reached", report.ports_checked),
        ("fabric_silent_nodes", "Nodes that do not answer", Some(report.silent_nodes.len() as u64)),
        ("fabric_down_ports", "Ports that are down, unused ones too", Some(report.down_ports.len() as u64)),
        ("fabric_unparsed_lines", "Lines that were not understood", Some(report.unparsed_count)),
    ] {
        value.inspect(|value| page.gauge(name, help, *value as f64));
    }
    page.text()
}
