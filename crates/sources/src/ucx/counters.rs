//! Which files decide a queue of each kind, and what values they can hold.

use std::ffi::OsString;

use super::raw::{Counters, Fault, Field, Reading};
use model::units::{Index, QpNum};

/// A send of four blocks can be posted with one credit left.
const OVERDRAFT: u16 = 3;
/// What a DCI shows until it is made.
const UNMADE: QpNum = QpNum(0xff_ffff);
const UD_CLOSED: u32 = 1;

/// How much of a queue to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadDepth {
    /// The producer index first, and no more if that decides. `settled`: nothing was owed at `pi`.
    Since { pi: Index, settled: bool },
    /// The counters that a verdict needs.
    Counters,
    /// The constants too, which shows whether it is still the same QP.
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `hw_ci` exists only in builds with assertions. A DCI signals every send.
    Mlx5 {
        hw_ci: bool,
        dci: bool,
    },
    RcVerbs,
    Ud,
}

impl Kind {
    /// No file names the transport, so the files' names do.
    pub fn of(files: &[OsString], dci: bool) -> Option<Self> {
        let has = |names: &[&str]| files.iter().any(|file| names.iter().any(|name| file == name));
        match () {
            // Any of these, so that a queue which lacks one is not taken for a verbs queue.
            _ if has(&["prev_sw_pi", "sig_pi", "sw_pi", "bb_max", "hw_ci"]) || dci && has(&["qp_num"]) => {
                Some(Self::Mlx5 { hw_ci: has(&["hw_ci"]), dci })
            }
            _ if has(&["tx"]) => Some(Self::Ud),
            _ if has(&["qp_num", "available", "unsignaled"]) => Some(Self::RcVerbs),
            _ => None,
        }
    }
}

/// A file's value, as the bits that UCX holds in memory.
pub fn parse(field: Field, content: &[u8]) -> Result<u32, Fault> {
    let junk = Fault::Junk(field);
    let text = str::from_utf8(content).map_err(|_| junk)?;
    let Some(line) = text.strip_suffix('\n') else {
        let begun = text.len() < 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || b"x-".contains(&byte));
        return Err(if begun { Fault::Cut(field) } else { junk });
    };
    let line = line.strip_suffix('\r').unwrap_or(line);
    match field {
        _ if line.starts_with('+') => None,
        Field::QpNum | Field::Flags => line.parse().ok().map(|QpNum(bits)| bits),
        Field::Available => line.parse::<i16>().ok().map(|value| value.cast_unsigned().into()),
        _ => line.parse::<u16>().ok().map(u32::from),
    }
    .ok_or(junk)
}

/// What does not change while a queue lives.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constants {
    pub bb_max: Option<u16>,
    pub number: Option<QpNum>,
}

/// One queue's values, from its files or from memory. A sweep inlines all of this, once for each of 128,000 queues.
pub trait Values {
    type Error: From<Fault>;

    fn get(&mut self, field: Field) -> Result<u32, Self::Error>;

    #[inline(always)]
    fn half(&mut self, field: Field) -> Result<u16, Self::Error> {
        Ok(self.get(field)? as u16)
    }
}

impl<E: From<Fault>, F: FnMut(Field) -> Result<u32, E>> Values for F {
    type Error = E;

    fn get(&mut self, field: Field) -> Result<u32, E> {
        self(field)
    }
}

/// Reads as little as `depth` allows.
/// The number comes back only if it was read now.
#[inline(always)]
pub fn read<V: Values>(
    kind: Kind,
    depth: ReadDepth,
    known: &mut Constants,
    values: &mut V,
) -> Result<(Reading, Option<QpNum>), V::Error> {
    if depth == ReadDepth::Whole {
        known.bb_max = None;
    }
    if matches!(kind, Kind::Mlx5 { dci: true, .. })
        && known.number.is_none()
        && QpNum(values.get(Field::QpNum)?) == UNMADE
    {
        return Ok((Reading::Dormant, None));
    }
    let reading = match kind {
        Kind::Mlx5 { hw_ci, dci } => mlx5(hw_ci, dci, depth, known, values)?,
        Kind::RcVerbs => rc_verbs(values)?,
        Kind::Ud => return Ok((ud(depth, values)?, None)),
    };
    // An idle queue that has changed may be a new one at the old address.
    let woken =
        matches!((depth, reading), (ReadDepth::Since { settled: true, .. }, Reading::Counters(Counters::Mlx5 { .. })));
    if depth != ReadDepth::Whole && !woken {
        return Ok((reading, None));
    }
    // Last, so that a new queue's counters are never taken for the old one's recovery.
    known.number = Some(QpNum(values.get(Field::QpNum)?)).filter(|number| *number != UNMADE);
    Ok(known.number.map_or((Reading::Dormant, None), |number| (reading, Some(number))))
}

