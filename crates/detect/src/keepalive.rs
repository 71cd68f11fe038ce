//! Telling traffic from keepalives, which go on while a job hangs.

use std::time::Duration;

use model::units::Time;

/// UCX sends a keepalive every 20 s. Sends that come no faster than this are taken for keepalives.
const SHORTEST_GAP: Duration = Duration::from_secs(15);

/// The earliest time at which one QP's previous send can have been made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keepalives(Option<Time>);

impl Keepalives {
    /// Whether `sends`, made between `from` and `until`, were more than keepalives.
    #[inline(always)]
    pub fn are_exceeded(&mut self, sends: u32, from: Time, until: Time) -> bool {
        if sends == 0 {
            return false;
        }
        let gaps_since = |time: Time| until.0.saturating_sub(time.0) / SHORTEST_GAP.as_millis() as u64;
        let allowed = self.0.replace(from).map_or(u64::MAX, gaps_since).min(1 + gaps_since(from));
        u64::from(sends) > allowed
    }
}
