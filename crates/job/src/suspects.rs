//! Tells the likely culprits from the victims. A stall alone says nothing against its node, but its peer may.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use super::end::{End, EndKind};
use super::evidence::NoAnswer;
use super::groups::{self, Group};
use super::missing::Missing;
use super::part::Part;
use super::ranks::{Rank, Stance};
use super::rule::Condition;
use super::unreachable::Unreachable;
use model::report::port::PortFault;
use model::report::{Activity, Cause, Port, Status, Suspect, Visibility};

/// Likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    PortDown,
    Stopped,
    Gone,
    Silent,
    Unreachable,
    Blocked,
    PortErrors,
    EndOfPath,
    EndedFirst,
    Unresponsive,
    NotPolling,
    InOtherCall,
    WaitedFor,
    Absent,
    Polling,
}

/// What is known of the whole job.
#[derive(Default)]
pub struct JobContext<'a> {
    pub ranks: &'a [Rank<'a>],
    pub groups: &'a [Group],
    /// For each rank, the place of its group.
    pub places: &'a [Option<usize>],
    pub condition: Condition,
    /// Somewhere a QP stalls or the job has no traffic.
    pub held_up: bool,
    pub end: Option<&'a End>,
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
            Stopped if self.condition != Condition::Suspended => Some(Weight::Stopped),
            Blocked if self.held_up => Some(Weight::Blocked),
            _ if !self.held_up || activity == crowd || waiting == 0 => None,
            _ if self.count(activity) > (waiting / 3).max(1) => None,
            Polling => Some(Weight::Polling),
            _ => Some(Weight::NotPolling),
        };
        let activities = [Stopped, Blocked, Computing, Io, Gpu, Sleeping, Polling].into_iter();
        activities.filter_map(|activity| Some((activity, (odd(activity)?, others.clone())))).collect()
    }

    /// For a rank whose stack is known. `crowd` is the largest group that waits in communication.
    fn by_position(&self, rank: &Rank, group: &Group, crowd: Option<&Group>) -> Option<(Weight, String)> {
        let place = group.place().map_or(String::new(), |place| format!(" in {place}"));
        let others = crowd.filter(|crowd| !std::ptr::eq(*crowd, group));
        let beside = others.map_or(String::new(), |crowd| {
            let verb = if crowd.ranks == 1 { "waits" } else { "wait" };
            format!(" while {} {verb} in {}", crowd.ranks, crowd.call.as_deref().unwrap_or("a call"))
        });
        let is_few = |crowd: &Group| {
            group.ranks <= (crowd.ranks / 3).max(1)
                && (group.ranks < crowd.ranks || group.suspicion() > crowd.suspicion())
        };
        let is_waited_for = others.is_some() && self.condition != Condition::Livelock;
        let (weight, what) = match rank.stance {
            Stance::Stopped if self.condition != Condition::Suspended => (Weight::Stopped, "is stopped"),
            _ if self.condition.status() < Status::Warning => return None,
            _ if self.condition == Condition::Livelock && rank.process.sends => (Weight::NotPolling, "keeps sending"),
            Stance::WaitsForStorage => (Weight::Blocked, "waits for storage"),
            Stance::Works if is_waited_for => match rank.process.activity {
                Some(Activity::Io) => (Weight::NotPolling, "does file I/O"),
                _ => (Weight::NotPolling, "computes"),
            },
            Stance::Sleeps if is_waited_for => (Weight::NotPolling, "sleeps"),
            _ if matches!(self.condition, Condition::WaitsForRank | Condition::WaitsForStorage) => return None,
            Stance::Waits(kind) if !kind.communicates() && others.is_some() => (Weight::NotPolling, "waits"),
            _ if others.is_some_and(is_few) => (Weight::InOtherCall, "is"),
            _ => return None,
        };
        Some((weight, format!("{what}{place}{beside}")))
    }

    fn of_ranks(&self) -> Vec<(Weight, Suspect)> {
        let unusual_activities = self.unusual_activities();
        let by_activity = |rank: &Rank| {
            let activity = rank.process.activity?;
            let (weight, others) = unusual_activities.get(&activity)?;
            let library = rank.process.library.as_ref().map_or(String::new(), |library| format!(" in {library}"));
            Some((*weight, format!("{}{library}{others}", groups::verb(activity, 1))))
        };
        let communicates = |group: &&Group| {
            group.activity != Activity::Stopped && group.position.as_ref().is_some_and(|it| it.kind.communicates())
        };
        let crowd = self.groups.iter().find(communicates);
        let suspect = |(rank, &place): (&Rank, &Option<usize>)| {
            let found = match place.map(|place| &self.groups[place]).filter(|group| group.position.is_some()) {
                Some(group) => self.by_position(rank, group, crowd),
                None => by_activity(rank),
            };
            let is_unresponsive =
                rank.process.visibility == Visibility::Unresponsive && self.condition != Condition::Suspended;
            let (weight, reason) =
                found.or(is_unresponsive.then(|| (Weight::Unresponsive, "does not answer".into())))?;
            let (number, pid) = (rank.process.rank, Some(rank.process.pid));
            Some((weight, Suspect { rank: number, pid, group: place, ..of_node(rank.part.host(), reason) }))
        };
        self.ranks.iter().zip(self.places).filter_map(suspect).collect()
    }
}

