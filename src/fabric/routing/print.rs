//! The routing report for people.

use super::{Histogram, Report};
use crate::fabric::verdict::section;
use crate::report::text::{self, count, or_dash};

const BAR: u64 = 40;

impl Report {
    pub fn print(&self) -> String {
        let size = |number: Option<usize>, noun| count(number.unwrap_or(0) as u64, noun);
        let all_well = format!(
            "{} on {} all reach each other, with congestion of at most {}",
            size(self.hosts, "host"),
            size(self.switches, "switch"),
            self.stage.keys().last().unwrap_or(&0)
        );
        let broken = self.broken_routes.iter().map(|broken| {
            let (place, to) = (broken.node.to_string(), broken.destination.node.to_string());
            vec![broken.reason.to_string(), place, or_dash(broken.port), broken.pairs.to_string(), to]
        });
        let worst = self.worst_links.iter().map(|link| {
            vec![link.from.to_string(), link.to.to_string(), link.congestion.to_string(), link.stages.to_string()]
        });
        let uneven = self.uneven_switches.iter().map(|switch| {
            let empty: Vec<_> = switch.empty_ports.iter().map(u8::to_string).collect();
            vec![
                switch.node.to_string(),
                format!("{} {}", switch.links, switch.direction),
                switch.usual.to_string(),
                empty.join(","),
            ]
        });
        [
            self.verdict.print(&all_well),
            section("Broken routes", &["FAULT", "SWITCH", "PORT", "PAIRS", "FOR EXAMPLE TO"], broken),
            section("Switches with fewer links than their like", &["SWITCH", "LINKS", "USUAL", "EMPTY PORTS"], uneven),
            section("Worst links", &["FROM", "TO", "CONGESTION", "STAGES"], worst),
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
