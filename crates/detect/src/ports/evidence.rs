//! What a device's ports say about a stall. Their counters are shared by every QP, so only a clear sign is passed on.

use std::time::Duration;

use super::history::{History, Point};
use model::port_counters::Role;
use model::report::port::PortFault;
use model::report::text::count;
use model::units::Time;

/// Fewer physical errors than this do not explain a stall, unless the port is past the site's limit.
const TELLING_ERRORS: u64 = 10;
const TELLING_RETRIES: u64 = 3;
/// A port that receives more packets than this for each retry is carrying streams, and those have retries too.
const PACKETS_PER_RETRY: u64 = 20;
/// How long after its cause a stall's first sample can come.
const LEAD: Duration = Duration::from_secs(15);
/// Two of the longest common retry timeouts.
const STILL_GROWING: Duration = Duration::from_secs(9);

/// What a device's ports did during a stall.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortEvidence {
    /// Sysfs shows a port that the QP can be on.
    pub heard: bool,
    /// Every port that the QP can be on is down.
    pub down: bool,
    /// One port that it may be on is down, and another is up.
    pub partly_down: bool,
    /// Physical errors grew, or the link dropped and came back.
    pub errors: bool,
    /// Retransmissions or timeouts kept growing.
    pub retransmitting: bool,
    /// "Receiver not ready" answers kept coming.
    pub receiver_not_ready: bool,
    /// Whether anything was sent, where the port counts that.
    pub sending: Option<bool>,
    /// The same in words, for `explain`.
    pub detail: String,
}

impl PortEvidence {
    /// `ports` are those that the QP can be on.
    pub(super) fn of(ports: &[&History], since: Time) -> Self {
        let down = ports.iter().filter(|port| port.is_down()).count();
        let mut evidence = Self {
            heard: true,
            down: down > 0 && down == ports.len(),
            partly_down: down > 0 && down < ports.len(),
            ..Self::default()
        };
        let details: Vec<_> = ports.iter().map(|port| evidence.hear(port, since)).collect();
        evidence.detail = details.join("; ");
        evidence
    }

    fn hear(&mut self, port: &History, since: Time) -> String {
        let mut words = vec![format!("{} {}", port.last.name(), port.condition())];
        let points: Vec<_> = port.points.iter().copied().collect();
        // What broke the link came before the stall was noticed, but the retries of that time were a healthy stream's.
        let around = &points[points.partition_point(|point| point.at + LEAD < since).saturating_sub(1)..];
        let during = &points[points.partition_point(|point| point.at < since)..];
        let faults = port.announced.iter().filter(|fault| **fault != PortFault::Down);
        words.extend(faults.map(|fault| format!("has the fault \"{fault}\"")));

        let errors = growth(around, Role::Physical);
        if errors > 0 {
            self.errors |= errors >= TELLING_ERRORS || port.announced.contains(&PortFault::Errors);
            words.push(count(errors, "physical error"));
        }
        let drops = growth(around, Role::Drops);
        if drops > 0 && !port.is_down() {
            self.errors = true;
            words.push(format!("{} of the link", count(drops, "drop")));
        }
        for (role, noun, sign) in [
            (Role::Retries, "retransmission", &mut self.retransmitting),
            (Role::NotReady, "receiver-not-ready answer", &mut self.receiver_not_ready),
        ] {
            let (grown, telling) = (growth(during, role), keeps_growing(during, role));
            *sign |= telling;
            if grown > 0 {
                let weight = if telling { "and rising" } else { "(too few to blame)" };
                words.push(format!("{} {weight}", count(grown, noun)));
            }
        }
        if during.len() > 1 && port.counts(Role::Sent) {
            let sent = growth(during, Role::Sent);
            self.sending = self.sending.max(Some(sent > 0));
            words.push(format!("{} sent and {} received", count(sent, "packet"), growth(during, Role::Received)));
        }
        if port.silent_since.is_some() {
            words.push("but its device has stopped answering".into());
        }
        words.join(", ")
    }
}

fn growth(points: &[Point], role: Role) -> u64 {
    points.first().zip(points.last()).map_or(0, |(first, last)| last.of(role) - first.of(role))
}

fn keeps_growing(points: &[Point], role: Role) -> bool {
    let rises: Vec<_> = points.windows(2).filter(|pair| growth(pair, role) > 0).map(|pair| pair[1].at).collect();
    let ([_, .., latest], Some(last)) = (rises.as_slice(), points.last()) else { return false };
    let grown = growth(points, role);
    last.at - *latest <= STILL_GROWING
        && grown >= TELLING_RETRIES
        && growth(points, Role::Received) <= grown.saturating_mul(PACKETS_PER_RETRY)
}
