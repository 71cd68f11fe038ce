//! Where an endpoint keeps its counters in memory, learned by comparing it with its files.

use std::ops::Range;

use strum::EnumCount;

use super::raw::Field;

/// How much of an endpoint is searched. That runs past the end of every one known.
pub const WINDOW: usize = 512;

/// For each field that has been compared, the offsets that have always held its value.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    candidates: [Option<Vec<u16>>; Field::COUNT],
}

#[derive(Debug, PartialEq)]
pub enum Lesson {
    Narrowed,
    Agreed,
    /// No candidate holds the file's value. Nothing was changed.
    Contradicted,
}

fn width(field: Field) -> usize {
    if field == Field::QpNum { 4 } else { 2 }
}

#[inline(always)]
fn load(bytes: &[u8], at: usize, field: Field) -> Option<u32> {
    match field {
        Field::QpNum => Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?)),
        _ => Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into()),
    }
}

impl Layout {
    /// `before` and `after` are copies of the endpoint from either side of the file's reading.
    pub fn learn(&mut self, field: Field, value: u32, before: &[u8], after: &[u8]) -> Lesson {
        // What changed meanwhile may have passed through the value.
        let may_hold = |&at: &u16| {
            load(before, at.into(), field)
                .zip(load(after, at.into(), field))
                .is_some_and(|(was, is)| was != is || is == value)
        };
        let known = &mut self.candidates[field as usize];
        let left: Vec<u16> = match known {
            Some(known) => known.iter().copied().filter(may_hold).collect(),
            None => (0..WINDOW as u16).step_by(width(field)).filter(may_hold).collect(),
        };
        match known {
            // Verbs keeps its number behind a pointer, and the counters serve without it.
            _ if left.is_empty() && field != Field::QpNum => Lesson::Contradicted,
            Some(known) if known.len() == left.len() => Lesson::Agreed,
            _ => {
                *known = Some(left);
                Lesson::Narrowed
            }
        }
    }

    /// The part of an endpoint that has to be copied.
    pub fn span(&self) -> Option<Range<usize>> {
        let offsets = || self.candidates.iter().flatten().flatten().map(|&at| usize::from(at));
        let number_ends =
            self.candidates[Field::QpNum as usize].iter().flatten().map(|&at| usize::from(at) + width(Field::QpNum));
        Some(offsets().min()?..offsets().map(|at| at + 2).chain(number_ends).max()?)
    }

    /// The field's value, if all its candidates agree.
    #[inline(always)]
    fn value(&self, field: Field, copy: &[u8]) -> Option<u32> {
        let (first, others) = self.candidates[field as usize].as_ref()?.split_first()?;
        let value = load(copy, usize::from(*first), field)?;
        for &at in others {
            if load(copy, usize::from(at), field)? != value {
                return None;
            }
        }
        Some(value)
    }

    pub fn decoder(&self) -> Decoder<'_> {
        let sole = self.candidates.each_ref().map(|candidates| match candidates.as_deref() {
            Some(&[at]) => usize::from(at),
            _ => usize::MAX,
        });
        Decoder { layout: self, sole }
    }
}

/// `Layout::value`, made quick for the fields that are down to one candidate.
pub struct Decoder<'a> {
    layout: &'a Layout,
    sole: [usize; Field::COUNT],
}

impl Decoder<'_> {
    #[inline(always)]
    pub fn value(&self, field: Field, copy: &[u8]) -> Option<u32> {
        match load(copy, self.sole[field as usize], field) {
            None => self.layout.value(field, copy),
            value => value,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(values: &[(usize, u16)]) -> Vec<u8> {
        let mut bytes = vec![0xee; WINDOW];
        values.iter().for_each(|&(at, value)| bytes[at..at + 2].copy_from_slice(&value.to_ne_bytes()));
        bytes
    }

    #[test]
    fn a_value_is_used_only_where_all_candidates_agree() {
        let mut layout = Layout::default();
        let (alike, unlike) = (endpoint(&[(10, 7), (90, 7)]), endpoint(&[(10, 1), (90, 2)]));
        assert_eq!(layout.decoder().value(Field::SigPi, &alike), None);
        assert_eq!(layout.learn(Field::SigPi, 7, &alike, &alike), Lesson::Narrowed);
        assert_eq!(
            (layout.decoder().value(Field::SigPi, &alike), layout.decoder().value(Field::SigPi, &unlike)),
            (Some(7), None)
        );
        assert_eq!(layout.learn(Field::SigPi, 2, &unlike, &unlike), Lesson::Narrowed);
        assert_eq!((layout.span(), layout.decoder().value(Field::SigPi, &unlike[..92])), (Some(90..92), Some(2)));
        assert_eq!(layout.learn(Field::SigPi, 3, &unlike, &unlike), Lesson::Contradicted);
    }

    #[test]
    fn a_counter_that_moves_during_the_read_stays_a_candidate() {
        let mut layout = Layout::default();
        layout.learn(Field::PrevSwPi, 6, &endpoint(&[(10, 5)]), &endpoint(&[(10, 9)]));
        assert_eq!(layout.span(), Some(10..12));
    }
}
