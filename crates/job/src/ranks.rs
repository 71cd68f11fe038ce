//! What each rank does, as far as a hang is concerned.

use super::part::Part;
use model::report::{Activity, CallKind, Position, Process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    Stopped,
    /// It computes, copies or moves file data, or has a child that does.
    Works,
    /// It is in the program's own sleep, or wakes from a wait again and again.
    Sleeps,
    WaitsForStorage,
    /// Its call has not returned for the time that counts.
    Waits(CallKind),
    Other,
}

pub struct Rank<'a> {
    pub part: &'a Part<'a>,
    pub process: &'a Process,
    pub position: Option<&'a Position>,
    pub stance: Stance,
}

pub fn of<'a>(parts: &'a [Part<'a>]) -> Vec<Rank<'a>> {
    let of_part = |part: &'a Part<'a>| {
        part.ranks.iter().map(move |process| {
            let position = part.job.and_then(|job| job.position_of(process));
            Rank { part, process, position, stance: stance(process, position, part.limit_s()) }
        })
    };
    parts.iter().flat_map(of_part).collect()
}

/// A report from before calls were watched has no `limit_s`.
fn stance(process: &Process, position: Option<&Position>, limit_s: Option<f64>) -> Stance {
    let has_waited = |share: f64| process.waited_s.zip(limit_s).is_some_and(|(waited, limit)| waited >= share * limit);
    let may_be_storage = position.is_none_or(|position| {
        position.kind == CallKind::Wait || position.call.as_deref().is_some_and(|call| call.starts_with("MPI_File_"))
    });
    match (process.activity, position.map(|position| position.kind)) {
        (Some(Activity::Stopped), _) => Stance::Stopped,
        (Some(Activity::Computing | Activity::Io), _) => Stance::Works,
        _ if process.works => Stance::Works,
        (Some(Activity::Blocked), _) if limit_s.is_some() && may_be_storage => Stance::WaitsForStorage,
        (_, Some(CallKind::Sleep)) => Stance::Sleeps,
        (_, Some(CallKind::Wait)) if !has_waited(0.5) => Stance::Sleeps,
        (_, Some(kind)) if has_waited(1.0) => Stance::Waits(kind),
        _ => Stance::Other,
    }
}

impl Rank<'_> {
    pub fn waits_in_communication(&self) -> bool {
        matches!(self.stance, Stance::Waits(kind) if kind.communicates())
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.stance, Stance::Works | Stance::Sleeps | Stance::WaitsForStorage)
    }

    /// Whether it has waited for the time that counts, by its own call or by its node's silence.
    pub fn is_held_up(&self) -> bool {
        matches!(self.stance, Stance::Waits(_)) || self.part.quiet && self.stance == Stance::Other
    }
}
