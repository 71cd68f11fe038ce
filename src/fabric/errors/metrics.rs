//! The report as Prometheus text, for node_exporter's textfile collector.

use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;

use super::counters::Kind;
use super::report::Report;
use crate::fabric::ids::{End, PortNum};
use crate::report::Status;

type Labels = Vec<(&'static str, String)>;

pub fn text(report: &Report) -> anyhow::Result<String> {
    let mut registry = Registry::with_prefix("qpwatch_fabric");
    // A family holds each set of labels once: the collector refuses a whole file for one duplicate.
    let mut add = |name: &str, help: &str, series: &mut dyn Iterator<Item = (Labels, u64)>| {
        let family = Family::<Labels, Gauge>::default();
        series.for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX)));
        registry.register(name, help, family);
    };
    let at = |end: &End| {
        vec![("guid", end.guid.to_string()), ("node", end.node.to_string()), ("port", end.port.to_string())]
    };

    let statuses = <Status as strum::IntoEnumIterator>::iter();
    let mut statuses =
        statuses.map(|status| (vec![("status", status.to_string())], u64::from(status == report.verdict.status)));
    add("status", "1 for the status of the last scan", &mut statuses);
    let errors =
        report.counters.iter().filter(|counter| counter.kind != Kind::Traffic && counter.end.port != PortNum::ALL);
    let mut errors = errors.map(|counter| {
        let labels =
            [at(&counter.end), vec![("counter", counter.counter.to_string()), ("kind", counter.kind.to_string())]];
        (labels.concat(), counter.value)
    });
    add("port_errors", "A port's error counter; absent while it is zero", &mut errors);
    let mut paths = report.failed_paths.iter().map(|failed| {
        (vec![("path", failed.path.clone()), ("status", failed.status.to_string()), ("error", failed.error.clone())], 1)
    });
    add("failed_path", "A direct route on which discovery got no answer", &mut paths);
    let mut queries = report.failed_queries.iter().map(|failed| {
        (vec![("node", failed.node.to_string()), ("port", failed.port.to_string()), ("query", failed.query.clone())], 1)
    });
    add("failed_query", "A counter query that failed", &mut queries);
    let mut lost = report.down_ports.iter().filter(|down| down.was.is_some()).map(|down| (at(&down.end), 1));
    add("link_lost", "A port that is down, and had a link in the earlier topology", &mut lost);

    for (name, help, value) in [
        ("complete", "1 if the last scan was not cut off", Some(report.complete.into())),
        ("nodes_checked", "Nodes that the last scan reached", report.nodes_checked),
        ("ports_checked", "Ports that the last scan reached", report.ports_checked),
        ("silent_nodes", "Nodes that do not answer", Some(report.silent_nodes.len() as u64)),
        ("down_ports", "Ports that are down, unused ones too", Some(report.down_ports.len() as u64)),
        ("unparsed_lines", "Lines that were not understood", Some(report.unparsed_count)),
    ] {
        if let Some(value) = value {
            let gauge: Gauge = Gauge::default();
            gauge.set(value.try_into().unwrap_or(i64::MAX));
            registry.register(name, help, gauge);
        }
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode_registry(&mut text, &registry)?;
    Ok(text)
}
