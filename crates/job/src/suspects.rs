//! Tells the likely culprits from the victims. A stall alone says nothing against its node.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::evidence::NoAnswer;
use super::groups::{self, Group};
use super::part::Part;
use model::report::port::PortFault;
use model::report::{Activity, Cause, Visibility};
use model::units::Pid;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Suspect {
    pub host: String,
    /// Null, like `pid`, where the node itself is the suspect.
    pub rank: Option<u32>,
    pub pid: Option<Pid>,
    pub reason: String,
    /// In the verdict on an array: whose suspect it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

/// Likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    PortDown,
    Stopped,
    Silent,
    Blocked,
    PortErrors,
    Unresponsive,
    NotPolling,
    Absent,
    Polling,
}

/// What is known of the whole job.
pub struct JobContext<'a> {
    pub groups: &'a [Group],
    /// Somewhere a QP stalls or the job has no traffic.
    pub held_up: bool,
    pub suspended: bool,
}

impl JobContext<'_> {
    fn count(&self, activity: Activity) -> u64 {
        self.groups.iter().filter(|group| group.activity == activity).map(|group| group.ranks).sum()
    }

    /// The activities that set a rank apart from the crowd that waits.
    fn unusual_activities(&self) -> BTreeMap<Activity, (Weight, String)> {
        use Activity::*;
        // The last wins a tie: of one rank that polls and one that sleeps, the poller waits for the sleeper.
        let crowd =
            [Sleeping, Gpu, Polling].into_iter().max_by_key(|activity| self.count(*activity)).unwrap_or(Polling);
        let waiting = self.count(crowd);
        let others = if waiting == 0 { String::new() } else { format!(" while {}", groups::doing(crowd, waiting)) };
        let odd = |activity| match activity {
            Stopped if !self.suspended => Some(Weight::Stopped),
            Blocked if self.held_up => Some(Weight::Blocked),
            _ if !self.held_up || activity == crowd || waiting == 0 => None,
            _ if self.count(activity) > (waiting / 3).max(1) => None,
            Polling => Some(Weight::Polling),
            _ => Some(Weight::NotPolling),
        };
        let activities = [Stopped, Blocked, Computing, Io, Gpu, Sleeping, Polling].into_iter();
        activities.filter_map(|activity| Some((activity, (odd(activity)?, others.clone())))).collect()
    }
}

/// `silent` has each host that gave no report, with the reason.
pub fn find(parts: &[Part], silent: &[(String, NoAnswer)], context: &JobContext) -> Vec<Suspect> {
    let unusual_activities = context.unusual_activities();
    let mut found = Vec::new();
    let node = |host: &str, reason: String| Suspect { host: host.into(), rank: None, pid: None, reason, task: None };
    let blamed = silent.iter().filter(|(_, no_answer)| no_answer.blames_node);
    found.extend(blamed.map(|(host, no_answer)| (Weight::Silent, node(host, no_answer.reason.clone()))));
    for part in parts {
        if let Some((weight, reason)) = link_fault(part) {
            found.push((weight, node(part.host(), reason)));
        } else if part.is_empty() && !part.blind && context.held_up {
            found.push((Weight::Absent, node(part.host(), "has no RDMA process of the job".into())));
        }
        for rank in &part.ranks {
            let (weight, reason) =
                match rank.activity.and_then(|activity| Some((activity, unusual_activities.get(&activity)?))) {
                    Some((activity, (weight, others))) => {
                        let library = rank.library.as_ref().map_or(String::new(), |library| format!(" in {library}"));
                        (*weight, format!("{}{library}{others}", groups::verb(activity, 1)))
                    }
                    None if rank.visibility == Visibility::Unresponsive && !context.suspended => {
                        (Weight::Unresponsive, "does not answer".into())
                    }
                    None => continue,
                };
            found.push((weight, Suspect { rank: rank.rank, pid: Some(rank.pid), ..node(part.host(), reason) }));
        }
    }
    found.sort_by_key(|(weight, suspect)| (*weight, suspect.rank));
    found.into_iter().map(|(_, suspect)| suspect).collect()
}

/// The worst fault of the node's own links.
fn link_fault(part: &Part) -> Option<(Weight, String)> {
    let of_ports = part.ports().filter_map(|port| {
        let (weight, words) = match port.faults.iter().min()? {
            PortFault::Down => (Weight::PortDown, "is down"),
            PortFault::Flapping => (Weight::PortErrors, "flaps"),
            PortFault::Errors => (Weight::PortErrors, "has physical errors"),
            PortFault::Adapter => (Weight::PortErrors, "is on an adapter with a fault"),
            PortFault::Slow => return None,
        };
        Some((weight, format!("port {}:{} {words}", port.device, port.port)))
    });
    let of_stalls = part.stalls.iter().filter(|stall| !stall.recovered()).filter_map(|stall| {
        let (weight, words) = match stall.cause? {
            Cause::LinkDown => (Weight::PortDown, "is down"),
            Cause::LinkErrors => (Weight::PortErrors, "has physical errors"),
            _ => return None,
        };
        Some((weight, format!("the link of {} {words}", stall.device.as_deref().unwrap_or("a stalled QP"))))
    });
    of_ports.chain(of_stalls).min_by_key(|(weight, _)| *weight)
}