fn of_node(host: &str, reason: String) -> Suspect {
    Suspect { host: host.into(), rank: None, pid: None, reason, port: None, task: None, group: None }
}

/// `silent` has each host that gave no report, with the reason.
pub fn find<'a>(
    parts: &'a [Part<'a>],
    silent: &[(String, NoAnswer)],
    missing: &Missing,
    unreachable: &[Unreachable],
    last_in_line: &[&'a Part<'a>],
    context: &JobContext,
) -> Vec<Suspect> {
    let mut found = context.of_ranks();
    let blamed = silent.iter().filter(|(_, no_answer)| no_answer.blames_node);
    found.extend(blamed.map(|(host, no_answer)| (Weight::Silent, of_node(host, no_answer.reason.clone()))));
    for part in parts {
        if let Some((weight, reason, port)) = link_fault(part) {
            found.push((weight, Suspect { port, ..of_node(part.host(), reason) }));
        } else if part.is_empty() && !part.blind && context.held_up {
            found.push((Weight::Absent, of_node(part.host(), "has no process of the job".into())));
        }
    }
    // While some rank still works, those that have gone may simply have finished.
    if matches!(context.condition, Condition::Hung | Condition::HeldUp | Condition::Livelock) {
        found.extend(missing.gone.iter().map(|gone| {
            let reason = if gone.pid.is_some() { "has exited" } else { "has exited, or never started" };
            let suspect = of_node(gone.host.unwrap_or("unknown"), reason.into());
            (Weight::Gone, Suspect { rank: Some(gone.rank), pid: gone.pid, ..suspect })
        }));
    }
    let mut cut_off = None;
    for node in unreachable {
        cut_off = node.stands_out.then_some(node.host);
        found.push((
            if node.stands_out { Weight::Unreachable } else { Weight::EndOfPath },
            Suspect { port: node.port.clone(), ..of_node(node.host, node.reason.clone()) },
        ));
    }
    let waited_for = add_last_in_line(&mut found, last_in_line);
    let death = context.end.filter(|end| end.is_death());
    if let Some(end) = context.end.filter(|end| end.kind != EndKind::Unknown) {
        apply_end(&mut found, end, context.condition, parts);
    }

    let has_stack = |place: &usize| context.groups[*place].position.is_some();
    found.sort_by_key(|(weight, suspect)| {
        let host = suspect.host.as_str();
        let is_plain_fault = *weight <= Weight::Silent;
        let is_own_death = *weight == Weight::EndedFirst && death.is_some_and(|end| end.kind != EndKind::Transport);
        let later = (!is_own_death, Some(host) != cut_off, !is_plain_fault, !waited_for.contains(host));
        // The groups come largest first.
        (later, *weight, Reverse(suspect.group.filter(has_stack)), suspect.rank)
    });
    found.into_iter().map(|(_, suspect)| suspect).collect()
}

