//! The environment that `run` gives its command: the caller's, in its order, with the bridge added or taken out.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::library::{self, FILE_NAME, Reach, is_separator};

/// Without it, gcc's AddressSanitizer refuses to start behind a preloaded library. The bridge sets it as a
/// default too, but a program's own defaults replace the bridge's.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=0";

/// Commands that pass `LD_PRELOAD` on to other nodes.
const LAUNCHERS: [&str; 3] = ["srun", "mpirun", "mpiexec"];

pub struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    pub fn current() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// Each variable as `NAME=VALUE`.
    pub fn entries(&self) -> Vec<OsString> {
        self.0.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("="))).collect()
    }

    pub fn opts_out(&self) -> bool {
        let value = self.get("QPWATCH_DISABLE");
        ["1", "y", "yes", "true", "on"].iter().any(|yes| value.eq_ignore_ascii_case(yes.as_bytes()))
    }

    /// Changes nothing if it fails.
    pub fn add_bridge(&mut self, program: &OsStr) -> anyhow::Result<()> {
        let preloads = self.get("LD_PRELOAD");
        if !preloads.split(is_separator).any(is_bridge) {
            let file = library::file(self.reach(program))?;
            // Last, since sanitizers and allocators want to come first.
            self.set("LD_PRELOAD", joined([&preloads[..], file.as_os_str().as_bytes()]));
        }
        let options = self.get("ASAN_OPTIONS");
        if !options.split(is_colon).any(|option| option == ASAN_OPTION) {
            self.set("ASAN_OPTIONS", joined([ASAN_OPTION, &options[..]]));
        }
        Ok(())
    }

    fn reach(&self, program: &OsStr) -> Reach {
        let is_launcher = Path::new(program).file_stem().is_some_and(|name| LAUNCHERS.iter().any(|it| name == *it));
        // What a batch script starts may call srun itself.
        let has_other_nodes = !matches!(&self.get("SLURM_JOB_NUM_NODES")[..], b"" | b"1");
        let is_in_batch_script = self.get("SLURM_STEP_ID").is_empty();
        if is_launcher || has_other_nodes && is_in_batch_script { Reach::OtherNodes } else { Reach::OtherUsers }
    }

    /// Undoes what a site, or an outer `run`, has added.
    pub fn remove_bridge(&mut self) {
        let preloads = self.get("LD_PRELOAD");
        if !preloads.split(is_separator).any(is_bridge) {
            return;
        }
        self.set("LD_PRELOAD", joined(preloads.split(is_separator).filter(|entry| !is_bridge(entry))));
        let options = self.get("ASAN_OPTIONS");
        self.set("ASAN_OPTIONS", joined(options.split(is_colon).filter(|option| *option != ASAN_OPTION)));
    }

    /// Empty if it is not set.
    fn get(&self, name: &str) -> Vec<u8> {
        let variable = self.0.iter().find(|(key, _)| key == name);
        variable.map(|(_, value)| value.as_bytes().to_vec()).unwrap_or_default()
    }

    /// An empty value removes it.
    fn set(&mut self, name: &str, value: Vec<u8>) {
        self.0.retain(|(key, _)| key != name);
        if !value.is_empty() {
            self.0.push((name.into(), OsString::from_vec(value)));
        }
    }
}

fn is_bridge(entry: &[u8]) -> bool {
    entry.ends_with(FILE_NAME.as_bytes())
}

fn is_colon(byte: &u8) -> bool {
    *byte == b':'
}

fn joined<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(&b':')
}
