//! Samples as fixed records between a reader and its parent, as a full node sends 128,000 of them in each sweep.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::raw::{Counters, Reading, Sample};
use model::report::Method;
use model::units::{Index, QpNum};

/// The queue's position, its number below a byte of flags, and four counters.
type Record = [u8; 16];

/// A record of no kind stands for the next of `Packed::others`.
const KIND: u32 = 7 << 24;
const MLX5: u32 = 1 << 24;
const POSTING: u32 = 2 << 24;
const VERBS: u32 = 3 << 24;
const UD: u32 = 4 << 24;
const DIRECT: u32 = 1 << 27;
const NUMBERED: u32 = 1 << 28;
const HAS_UNSIGNALLED: u32 = 1 << 29;
const HAS_SIGNALLED: u32 = 1 << 30;
const NUMBER: u32 = (1 << 24) - 1;

#[derive(Debug, Serialize, Deserialize)]
struct Packed {
    #[serde(with = "serde_bytes")]
    records: Vec<u8>,
    /// The samples that fit no record.
    others: Vec<Sample>,
}

/// A format for people, as a recording's is, gets the samples as they are.
pub fn serialize<S: Serializer>(samples: &[Sample], out: S) -> Result<S::Ok, S::Error> {
    if out.is_human_readable() { samples.serialize(out) } else { Packed::of(samples).serialize(out) }
}

pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Sample>, D::Error> {
    if input.is_human_readable() { Vec::deserialize(input) } else { Packed::deserialize(input).map(Packed::unpack) }
}

impl Packed {
    fn of(samples: &[Sample]) -> Self {
        let (mut records, mut others) = (vec![0; size_of::<Record>() * samples.len()], Vec::new());
        for (sample, record) in samples.iter().zip(records.as_chunks_mut().0) {
            match pack(sample) {
                Some(packed) => *record = packed,
                None => others.push(*sample),
            }
        }
        Self { records, others }
    }

    fn unpack(self) -> Vec<Sample> {
        let (records, mut others) = (self.records.as_chunks().0, self.others.into_iter());
        let mut samples = Vec::with_capacity(records.len());
        for record in records {
            if let Some(sample) = unpack(record).or_else(|| others.next()) {
                samples.push(sample);
            }
        }
        samples
    }
}

#[inline(always)]
fn pack(sample: &Sample) -> Option<Record> {
    let Reading::Counters(counters) = sample.reading else { return None };
    let flag = |flag, set: bool| if set { flag } else { 0 };
    let (kind, [a, b, c, d]) = match counters {
        Counters::Mlx5 { pi, outstanding, unsignalled, signalled } => (
            MLX5 | flag(HAS_UNSIGNALLED, unsignalled.is_some()) | flag(HAS_SIGNALLED, signalled.is_some()),
            [pi.0, outstanding, unsignalled.unwrap_or(0), signalled.map_or(0, |index| index.0)],
        ),
        Counters::Posting { pi, capacity } => (POSTING, [pi.0, capacity, 0, 0]),
        Counters::RcVerbs { available, unsignalled } => (VERBS, [available.cast_unsigned(), unsignalled, 0, 0]),
        Counters::Ud { psn, acked } => (UD, [psn.0, acked.0, 0, 0]),
    };
    let number = match sample.number {
        Some(QpNum(number @ ..=NUMBER)) => NUMBERED | number,
        Some(_) => return None,
        None => 0,
    };
    let head = u64::from(sample.queue) | u64::from(kind | number | flag(DIRECT, sample.method == Method::Direct)) << 32;
    let values = u64::from(a) | u64::from(b) << 16 | u64::from(c) << 32 | u64::from(d) << 48;
    Some((u128::from(head) | u128::from(values) << 64).to_le_bytes())
}

#[inline(always)]
fn unpack(record: &Record) -> Option<Sample> {
    let bits = u128::from_le_bytes(*record);
    let (queue, flags, values) = (bits as u32, (bits >> 32) as u32, (bits >> 64) as u64);
    let [a, b, c, d] = [values as u16, (values >> 16) as u16, (values >> 32) as u16, (values >> 48) as u16];
    let has = |flag| flags & flag != 0;
    let counters = match flags & KIND {
        MLX5 => Counters::Mlx5 {
            pi: Index(a),
            outstanding: b,
            unsignalled: has(HAS_UNSIGNALLED).then_some(c),
            signalled: has(HAS_SIGNALLED).then_some(Index(d)),
        },
        POSTING => Counters::Posting { pi: Index(a), capacity: b },
        VERBS => Counters::RcVerbs { available: a.cast_signed(), unsignalled: b },
        UD => Counters::Ud { psn: Index(a), acked: Index(b) },
        _ => return None,
    };
    Some(Sample {
        queue,
        method: if has(DIRECT) { Method::Direct } else { Method::Vfs },
        number: has(NUMBERED).then_some(QpNum(flags & NUMBER)),
        reading: Reading::Counters(counters),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ucx::raw::{Fault, TreeRead};

    fn sample() -> impl Strategy<Value = Sample> {
        let reading = (0..7, any::<(u16, u16, Option<u16>, Option<u16>)>()).prop_map(|(kind, (a, b, c, d))| {
            Reading::Counters(match kind {
                0 => Counters::Mlx5 { pi: Index(a), outstanding: b, unsignalled: c, signalled: d.map(Index) },
                1 => Counters::Posting { pi: Index(a), capacity: b },
                2 => Counters::RcVerbs { available: a.cast_signed(), unsignalled: b },
                3 => Counters::Ud { psn: Index(a), acked: Index(b) },
                4 => return Reading::Unmoved,
                5 => return Reading::Dormant,
                _ => return Reading::Failed(Fault::Os(a)),
            })
        });
        (any::<(u32, bool)>(), proptest::option::of(0..2 * NUMBER), reading).prop_map(
            |((queue, direct), number, reading)| {
                let method = if direct { Method::Direct } else { Method::Vfs };
                Sample { queue, method, number: number.map(QpNum), reading }
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn samples_arrive_unchanged_and_in_order(samples in prop::collection::vec(sample(), 0..40)) {
            let sent = postcard::to_stdvec(&TreeRead { samples: samples.clone(), ..TreeRead::default() }).unwrap();
            prop_assert_eq!(postcard::from_bytes::<TreeRead>(&sent).unwrap().samples, samples);
        }

        #[test]
        fn any_bytes_give_at_most_one_sample_for_each_record(records in any::<Vec<u8>>()) {
            let most = records.len() / size_of::<Record>();
            let samples = Packed { records, others: Vec::new() }.unpack();
            prop_assert!(samples.len() <= most);
        }
    }
}
