//! One thread's samples by library, and what they show.

use std::sync::Arc;

use crate::libraries::{Kind, Library};

/// Samples outside neutral code that settle a question of shares.
const ENOUGH_TELLING: u32 = 20;
/// Samples of any kind after which a poll loop would have shown itself. One that makes a system call in each round
/// has only about one in fifty inside UCX.
const ENOUGH: u32 = 600;

#[derive(Debug, Default)]
pub struct SampleCounts(Vec<(Arc<Library>, u32)>);

impl SampleCounts {
    pub fn add(&mut self, library: &Arc<Library>) {
        match self.0.iter_mut().find(|(known, _)| known == library) {
            Some((_, samples)) => *samples += 1,
            None => self.0.push((library.clone(), 1)),
        }
    }

    fn count(&self, test: impl Fn(&Library) -> bool) -> u32 {
        self.0.iter().filter(|(library, _)| test(library)).map(|(_, samples)| samples).sum()
    }

    fn of(&self, kind: Kind) -> u32 {
        self.count(|library| library.kind == kind)
    }

    pub fn total(&self) -> u32 {
        self.count(|_| true)
    }

    fn telling(&self) -> u32 {
        self.total() - self.of(Kind::Neutral)
    }

    /// Whether more samples are unlikely to change the answer.
    pub fn is_settled(&self) -> bool {
        let enough = self.total() >= ENOUGH || self.telling() >= ENOUGH_TELLING;
        match self.count(Library::communicates) {
            0 => enough,
            _ => self.polls(true) && (enough || self.count(Library::is_ucx) * 2 >= self.telling()),
        }
    }

    /// Whether a poll loop would most likely have shown itself by now. Asked when time has run out.
    pub fn rules_out_polling(&self) -> bool {
        self.telling() >= ENOUGH_TELLING / 2 || self.total() >= ENOUGH / 3
    }

    /// A loop that naps is seldom caught awake, so one sample counts there.
    pub fn polls(&self, busy: bool) -> bool {
        let samples = self.count(Library::communicates);
        self.of(Kind::Ucx) >= 3 || (samples > u32::from(busy) && samples * 4 >= self.telling())
    }

    /// Whether a thread that polls does so only now and then, between work of its own.
    pub fn mostly_works(&self) -> bool {
        self.telling() >= ENOUGH_TELLING && self.of(Kind::Application) * 100 >= self.telling() * 85
    }

    pub fn is_mostly(&self, kind: Kind) -> bool {
        // A thread that shares a loop's work also spends some of its time at barriers.
        let percent = if kind == Kind::Barrier { 95 } else { 50 };
        self.of(kind) > 0 && self.of(kind) * 100 >= self.telling() * percent
    }

    /// The library with the most samples among those that pass the test.
    pub fn top(&self, test: impl Fn(&Library) -> bool) -> Option<Arc<Library>> {
        let found = self.0.iter().filter(|(library, _)| test(library)).max_by_key(|(_, samples)| *samples);
        found.map(|(library, _)| library.clone())
    }

    /// "62 of 97 samples".
    pub fn share(&self, test: impl Fn(&Library) -> bool) -> String {
        format!("{} of {} samples", self.count(test), self.total())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(kind: Kind, samples: u32) -> SampleCounts {
        SampleCounts(vec![(Arc::new(Library { name: None, kind }), samples)])
    }

    #[test]
    fn a_few_samples_in_libc_do_not_rule_out_polling_but_as_many_in_the_program_do() {
        assert!(!counts(Kind::Neutral, 19).rules_out_polling());
        assert!(counts(Kind::Application, 19).rules_out_polling());
        assert!(counts(Kind::Neutral, 300).rules_out_polling());
    }
}
