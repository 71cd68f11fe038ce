//! The jobs on this node.

use std::collections::BTreeMap;

use model::evidence::ProcId;
use model::readings::PortReading;
use model::report::{Visibility, Workload};
use model::units::Time;

use crate::context::Context;
use crate::job::{Job, Silence};
use crate::port_traffic::{self, PortTraffic};
use crate::process::Process;

#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<Workload, Job>,
    port_traffic: PortTraffic,
}

impl Jobs {
    pub fn get(&self, owner: &Workload) -> Option<&Job> {
        self.jobs.get(owner)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Workload, &Job)> {
        self.jobs.iter()
    }

    pub fn silence(&self, owner: &Workload, now: Time) -> Option<Silence> {
        self.get(owner)?.silence(now)
    }

    pub fn has_stuck_qp(&self, owner: &Workload) -> bool {
        self.get(owner).is_some_and(Job::has_stuck_qp)
    }

    /// Only a scheduler suspends a job.
    pub fn is_suspended_whole(&self, owner: &Workload) -> bool {
        owner.job.is_some() && self.get(owner).is_some_and(Job::is_suspended_whole)
    }

    pub fn take_ports(&mut self, readings: &[PortReading], context: &Context) {
        self.port_traffic.take(readings, context);
    }

    pub fn review(&mut self, processes: &BTreeMap<ProcId, Process>, context: &mut Context) {
        let live = || processes.values().filter(|process| process.visibility().0 != Visibility::Stale);
        let sole_users = port_traffic::sole_users(live());
        let mut members: BTreeMap<&Workload, Vec<&Process>> = BTreeMap::new();
        for process in live() {
            let owner = &process.facts().owner;
            if owner.job.is_some() || owner.launcher.is_some() {
                members.entry(owner).or_default().push(process);
            }
        }
        self.jobs.retain(|owner, _| members.contains_key(owner));
        let now = context.now();
        for (owner, ranks) in members {
            let ports = self.port_traffic.verdict(&ranks, &sole_users, now);
            self.jobs.entry(owner.clone()).or_insert_with(|| Job::new(now)).review(owner, &ranks, ports, context);
        }
    }
}
