//! The one turn of a `once_per_job` action. Every call here can block.
//!
//! The first node to create a marker in the shared directory has it. Without such a directory, a node tells the daemons
//! of all the job's nodes, and the first of those decides.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use crate::config::{Action, Config};
use crate::daemon::inquiries::Asker;
use crate::gather::inquiry::Outcome;
use crate::gather::notice::{Notice, Purpose};
use crate::summary_store::Store;
use job::record::Record;
use model::report::Workload;
use sys::block_on;
use sys::dir::{make_dir, prune};

/// A node waits this long for each one before it, so that most have heard of the holder before they would ask.
const WAIT_FOR_A_NODE: Duration = Duration::from_millis(50);
const MOST_OWN_MARKERS: usize = 1000;

/// What a node has to undo when the job's trouble has ended.
pub struct Turn {
    marker: PathBuf,
    /// The other nodes have been told that this one holds the turn with this name.
    told: Option<(Asker, Workload, String)>,
    pub is_ours: bool,
}

impl Turn {
    /// `None` if a marker says that it is taken.
    pub fn take(
        config: &Config,
        asker: Asker,
        action: &Action,
        owner: &Workload,
        record: Option<&Record>,
    ) -> anyhow::Result<Option<Self>> {
        let name = format!("{}.{}.run{}", action.identity(), owner.uid, record.map_or(0, |record| record.run));
        let job = record.map(|record| record.id.clone()).or(owner.name()).unwrap_or_default();
        let dir = marker_store(config)?.make_job_dir(&job)?;
        let marker = dir.join(format!(".action-{name}"));
        match File::create_new(&marker) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            made => made.with_context(|| format!("cannot write in {}", dir.display()))?,
        };
        let must_ask_others = |record: &&Record| config.hook.summary_dir.is_none() && record.hosts().len() > 1;
        let Some(record) = record.filter(must_ask_others) else {
            return Ok(Some(Self { marker, told: None, is_ours: true }));
        };
        let place = record.place_of(&asker.host).unwrap_or_default();
        std::thread::sleep(WAIT_FOR_A_NODE * place as u32);
        let is_ours = match holder(&asker, owner, &name) {
            Some(holder) => holder == asker.host,
            // With no way to agree, only the job's first node runs it.
            None => place == 0,
        };
        Ok(Some(Self { marker, told: is_ours.then(|| (asker, owner.clone(), name)), is_ours }))
    }

    pub fn release(self) {
        if let Some((asker, owner, turn)) = self.told {
            // If this fails, the action does not run again for this job.
            let _ = block_on(asker.ask(owner, Purpose::ReleaseTurn { turn }, usize::MAX));
        }
        let _ = fs::remove_file(self.marker);
    }
}

fn marker_store(config: &Config) -> anyhow::Result<Store> {
    if let Some(shared) = &config.hook.summary_dir {
        return Ok(Store(shared.clone()));
    }
    let own = config.state_dir().join("actions");
    make_dir(&own, 0o700)?;
    prune(&own, MOST_OWN_MARKERS);
    Ok(Store(own))
}

fn holder(asker: &Asker, owner: &Workload, turn: &str) -> Option<String> {
    let purpose = Purpose::AskTurn { turn: turn.into() };
    let question = Notice { owner: owner.clone(), from: asker.host.clone(), purpose };
    if let Some(known) = question.deliver(Some(&asker.socket)).turn_holder {
        return Some(known);
    }
    match block_on(asker.clone().ask(owner.clone(), Purpose::TakeTurn { turn: turn.into() }, usize::MAX)) {
        Ok(Outcome::Turn { holder }) => holder,
        _ => None,
    }
}
