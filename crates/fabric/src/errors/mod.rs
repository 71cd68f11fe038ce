//! Port errors and silent nodes across the fabric, from a run of ibqueryerrors.

mod baseline;
pub mod counters;
mod judge;
mod links;
mod live;
mod locate;
pub mod print;
mod reboots;
pub mod report;
pub(super) mod scan;
mod slow;
mod syntax;

use std::path::PathBuf;

use anyhow::{Context, Result};

use self::baseline::Baseline;
use self::locate::Maps;
use self::report::{Covers, Report};
use self::scan::Scan;
use self::syntax::Heading;
use super::ids::{End, Guid};
use super::input::Input;
use super::names::Names;
use super::topology::Topology;
use model::report::Status;
use model::units::Span;

#[derive(clap::Args)]
pub struct Options {
    /// Read saved output of ibqueryerrors, which may hold both streams; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["timeout", "device", "clear_errors", "flags"])]
    from: Option<PathBuf>,
    /// The standard error of that run, where silent nodes show
    #[arg(long, value_name = "FILE", requires = "from")]
    stderr: Option<PathBuf>,
    /// What the run covers [default: told from its summary]
    #[arg(long, value_name = "KIND")]
    covers: Option<Covers>,
    /// Output of ibnetdiscover from when all was well, to name silent nodes and find lost or slower links
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The name or GUID of the node that made the run [default: the one that saved the topology]
    #[arg(long, value_name = "NODE", requires = "topology")]
    origin: Option<String>,
    /// An earlier run, from --json or from ibqueryerrors: rank links by the growth of their errors
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Names for nodes, by GUID, as infiniband-diags reads them
    #[arg(long, value_name = "FILE")]
    node_name_map: Option<PathBuf>,
    /// Also write metrics to this file, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    pub textfile: Option<PathBuf>,
    /// Stop the scan after this long, and report what it gave
    #[arg(long, value_name = "SECS", default_value = "300")]
    timeout: Span,
    /// The local adapter to scan from, such as mlx5_0 or mlx5_0:1
    #[arg(long)]
    device: Option<String>,
    /// Reset the error counters of the whole fabric after reading them
    #[arg(long)]
    clear_errors: bool,
    /// More flags for ibqueryerrors
    #[arg(last = true)]
    flags: Vec<String>,
}

pub fn check(options: &Options) -> Report {
    let mut report = Report::default();
    let outcome = fill(&mut report, options);
    report.verdict.attempt(outcome);
    report
}

fn fill(report: &mut Report, options: &Options) -> Result<()> {
    // A bad side file costs only what it would have added.
    let verdict = &mut report.verdict;
    let names = verdict.attempt(Names::open(options.node_name_map.as_deref())).unwrap_or_default();
    let earlier = verdict.attempt(earlier_topology(options, &names)).flatten();
    let baseline = options.baseline.as_ref().and_then(|path| verdict.attempt(Baseline::open(path)));
    let (mut scan, mut present) = match &options.from {
        Some(path) => (Scan::read(Input::open(path)?, options.stderr.as_deref().map(Input::open).transpose()?)?, None),
        None => live::scan(options, verdict)?,
    };
    present.iter_mut().for_each(|present| present.topology.rename(&names));
    let maps = Maps { present, earlier };
    rename(&mut scan, &names, &maps);

    // Many flags narrow a scan, and they can be abbreviated, so with any of them only its summary tells.
    let whole = options.from.is_none() && options.flags.is_empty();
    report.covers = options.covers.or(whole.then_some(Covers::All)).or(scan.covers());
    judge::blind_spots(&scan, report.covers, verdict);
    if scan.complete() && options.clear_errors {
        verdict.add(Status::Ok, "the error counters were reset after they were read", "");
    }
    (report.complete, report.nodes_checked, report.ports_checked) =
        (scan.complete(), scan.nodes_checked, scan.ports_checked);
    report.silent_nodes = maps.silent(&mut scan.failed_paths, &mut scan.failed_queries);
    let assumed = maps.present.is_none() && options.origin.is_none() && !scan.failed_paths.is_empty();
    if let Some(start) =
        maps.earlier.as_ref().filter(|_| assumed).and_then(|earlier| earlier.nodes.get(earlier.origin?))
    {
        verdict.add(
            Status::Ok,
            format!("paths are taken to start at {}, which saved the topology (see --origin)", start.name),
            "",
        );
    }
    report.hidden_nodes = maps.hidden(&report.silent_nodes);
    report.down_ports = maps.down(&scan.rows);
    (report.failed_paths, report.failed_queries) = (scan.failed_paths, scan.failed_queries);
    (report.unparsed_count, report.unparsed_lines) = (scan.unparsed_count, scan.unparsed);
    (report.counters, report.suppressed) = (scan.counters, scan.suppressed.unwrap_or_default());
    if let Some(baseline) = baseline {
        baseline.compare(report);
    }
    report.links = links::rank(&scan.rows, &report.counters, &maps);
    reboots::mark(report);
    let slow = slow::find(&scan.rows, &maps);
    report.slow_links = slow.links;
    judge::slow_links(report, slow.by_design);
    report.meanings = counters::meanings(&report.counters);
    judge::faults(report, maps.earlier.as_ref());
    Ok(())
}

fn earlier_topology(options: &Options, names: &Names) -> Result<Option<Topology>> {
    let Some(path) = &options.topology else { return Ok(None) };
    let mut topology = Topology::read(Input::open(path)?)?;
    topology.rename(names);
    if let Some(origin) = &options.origin {
        let named = topology.nodes.iter().position(|node| *node.name == **origin);
        let found = named.or_else(|| topology.find(Guid::parse(origin)?));
        topology.origin = Some(found.with_context(|| format!("{} has no node {origin:?}", path.display()))?);
    }
    Ok(Some(topology))
}

/// The map goes by node GUID, but an adapter's lines carry its port GUID. A topology links the two. Without one, the
/// port GUID is taken to be the node's, or the node's plus the port number as on older adapters.
fn rename(scan: &mut Scan, names: &Names, maps: &Maps) {
    let rename = |end: &mut End, maybe_adapter: bool| {
        let known = maps
            .each()
            .filter(|topology| !topology.lacks_node_guids)
            .find_map(|topology| Some(topology.nodes[topology.find(end.guid)?].guid));
        let node = known.or(maybe_adapter.then(|| Guid(end.guid.0.wrapping_sub(end.port.0.into()))));
        if let Some(name) = names.get(end.guid).or_else(|| names.get(node?)) {
            end.node = name.clone();
        }
    };
    for row in scan.rows.iter_mut().filter(|row| !row.named || !names.is_empty()) {
        if let Some(named) = maps.named(&row.end).filter(|_| !row.named) {
            row.end = named;
        }
        rename(&mut row.end, row.heading == Heading::Adapter);
        if let Some(peer) = &mut row.peer {
            rename(peer, row.heading == Heading::Switch && peer.port.0 <= 2);
        }
        scan.counters[row.counters.clone()].iter_mut().for_each(|counter| counter.end.node = row.end.node.clone());
    }
}
