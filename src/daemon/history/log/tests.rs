use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Append(usize),
    Save,
    Fail(bool),
    Read,
}

/// A log with a disk in memory, and one reader who checks each byte against what was appended.
#[derive(Default)]
struct Model {
    log: Log,
    files: BTreeMap<u64, Vec<u8>>,
    appended: Vec<u8>,
    at: usize,
    missed: u64,
}

impl Model {
    fn append(&mut self, length: usize) {
        let lines = vec![(self.appended.len() % 251) as u8; length];
        self.appended.extend(&lines);
        self.log.append(lines.into(), 0);
    }

    fn save(&mut self) -> bool {
        let Some(piece) = self.log.next_to_save() else { return false };
        let file = self.files.entry(piece.file).or_default();
        assert_eq!(file.len() as u64, piece.offset);
        file.extend(&*piece.lines);
        assert!(self.log.mark_saved(&piece));
        while let Some(file) = self.log.expire() {
            self.files.remove(&file).unwrap();
        }
        true
    }

    fn read(&mut self) -> bool {
        let bytes = match self.log.find(self.at as Position) {
            Found::Nothing => return false,
            Found::Gap(length) => {
                self.missed += length;
                self.at += length as usize;
                return true;
            }
            Found::Unsaved(lines) => lines.to_vec(),
            Found::Saved { file, offset, length } => self.files[&file][offset as usize..][..length as usize].to_vec(),
        };
        assert!(!bytes.is_empty() && self.appended[self.at..].starts_with(&bytes));
        self.at += bytes.len();
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_reader_gets_every_byte_in_order_or_hears_of_the_gap(steps in prop::collection::vec(prop_oneof![
        (1..100usize).prop_map(Step::Append), Just(Step::Save), any::<bool>().prop_map(Step::Fail), Just(Step::Read)
    ], 0..200)) {
        let mut model = Model { log: Log::new(800), ..Model::default() };
        for step in steps {
            match step {
                Step::Append(length) => model.append(length),
                Step::Save => drop(model.save()),
                Step::Fail(failing) => model.log.set_failing(failing),
                Step::Read => drop(model.read()),
            }
            prop_assert!(model.files.values().map(Vec::len).sum::<usize>() <= 800);
        }
        while model.save() {}
        while model.read() {}
        prop_assert_eq!(model.at, model.appended.len());
        prop_assert!(model.missed == 0 || model.appended.len() > 800);
    }
}

#[test]
fn nothing_is_shown_before_it_is_saved_unless_the_disk_fails() {
    let mut model = Model { log: Log::new(1000), ..Model::default() };
    model.append(10);
    assert!(!model.read());
    assert!(model.save() && model.read());
    model.append(10);
    assert!(!model.read());
    model.log.set_failing(true);
    assert!(model.read());
}

#[test]
fn one_write_takes_all_that_a_file_lacks_but_not_what_comes_meanwhile() {
    let mut model = Model { log: Log::new(1000), ..Model::default() };
    (0..3).for_each(|_| model.append(10));
    let piece = model.log.next_to_save().unwrap();
    model.append(5);
    assert!(model.log.mark_saved(&piece));
    let rest = model.log.next_to_save().unwrap();
    assert_eq!((piece.lines.len(), rest.offset, rest.lines.len(), model.log.unsaved), (30, 30, 5, 5));
}

#[test]
fn a_failing_disk_costs_bounded_memory_and_the_newest_events_are_kept() {
    let mut model = Model { log: Log::new(256 << 20), ..Model::default() };
    model.log.set_failing(true);
    model.append(1 << 20);
    let hanging = model.log.next_to_save().unwrap();
    (0..39).for_each(|_| model.append(1 << 20));
    while model.read() {}
    assert_eq!((model.missed >> 20, model.at >> 20, model.log.unsaved >> 20), (8, 40, 32));
    assert!(!model.log.mark_saved(&hanging));
}

#[test]
fn a_clock_that_was_set_back_overwrites_no_earlier_file() {
    let mut log = Log::new(1000);
    log.append(b"new\n"[..].into(), 7);
    log.adopt(&[(7, 10), (9, 20)]);
    assert_eq!((log.start(), log.next_to_save().unwrap().file), (-30, 10));
}

#[test]
fn lines_larger_than_the_room_in_memory_are_kept_until_others_follow() {
    let mut model = Model { log: Log::new(256 << 20), ..Model::default() };
    model.log.set_failing(true);
    model.append(33 << 20);
    assert!(model.read());
    model.append(10);
    assert!(model.read());
    assert_eq!((model.missed, model.log.unsaved), (0, 10));
}
