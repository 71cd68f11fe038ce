//! The routing report for people.

use super::{Histogram, Report};
use crate::verdict::section;
use model::report::text::{self, count, or_dash};

const BAR: u64 = 40;

pub fn text(report: &Report) -> String {
    let size = |number: Option<usize>, noun| count(number.unwrap_or(0) as u64, noun);
    let (hosts, switches) = (size(report.hosts, "host"), size(report.switches, "switch"));
    let mut all_well = format!("{hosts} on {switches} all reach each other");
    if let Some(highest) = report.stage.keys().last() {
        all_well += &format!(", with congestion of at most {highest}");
    }
    let broken = report.broken_routes.iter().map(|broken| {
        vec![
            broken.reason.to_string(),
            broken.node.to_string(),
            broken.guid.to_string(),
            or_dash(broken.port),
            broken.pairs.to_string(),
            broken.destination.node.to_string(),
            broken.destination.guid.to_string(),
        ]
    });
    let worst = report.worst_links.iter().map(|link| {
        [link.from.cells(), link.to.cells(), [link.congestion.to_string(), link.stages.to_string()]].concat()
    });
    let uneven = report.uneven_switches.iter().map(|switch| {
        let empty: Vec<_> = switch.empty_ports.iter().map(u8::to_string).collect();
        vec![
            switch.node.to_string(),
            switch.guid.to_string(),
            format!("{} {}", switch.links, switch.direction),
            switch.usual.to_string(),
            empty.join(","),
        ]
    });
    [
        report.verdict.print(&all_well),
        section("Broken routes", &["FAULT", "SWITCH", "GUID", "PORT", "PAIRS", "FOR EXAMPLE TO", "GUID"], broken),
        section(
            "Switches with fewer links than their like",
            &["SWITCH", "GUID", "LINKS", "USUAL", "EMPTY PORTS"],
            uneven,
        ),
        section("Worst links", &["FROM", "GUID", "TO", "GUID", "CONGESTION", "STAGES"], worst),
        draw(report, "TOTAL: ports by congestion, over all stages", "PORTS", &report.total),
        draw(report, "STAGE: stages by their highest congestion", "STAGES", &report.stage),
    ]
    .concat()
}

fn draw(report: &Report, title: &str, unit: &str, histogram: &Histogram) -> String {
    let Some(most) = histogram.values().max() else { return String::new() };
    let rows = histogram.iter().map(|(value, count)| {
        let bar = "#".repeat((count * BAR).div_ceil(*most) as usize);
        let mark = if *value > report.max_congestion { " above the limit" } else { "" };
        vec![value.to_string(), count.to_string(), bar + mark]
    });
    format!("\n{title}\n{}", text::table(&["CONGESTION", unit, ""], rows))
}
