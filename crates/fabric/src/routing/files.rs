//! The command's options, and the files that they lead to.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::log::Log;
use crate::input::Input;
use model::units::Span;

#[derive(clap::Args)]
pub struct Options {
    /// Where OpenSM (--dump_files_dir) or ibdiagnet (-o) wrote its files
    #[arg(long)]
    dir: PathBuf,
    /// Fail when a port carries more than this many flows in one stage
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) max_congestion: u32,
    /// Wait this long for the log to say SUBNET UP
    #[arg(long, value_name = "SECS", conflicts_with = "no_log")]
    wait: Option<Span>,
    /// OpenSM's log [default: opensm.log or osm.log in DIR]
    #[arg(long, value_name = "FILE", conflicts_with = "no_log")]
    log: Option<PathBuf>,
    /// Check the tables alone, without asking whether the subnet came up or which engine routed it
    #[arg(long)]
    pub(super) no_log: bool,
    /// The cables: a .lst file, or the output of ibnetdiscover [default: found in DIR]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The forwarding tables: a .fdbs file, opensm-lfts.dump, or the output of dump_fts [default: found in DIR]
    #[arg(long, value_name = "FILE")]
    tables: Option<PathBuf>,
    /// The hosts in ftree's order [default: opensm-ftree-ca-order.dump in DIR]
    #[arg(long, value_name = "FILE")]
    pub(super) order: Option<PathBuf>,
    /// Names for nodes, by GUID, as infiniband-diags reads them
    #[arg(long, value_name = "FILE")]
    pub(super) node_name_map: Option<PathBuf>,
}

impl Options {
    pub(super) fn topology(&self) -> Result<PathBuf> {
        let names = ["opensm-subnet.lst", "*.lst", "ibnetdiscover.txt"];
        self.find(&self.topology, &names, "run opensm with -D 0x43, or give --topology")
    }

    pub(super) fn tables(&self) -> Result<PathBuf> {
        let names = ["opensm.fdbs", "opensm-lfts.dump", "*.fdbs", "dump_fts.txt"];
        self.find(&self.tables, &names, "run opensm with -D 0x43, or give --tables")
    }

    pub(super) fn order(&self) -> Result<PathBuf> {
        self.find(&self.order, &["opensm-ftree-ca-order.dump"], "the balance cannot be checked without --order")
    }

    /// The log as soon as it has an outcome, or as it is when the wait ends.
    pub(super) fn log(&self) -> Result<Log> {
        let deadline = Instant::now() + self.wait.map_or(Duration::ZERO, |wait| wait.0);
        loop {
            let started = Instant::now();
            let path = self.find(&self.log, &["opensm.log", "osm.log"], "give --log, or --no-log to do without");
            let log = path.and_then(|path| Log::read(Input::open(&path)?));
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || log.as_ref().is_ok_and(|log| log.up) {
                return log;
            }
            // A long log is read less often, to leave the processor to OpenSM.
            std::thread::sleep((started.elapsed() * 10).max(Duration::from_millis(100)).min(left));
        }
    }

    fn find(&self, given: &Option<PathBuf>, patterns: &[&str], remedy: &str) -> Result<PathBuf> {
        if let Some(path) = given {
            return Ok(path.clone());
        }
        let dir = self.dir.display();
        let entries = std::fs::read_dir(&self.dir).with_context(|| format!("cannot read {dir}"))?;
        let names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        for pattern in patterns.iter().flat_map(|pattern| [pattern.to_string(), format!("{pattern}.gz")]) {
            let glob = glob::Pattern::new(&pattern)?;
            match names.iter().filter(|name| glob.matches(name)).collect::<Vec<_>>()[..] {
                [] => {}
                [name] => return Ok(self.dir.join(name)),
                _ => bail!("{dir} has several files named {pattern}: {remedy}"),
            }
        }
        bail!("{dir} has no {}: {remedy}", patterns.join(" or "))
    }
}