/// Adds the ranks that ended first. Unless the job had been held up, the last picture of its ranks says nothing, and
/// only an end by the network blames a port.
fn apply_end(found: &mut Vec<(Weight, Suspect)>, end: &End, condition: Condition, parts: &[Part]) {
    /// With more that ended together, none stands out.
    const MOST_FIRST: usize = 3;

    let has_stall = parts.iter().flat_map(|part| &part.stalls).any(|stall| !stall.recovered());
    found.retain(|(weight, suspect)| match weight {
        Weight::Silent => true,
        Weight::Gone => !end.first.iter().any(|first| first.end.rank == suspect.rank),
        _ if suspect.pid.is_none() => end.kind == EndKind::Transport || has_stall,
        _ => condition.status() >= Status::Warning || has_stall && !end.is_death(),
    });
    let verb = if end.first.len() == 1 { "ended first" } else { "was among the first to end" };
    for first in end.first.iter().filter(|_| end.first.len() <= MOST_FIRST) {
        let suspect = of_node(&first.host, format!("{verb} ({})", first.end.how()));
        found.push((Weight::EndedFirst, Suspect { rank: first.end.rank, pid: Some(first.end.pid), ..suspect }));
    }
}

/// Receives show only the node, since its ranks wait for each other in ways that are not seen. So a suspect that is
/// already known there stands for it. Gives the nodes' names.
fn add_last_in_line<'a>(found: &mut Vec<(Weight, Suspect)>, nodes: &[&'a Part<'a>]) -> HashSet<&'a str> {
    let hosts: HashSet<_> = nodes.iter().map(|part| part.host()).collect();
    let mut with_suspect = HashSet::new();
    for (_, suspect) in found.iter_mut() {
        if let Some(host) = hosts.get(suspect.host.as_str()) {
            suspect.reason.push_str("; its node is waited for, and waits for no other");
            with_suspect.insert(*host);
        }
    }
    for part in nodes.iter().filter(|part| !with_suspect.contains(part.host())) {
        let mut suspect = of_node(part.host(), "is waited for, and waits for no other node".into());
        if let [only] = part.ranks[..] {
            (suspect.rank, suspect.pid) = (only.rank, Some(only.pid));
        }
        found.push((Weight::WaitedFor, suspect));
    }
    hosts
}

pub fn port_fault(port: &Port, fault: PortFault) -> String {
    let words = match fault {
        PortFault::Down => "is down",
        PortFault::Flapping => "flaps",
        PortFault::Errors => "has physical errors",
        PortFault::Adapter => "is on an adapter with a fault",
        PortFault::Slow => "is slow",
    };
    format!("port {}:{} {words}", port.device, port.port)
}

/// The worst fault of the node's own links, with the port where that is known.
fn link_fault(part: &Part) -> Option<(Weight, String, Option<String>)> {
    let of_ports = part.ports().filter_map(|port| {
        let fault = *port.faults.iter().min().filter(|fault| **fault != PortFault::Slow)?;
        let weight = if fault == PortFault::Down { Weight::PortDown } else { Weight::PortErrors };
        Some((weight, port_fault(port, fault), Some(format!("{}:{}", port.device, port.port))))
    });
    let of_stalls = part.stalls.iter().filter(|stall| !stall.recovered()).filter_map(|stall| {
        let (weight, words) = match stall.cause? {
            Cause::LinkDown => (Weight::PortDown, "is down"),
            Cause::LinkErrors => (Weight::PortErrors, "has physical errors"),
            _ => return None,
        };
        Some((weight, format!("the link of {} {words}", stall.device.as_deref().unwrap_or("a stalled QP")), None))
    });
    of_ports.chain(of_stalls).min_by_key(|(weight, ..)| *weight)
}
