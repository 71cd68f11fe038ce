//! What the packets on a job's ports say of its traffic. Others use those ports too, so they seldom say much.

use std::collections::BTreeMap;
use std::time::Duration;

use model::readings::PortReading;
use model::report::{TreeAccess, Workload};
use model::units::Time;

use crate::context::Context;
use crate::process::Process;
use crate::reach;

/// Packets a second that a port carries for others, such as IPoIB and file systems, while a job hangs.
pub const BACKGROUND: f64 = 1000.0;
/// Where the port is all that shows the job's traffic, more than this may be a slow exchange of its own.
const BACKGROUND_WHEN_BLIND: f64 = 2.0;
/// A hung job's retries are packets too, but fewer a second than this.
const MOST_RETRIES: f64 = 100.0 * BACKGROUND;
/// Retries count from this long before a rate's first reading.
const RETRIES_LEAD_MS: u64 = 10_000;
/// Every queue may send a keepalive every 20 s, and have it acknowledged; so may its peer.
const KEEPALIVE_PACKETS_A_SECOND: f64 = 0.25;
/// A job whose queues asked for credits within this time may still be doing so.
const CREDIT_REQUESTS_LAST: Duration = Duration::from_secs(30);

/// The packet rate of each device.
#[derive(Default)]
pub struct PortTraffic(BTreeMap<String, Flow>);

/// A device's packet count, and its rate up to that reading.
struct Flow {
    read: Time,
    packets: u64,
    rate: Option<f64>,
}

/// What a job's ports say of its traffic.
#[derive(Clone, Copy)]
pub enum PortVerdict {
    /// `alone`: nothing else could show it.
    Traffic {
        read: Time,
        alone: bool,
    },
    Silence,
    /// With the reason.
    Unclear(&'static str),
    /// The same, but there are too few packets for any long transfer.
    Trickle(&'static str),
}

/// The job that has each device to itself, or `None` where several share it.
pub type SoleUsers<'a> = BTreeMap<&'a str, Option<&'a Workload>>;

pub fn sole_users<'a>(processes: impl Iterator<Item = &'a Process>) -> SoleUsers<'a> {
    let mut users = SoleUsers::new();
    for process in processes {
        let owner = &process.facts().owner;
        for device in process.devices() {
            let sole = users.entry(device).or_insert(Some(owner));
            *sole = sole.filter(|sole| *sole == owner);
        }
    }
    users
}

impl PortTraffic {
    /// A device that has left, or no longer answers, says nothing of any job.
    pub fn take(&mut self, readings: &[PortReading], context: &Context) {
        readings.iter().for_each(|reading| self.take_packets(&reading.device, context));
        self.0.retain(|_, flow| flow.read == context.now());
    }

    fn take_packets(&mut self, device: &str, context: &Context) {
        let (now, before) = (context.now(), self.0.get(device));
        let Some(packets) = context.ports().packets(device) else { return };
        if before.is_some_and(|before| before.read == now) {
            return;
        }
        let rate = before.map(|before| {
            let port = context.ports().evidence(device, None, Time(before.read.0.saturating_sub(RETRIES_LEAD_MS)));
            let rate = packets.saturating_sub(before.packets) as f64 / (now - before.read).as_secs_f64();
            let may_be_retries = (port.retransmitting || port.receiver_not_ready) && rate < MOST_RETRIES;
            if may_be_retries { 0.0 } else { rate }
        });
        self.0.insert(device.to_owned(), Flow { read: now, packets, rate });
    }

    pub fn verdict(&self, ranks: &[&Process], sole_users: &SoleUsers, now: Time) -> PortVerdict {
        let is_blind = ranks.iter().any(|rank| hides_traffic(rank));
        // Enough blocked endpoints keep a port busy with their requests for credits.
        let last_request = ranks.iter().filter_map(|rank| rank.traffic().credits_requested()).max();
        if !is_blind && last_request.is_some_and(|time| now - time <= CREDIT_REQUESTS_LAST) {
            return PortVerdict::Silence;
        }
        let queues: usize = ranks.iter().map(|rank| rank.table().queues().len()).sum();
        let keepalives = queues as f64 * KEEPALIVE_PACKETS_A_SECOND;
        let mut verdict = PortVerdict::Silence;
        for device in ranks.iter().flat_map(|rank| rank.devices()) {
            let is_alone_on_it = sole_users.get(device).is_some_and(Option::is_some);
            match self.0.get(device).and_then(|flow| Some((flow.read, flow.rate? - keepalives))) {
                Some((read, rate)) if rate > BACKGROUND && is_alone_on_it => {
                    return PortVerdict::Traffic { read, alone: is_blind };
                }
                Some((_, rate)) if is_blind && rate > BACKGROUND_WHEN_BLIND => {
                    let why = "only its port shows its traffic, and others may use that port too";
                    let is_trickle = rate <= BACKGROUND && !matches!(verdict, PortVerdict::Unclear(_));
                    verdict = if is_trickle { PortVerdict::Trickle(why) } else { PortVerdict::Unclear(why) };
                }
                None if is_blind => {
                    verdict = PortVerdict::Unclear("no queue, kernel QP or port counter shows its traffic");
                }
                _ => {}
            }
        }
        verdict
    }
}

/// Whether it can send in a way that neither its queues nor the kernel shows.
fn hides_traffic(process: &Process) -> bool {
    let facts = process.facts();
    let needs_verbs = facts.other_rdma || reach::tree_access(facts) == Some(TreeAccess::Verbs);
    let by_queues =
        if needs_verbs { process.shows_its_verbs_qps() && !process.lacks_ucx_tree() } else { process.is_observed() };
    let shows_the_other_library = || process.kernel_only().any(|shown| shown.qp().kind == "RC");
    let by_kernel = || process.kernel().compared().is_some() && (!facts.other_rdma || shows_the_other_library());
    process.devices().next().is_some() && !(facts.stopped || by_queues || by_kernel())
}
