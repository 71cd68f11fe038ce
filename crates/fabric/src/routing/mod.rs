//! Whether a fat tree is routed, complete and balanced, from the files that OpenSM or ibdiagnet wrote.

pub(super) mod congestion;
mod files;
pub(super) mod log;
pub(super) mod order;
pub mod print;
pub(super) mod routes;
mod shape;
mod shares;
pub(super) mod tables;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

pub use self::files::Options;
use self::log::Log;
use self::order::Order;
use self::routes::Routes;
use super::input::Input;
use super::names::Names;
use super::topology::Topology;
use super::verdict::Verdict;
use model::report::{Status, text::count};

/// How often each congestion value occurs.
type Histogram = BTreeMap<u32, u64>;

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub verdict: Verdict,
    complete: bool,
    subnet_up: Option<bool>,
    engine: Option<String>,
    hosts: Option<usize>,
    switches: Option<usize>,
    unreachable: Option<u64>,
    broken_routes: Vec<routes::Broken>,
    stale_order: bool,
    max_congestion: u32,
    total: Histogram,
    stage: Histogram,
    worst_links: Vec<congestion::Crowded>,
    uneven_switches: Vec<shape::Uneven>,
}

pub fn check(options: &Options) -> Report {
    let mut report = Report { max_congestion: options.max_congestion, ..Report::default() };
    let log = if options.no_log { None } else { report.verdict.attempt(options.log()) };
    if let Some(log) = &log {
        log.judge(&mut report.verdict);
        (report.subnet_up, report.engine) = (Some(log.up), log.engine.clone());
    }
    let outcome = report.check_dumps(options, log.as_ref());
    report.verdict.attempt(outcome);
    report.complete = !report.verdict.findings.iter().any(|finding| finding.blind);
    report
}

impl Report {
    fn check_dumps(&mut self, options: &Options, log: Option<&Log>) -> Result<()> {
        let mut topology = Topology::read(Input::open(&options.topology()?)?)?;
        topology.rename(&self.verdict.attempt(Names::open(options.node_name_map.as_deref())).unwrap_or_default());
        let mut routes = Routes::new(&topology)?;
        tables::read(Input::open(&options.tables()?)?, &mut routes)?;
        (self.hosts, self.switches) = (Some(routes.hosts.len()), Some(routes.switches.len()));

        self.broken_routes = routes.broken();
        let unreachable = *self.unreachable.insert(self.broken_routes.iter().map(|broken| broken.pairs).sum());
        if let Some(worst) = self.broken_routes.first() {
            let text =
                format!("no route for {}, as at {} ({})", count(unreachable, "host pair"), worst.node, worst.reason);
            self.verdict.add(
                Status::Critical,
                text,
                "have the subnet manager sweep again, and read its log if they stay",
            );
        }

        let fell_back = log.is_some_and(Log::fell_back);
        let adaptive = log.is_some_and(Log::is_adaptive);
        // An order file beside another engine's tables is left over from an earlier run of ftree.
        let needs_no_order = log.is_some_and(Log::chose_another_engine) && options.order.is_none();
        let order_file = options.order();
        if needs_no_order || (adaptive && !fell_back && order_file.is_err()) {
            let engine = self.engine.as_deref().unwrap_or_default();
            self.verdict.add(
                Status::Ok,
                format!("the balance is not checked, as {engine} wrote no order of hosts"),
                "",
            );
            return Ok(());
        }
        let balance = match order_file {
            Ok(path) => Input::open(&path).and_then(|input| Order::read(input, &routes)).and_then(|order| {
                self.stale_order = order.judge(&routes, log, &mut self.verdict)?;
                self.check_balance(&routes, &order, adaptive);
                Ok(())
            }),
            // Only ftree writes one, and its failure has been reported.
            Err(_) if fell_back => Ok(()),
            Err(error) => Err(error),
        };
        if fell_back || !self.worst_links.is_empty() {
            self.uneven_switches = shape::uneven(&routes);
        }
        balance
    }

    fn check_balance(&mut self, routes: &Routes, order: &Order, adaptive: bool) {
        let counts = congestion::measure(routes, &order.slots, self.max_congestion);
        self.worst_links = counts.worst(routes);
        (self.total, self.stage) = (counts.total(), counts.stage());
        // Against a stale order even a sound tree is congested.
        if let Some(worst) = self.worst_links.first().filter(|_| !self.stale_order) {
            let links = count(self.worst_links.len() as u64, "link");
            let text = format!(
                "congestion is above {} on {links}, and reaches {} from {} to {}",
                self.max_congestion, worst.congestion, worst.from, worst.to
            );
            let remedy = "look for missing cables; a tree that is oversubscribed by design needs --max-congestion";
            // Adaptive routing may lead traffic around these links, which the tables cannot show.
            self.verdict.add(if adaptive { Status::Warning } else { Status::Critical }, text, remedy);
        }
    }
}
