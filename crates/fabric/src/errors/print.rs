//! The report on port errors for people.

use std::cmp::Reverse;

use super::counters::Kind;
use super::report::{Counter, Link, Report, Silent};
use crate::ids::{End, PortNum};
use crate::verdict::section;
use model::report::text::{count, or_dash};

pub fn text(report: &Report) -> String {
    let all_well = format!(
        "no {}errors{} on {} of {}",
        if report.compared { "new " } else { "" },
        if report.links.iter().any(|link| link.routine) { " beyond what reboots cause" } else { "" },
        count(report.ports_checked.unwrap_or(0), "port"),
        count(report.nodes_checked.unwrap_or(0), "node")
    );
    let faulty = report.links.iter().filter(|link| link.is_faulty() || (link.saturated && !link.routine));
    let routine = report.links.iter().filter(|link| link.routine);
    let slow = report.slow_links.iter().map(|link| {
        let rates = [link.rate.to_string(), or_dash(link.could_be), or_dash(link.was)];
        link.from.cells().into_iter().chain(link.to.cells()).chain(rates).collect()
    });
    let mut congested: Vec<_> = report.links.iter().filter(|link| link.congestion > 0).collect();
    congested.sort_by_key(|link| Reverse(link.congestion));
    let link_header = ["PORT", "GUID", "OTHER END", "GUID", "COUNTERS"];
    let reset = report.counters.iter().filter(|counter| counter.reset && counter.end.port != PortNum::ALL);
    let reset =
        reset.map(|counter| [counter.end.cells(), [counter.counter.to_string(), counter.value.to_string()]].concat());
    let paths = report.failed_paths.iter().map(|failed| {
        let status = format!("{} {}", failed.status, failed.error);
        vec![failed.path.clone(), or_dash(failed.node.as_ref()), failed.attribute.clone(), status]
    });
    let queries = report.failed_queries.iter();
    let queries = queries.map(|failed| {
        vec![failed.node.to_string(), or_dash(failed.lid), failed.port.to_string(), failed.query.clone()]
    });
    let down = report.down_ports.chunk_by(|a, b| a.end.guid == b.end.guid && a.was.is_none()).map(|ports| {
        let numbers: Vec<_> = ports.iter().map(|down| down.end.port.to_string()).collect();
        let first = &ports[0].end;
        vec![first.node.to_string(), first.guid.to_string(), numbers.join(","), or_dash(ports[0].was.as_ref())]
    });
    let meanings = report.meanings.iter().map(|(name, meaning)| vec![name.to_string(), meaning.to_string()]);
    let unparsed =
        report.unparsed_lines.iter().map(|line| vec![format!("{}:{}", line.file, line.line), line.text.clone()]);
    [
        report.verdict.print(&all_well),
        section("Silent nodes", &["NODE", "GUID", "HANGS FROM"], report.silent_nodes.iter().map(silent)),
        section("Hidden behind them", &["NODE"], report.hidden_nodes.iter().map(|name| vec![name.to_string()])),
        section("Links with errors, worst first", &link_header, faulty.map(|link| link_row(report, link, false))),
        section("Slow links", &["PORT", "GUID", "OTHER END", "GUID", "RATE", "COULD BE", "WAS"], slow),
        section("Links with only what reboots cause", &link_header, routine.map(|link| link_row(report, link, false))),
        section("Congested links", &link_header, congested.iter().map(|link| link_row(report, link, true))),
        section("Counters reset since the baseline", &["PORT", "GUID", "COUNTER", "NOW"], reset),
        section("Ports that are down", &["NODE", "GUID", "PORTS", "WAS LINKED TO"], down),
        section("Failed paths", &["PATH", "LEADS TO", "ATTRIBUTE", "STATUS"], paths),
        section("Failed queries", &["NODE", "LID", "PORT", "QUERY"], queries),
        section("What the counters usually mean", &["COUNTER", "MEANING"], meanings),
        section(&format!("{} not understood", count(report.unparsed_count, "line")), &["WHERE", "TEXT"], unparsed),
    ]
    .concat()
}

fn link_row(report: &Report, link: &Link, congestion: bool) -> Vec<String> {
    let counters = link.counters.iter().map(|index| &report.counters[*index]);
    let shown = counters.filter(|counter| (counter.kind == Kind::Congestion) == congestion);
    let words = shown.map(|counter| describe(counter, counter.end.key() != link.from.key()));
    let other_end = link.to.as_ref().map_or_else(|| ["-".into(), "-".into()], End::cells);
    link.from.cells().into_iter().chain(other_end).chain([words.collect::<Vec<_>>().join(", ")]).collect()
}

fn describe(counter: &Counter, far: bool) -> String {
    let growth = counter.growth.map(|growth| format!("+{growth}"));
    let marks = [(counter.saturated, "saturated"), (counter.reset, "reset"), (far, "other end")];
    let marks: Vec<_> =
        growth.as_deref().into_iter().chain(marks.iter().filter(|mark| mark.0).map(|mark| mark.1)).collect();
    let marks = if marks.is_empty() { String::new() } else { format!(" ({})", marks.join(", ")) };
    format!("{} {}{marks}", counter.counter, counter.value)
}

fn silent(silent: &Silent) -> Vec<String> {
    let mut places: Vec<_> = silent.hangs_from.iter().map(ToString::to_string).collect();
    if let Some((before, port)) =
        silent.paths.first().and_then(|path| path.rsplit_once(',')).filter(|_| places.is_empty())
    {
        places.push(format!("port {port} of the node that `smpquery nd -D {before}` names"));
    }
    vec![or_dash(silent.node.as_ref()), or_dash(silent.guid), or_dash((!places.is_empty()).then(|| places.join(", ")))]
}