#[inline(always)]
fn mlx5<V: Values>(
    hw_ci: bool,
    dci: bool,
    depth: ReadDepth,
    known: &mut Constants,
    values: &mut V,
) -> Result<Reading, V::Error> {
    let pi = Index(values.half(Field::PrevSwPi)?);
    if depth == (ReadDepth::Since { pi, settled: true }) {
        return Ok(Reading::Unmoved);
    }
    let bb_max = if let Some(known) = known.bb_max { known } else { values.half(Field::BbMax)? };
    if !(1..=i16::MAX.cast_unsigned()).contains(&bb_max) {
        return Err(Fault::Impossible.into());
    }
    known.bb_max = Some(bb_max);
    let capacity = bb_max + OVERDRAFT;
    if matches!(depth, ReadDepth::Since { pi: before, .. } if pi.past(before) > capacity) {
        return Ok(Reading::Counters(Counters::Posting { pi, capacity }));
    }
    let outstanding = if hw_ci {
        pi.past(Index(values.half(Field::HwCi)?))
    } else {
        bb_max.wrapping_sub(values.half(Field::Available)?)
    };
    let unsignalled = if outstanding > 0 && !dci { Some(values.half(Field::Unsignaled)?) } else { None };
    // On a new queue `sig_pi` holds a leftover, and a later change of it shows that a send was signalled.
    let is_unused = pi == Index::BEFORE_FIRST && !dci;
    let signalled = if unsignalled > Some(0) || is_unused { Some(Index(values.half(Field::SigPi)?)) } else { None };
    let again = if outstanding > 0 { Index(values.half(Field::PrevSwPi)?) } else { pi };
    match () {
        _ if again != pi => Ok(Reading::Counters(Counters::Posting { pi: again, capacity })),
        _ if outstanding > capacity => Err(Fault::Impossible.into()),
        _ => Ok(Reading::Counters(Counters::Mlx5 { pi, outstanding, unsignalled, signalled })),
    }
}

#[inline(always)]
fn rc_verbs<V: Values>(values: &mut V) -> Result<Reading, V::Error> {
    let available = values.half(Field::Available)?.cast_signed();
    if available < -OVERDRAFT.cast_signed() {
        return Err(Fault::Impossible.into());
    }
    Ok(Reading::Counters(Counters::RcVerbs { available, unsignalled: values.half(Field::Unsignaled)? }))
}

/// Whether a UD endpoint has been closed, and only waits to be freed.
#[inline(always)]
pub fn is_closed<V: Values>(values: &mut V) -> Result<bool, V::Error> {
    Ok(u32::from(values.half(Field::Flags)?) & UD_CLOSED != 0)
}

#[inline(always)]
fn ud<V: Values>(depth: ReadDepth, values: &mut V) -> Result<Reading, V::Error> {
    // At every reading, as the closing must be seen before the endpoint is freed.
    if is_closed(values)? {
        return Ok(Reading::Dormant);
    }
    if let ReadDepth::Since { pi, settled: true } = depth
        && Index(values.half(Field::Psn)?).back(1) == pi
    {
        return Ok(Reading::Unmoved);
    }
    // In this order, an acknowledgement cannot overtake the packet that it is for.
    let (acked, psn) = (Index(values.half(Field::AckedPsn)?), Index(values.half(Field::Psn)?));
    if psn.back(1).past(acked) > i16::MAX.cast_unsigned() {
        return Err(Fault::Impossible.into());
    }
    Ok(Reading::Counters(Counters::Ud { psn, acked }))
}
