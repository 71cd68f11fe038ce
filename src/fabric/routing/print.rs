//! The routing report for people.

use super::{Histogram, Report};
use crate::fabric::verdict::section;
use crate::report::text::{self, count, or_dash};

const BAR: u64 = 40;

impl Report {
    pub fn print(&self) -> String {
        let size = |number: Option<usize>, noun| count(number.unwrap_or(0) as u64, noun);
        let (hosts, switches) = (size(self.hosts, "host"), size(self.switches, "switch"));
        let mut all_well = format!("{hosts} on {switches} all reach each other");
        if let Some(highest) = self.stage.keys().last() {
            all_well += &format!(", with congestion of at most {highest}");
        }
        let broken = self.broken_routes.iter().map(|broken| {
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
        let worst = self.worst_links.iter().map(|link| {
            [link.from.cells(), link.to.cells(), [link.congestion.to_string(), link.stages.to_string()]].concat()
        });
        let uneven = self.uneven_switches.iter().map(|switch| {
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
            self.verdict.print(&all_well),
            section("Broken routes", &["FAULT", "SWITCH", "GUID", "PORT", "PAIRS", "FOR EXAMPLE TO", "GUID"], broken),
            section(
                "Switches with fewer links than their like",
                &["SWITCH", "GUID", "LINKS", "USUAL", "EMPTY PORTS"],
                uneven,
            ),
            section("Worst links", &["FROM", "GUID", "TO", "GUID", "CONGESTION", "STAGES"], worst),
            self.draw("TOTAL: ports by congestion, over all stages", "PORTS", &self.total),
            self.draw("STAGE: stages by their highest congestion", "STAGES", &self.stage),
        ]
        .concat()
    }

    fn draw(&self, title: &str, unit: &str, histogram: &Histogram) -> String {
        let Some(most) = histogram.values().max() else { return String::new() };
        let rows = histogram.iter().map(|(value, count)| {
            let bar = "#".repeat((count * BAR).div_ceil(*most) as usize);
            let mark = if *value > self.max_congestion { " above the limit" } else { "" };
            vec![value.to_string(), count.to_string(), bar + mark]
        });
        format!("\n{title}\n{}", text::table(&["CONGESTION", unit, ""], rows))
    }
}
