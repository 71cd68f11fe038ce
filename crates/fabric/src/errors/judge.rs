//! What a run's faults and blind spots make the status.

use super::report::{Covers, Report};
use super::scan::Scan;
use super::syntax::Heading;
use crate::topology::Topology;
use crate::verdict::Verdict;
use model::report::Status::{Ok, Unknown, Warning};
use model::report::text::{count, or_dash};

/// What the run could not see, or the file does not hold.
pub fn blind_spots(scan: &Scan, covers: Option<Covers>, verdict: &mut Verdict) {
    let end = &scan.end;
    if scan.no_subnet_manager {
        let remedy = "check the subnet manager with sminfo; to read counters without it, give ibqueryerrors --skip-sl";
        verdict.add(Unknown, "the subnet manager does not answer, so no counter was read", remedy);
    } else if scan.has_only_ports() {
        let text = format!("{} has only the lines of ports, so what else the run found is unknown", end.file);
        verdict.add(Unknown, text, "save the whole output of ibqueryerrors");
    } else if !scan.complete() || scan.suppressed.is_none() {
        verdict.add(Unknown, format!("{end}: the run is cut off before the end of its summary"), "");
    } else if let Some(bad) = scan.bad_ports.filter(|bad| *bad != scan.listed_ports()) {
        let text = format!(
            "{end}: the summary counts {} with errors, but the file lists {}",
            count(bad, "port"),
            scan.listed_ports()
        );
        verdict.add(Unknown, text, "save the whole output of one run");
    }
    let one_kind = match covers {
        Some(Covers::Switches) => Some(("switches", "adapters", "--switch")),
        Some(Covers::Adapters) => Some(("adapters", "switches", "--ca")),
        _ => None,
    };
    if let Some((seen, unseen, flag)) = one_kind {
        let remedy = format!("run ibqueryerrors without {flag}; if this run did cover both, say --covers all");
        verdict.add(Unknown, format!("the run covers only {seen}, so errors on {unseen} are not seen"), &remedy);
    }
    if scan.saw(Heading::Traffic) {
        verdict.add(Unknown, "the run read traffic and no error counters", "run ibqueryerrors without --counters");
    }
    if scan.query_failures > scan.failed_queries.len() as u64 {
        let text = format!(
            "the summary counts {}, which the input does not name",
            count(scan.query_failures, "query failure")
        );
        verdict.add(Unknown, text, "give the run's standard error with --stderr");
    } else if !scan.saw_stderr {
        verdict.add(
            Ok,
            "silent nodes show only on standard error, and the input has no line from it (see --stderr)",
            "",
        );
    }
    if let Some(place) = &scan.doubtful {
        verdict.add(Unknown, format!("{place}: a line that may report a fault was not understood"), "");
    }
    if let Some(names) = scan.suppressed.as_ref().filter(|names| !names.is_empty()) {
        verdict.add(Ok, format!("the run left out {}", names.join(", ")), "");
    }
    if !scan.thresholds.is_empty() {
        verdict.add(Ok, format!("the run left out counters up to {}", scan.thresholds), "");
    }
}

pub fn slow_links(report: &mut Report, by_design: u64) {
    if let Some(link) = report.slow_links.first() {
        let instead = match (link.was, link.could_be) {
            (Some(was), _) => format!("was {was}"),
            (None, could_be) => format!("could be {}", or_dash(could_be)),
        };
        let links = count(report.slow_links.len() as u64, "slow link");
        let text = format!("{links}: {} to {} runs at {}, and {instead}", link.from, link.to, link.rate);
        report.verdict.add(Warning, text, "reseat or replace the cable of each slow link, then reset its port");
    }
    if by_design > 0 {
        let text =
            format!("the ends of {} could go faster, but the fabric seems to be cabled so", count(by_design, "link"));
        report.verdict.add(Ok, text, "");
    }
}

pub fn faults(report: &mut Report, earlier: Option<&Topology>) {
    let known_nodes = earlier.map(|earlier| earlier.nodes.len());
    let verdict = &mut report.verdict;
    let number = |number: usize, noun| count(number as u64, noun);

    let names: Vec<_> = report.silent_nodes.iter().filter_map(|silent| silent.node.as_deref()).collect();
    if !names.is_empty() {
        let more = if names.len() > 3 { ", ..." } else { "" };
        let text = format!("{} ({}{more})", number(names.len(), "silent node"), names[..names.len().min(3)].join(", "));
        verdict.add(Warning, text, "check the power and firmware of each silent node");
    }
    if !report.failed_paths.is_empty() {
        let unnamed = names.len() < report.silent_nodes.len();
        let remedy = match earlier {
            _ if !unnamed => "",
            Some(earlier) if earlier.origin.is_none() => {
                "to name silent nodes, give --origin the node that made the run"
            }
            _ => "to name silent nodes, give --topology a saved output of ibnetdiscover",
        };
        verdict.add(Warning, format!("no answer on {}", number(report.failed_paths.len(), "path")), remedy);
    }
    if !report.failed_queries.is_empty() {
        verdict.add(
            Warning,
            format!("{} while reading counters", number(report.failed_queries.len(), "query failure")),
            "",
        );
    }
    let checked = report.nodes_checked.filter(|_| report.covers == Some(Covers::All));
    if let Some((checked, known)) = checked.zip(known_nodes).filter(|(checked, known)| *checked < *known as u64) {
        verdict.add(Warning, format!("the run reached {checked} of the {known} nodes in the topology"), "");
    }
    let lost = report.down_ports.iter().filter(|down| down.was.is_some()).count();
    if lost > 0 {
        verdict.add(Warning, format!("{} down that had a link before", number(lost, "port")), "");
    }

    let new = if report.compared { "new " } else { "" };
    let faulty = report.links.iter().filter(|link| link.is_faulty()).count();
    if let Some(worst) = report.links.iter().find(|link| link.is_faulty()) {
        let remedy =
            if report.compared { "" } else { "counters may be old: to see which grow, give --baseline an earlier run" };
        verdict.add(Warning, format!("{new}errors on {}, worst at {}", number(faulty, "link"), worst.from), remedy);
    }
    let stopped = report.links.iter().filter(|link| link.saturated).count();
    if stopped > 0 && report.compared {
        let text = format!("saturated counters on {} cannot show growth", number(stopped, "link"));
        verdict.add(Unknown, text, "reset them with --clear-errors");
    }
}
