//! `hook clear`: an administrator's word that the node has been repaired, or is meant to be as it is.

use std::path::Path;

use super::hold::HoldFile;
use super::ledger::{Ledger, Snapshot};
use super::{health, ports};
use crate::config::Config;
use node::kernel_log::{self, KernelLog};
use node::ports::PortReader;

/// Forgets what is held against the node, and gives a line for each thing forgotten and each that still shows.
pub fn clear(config: &Config, config_file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    let mut reader = PortReader::new(health::port_setup(config));
    if let Ok(log) = kernel_log::open() {
        KernelLog::new(log, config.sysfs()).read_backlog(|line| reader.note_line(line));
    }
    let warnings = |reader: &mut PortReader| ports::warnings(&Snapshot::of(reader.read()), &config.ports);
    let warned = warnings(&mut reader);

    let holds = HoldFile::of(config, config_file);
    let mut forgotten: Vec<_> = match holds.read() {
        Ok(held) => held.iter().map(|hold| hold.fault.to_string()).collect(),
        Err(error) => vec![format!("{error:#}")],
    };
    holds.write(&[])?;
    // The repair has made errors of its own.
    let ledger = Ledger::of(config);
    health::PORT_HISTORY_FILES.iter().try_for_each(|name| ledger.remove(name))?;
    reader.clear_the_record()?;

    let remaining = warnings(&mut reader);
    forgotten.extend(warned.into_iter().filter(|warning| !remaining.contains(warning)));
    let mut lines: Vec<_> = forgotten.iter().map(|fault| format!("cleared: {fault}")).collect();
    if lines.is_empty() {
        lines.push("there was nothing to clear".into());
    }
    lines.extend(remaining.iter().map(|fault| format!("still wrong: {fault}")));
    Ok(lines)
}
