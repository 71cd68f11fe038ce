//! Seeded property tests of the parsers, and of the histograms against a plain model of their definition.

use std::collections::{BTreeMap, BTreeSet};

use num_rational::BigRational;
use num_traits::{One, ToPrimitive};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::errors::scan::Scan;
use super::input::Input;
use super::names::Names;
use super::routing::{congestion, log::Log, order::Order, routes::Routes, tables};
use super::topology::Topology;

macro_rules! sample {
    ($path:literal) => {
        include_str!(concat!("../../../tests/data/fabric/", $path))
    };
}

const CABLES: &str = sample!("routing/balanced-16/opensm-subnet.lst");
const DISCOVERY: &str = sample!("routing/balanced-16/ibnetdiscover.txt");
const PORT_LIST: &str = sample!("links/port-list/ports.txt");
const ORDER: &str = sample!("routing/balanced-16/opensm-ftree-ca-order.dump");
const ERRORS: &str = sample!("errors/switch-errors.full/stdout");
const WARNINGS: &str = sample!("errors/query-failed-port-all/stderr");
const TABLES: [&str; 3] = [
    sample!("routing/balanced-16/opensm.fdbs"),
    sample!("routing/balanced-16/opensm-lfts.dump"),
    sample!("routing/balanced-16/dump_fts.txt"),
];

fn input(text: &(impl AsRef<[u8]> + ?Sized)) -> Input<'_> {
    Input::new("sample", text.as_ref())
}

fn scan(text: &str) -> Scan {
    Scan::read(input(text), None).unwrap()
}

/// The start of a file, short of more than its last few bytes, which say nothing.
fn cut<'a>(text: &'a str, at: &Index) -> &'a str {
    &text[..at.index(text.len() - 4)]
}

/// The histograms as their definition words them: every path of every stage walked anew.
fn model(routes: &Routes, slots: &[Option<usize>]) -> [BTreeMap<u32, u64>; 2] {
    let ports: usize = routes.topology.nodes.iter().map(|node| node.cables().count()).sum();
    let [mut total, mut stages] = [BTreeMap::new(), BTreeMap::new()];
    for stage in 1..slots.len() {
        let path = |slot: usize| {
            let (from, to, mut links) = (slots[slot]?, slots[(slot + stage) % slots.len()]?, Vec::new());
            routes.follow(routes.hosts[from].leaf, to, &mut links).ok().map(|()| (links, BigRational::one()))
        };
        let mut paths: Vec<_> = (0..slots.len()).filter_map(path).collect();
        let mut values = vec![1; paths.len()];
        for link in paths.iter().flat_map(|(links, _)| links.clone()).collect::<BTreeSet<_>>() {
            let shares: Vec<_> =
                paths.iter_mut().filter(|path| path.0.contains(&link)).map(|path| &mut path.1).collect();
            let load: BigRational = shares.iter().map(|share| &**share).sum();
            values.push(load.to_integer().to_u32().unwrap());
            shares.into_iter().for_each(|share| *share /= load.clone().max(BigRational::one()));
        }
        values.resize(ports, 0);
        values.iter().for_each(|value| *total.entry(*value).or_default() += 1);
        *stages.entry(*values.iter().max().unwrap()).or_default() += 1;
    }
    [total, stages]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_name_guid_and_value_are_read_back(name in "[ -~é]{0,40}", guid: u64, port in 0..255u8, value: u64) {
        let line = format!("   GUID {guid:#x} port {port}: [PortRcvErrors == {value} (1.000K)]");
        let read = scan(&format!("Errors for \"{name}\"\n{line}\n")).counters.remove(0);
        prop_assert_eq!((&*read.end.node, read.end.guid.0, read.end.port.0, read.value), (&*name, guid, port, value));
    }

    #[test]
    fn warnings_may_break_into_the_output_anywhere(at: Index) {
        let (head, tail) = ERRORS.split_at(at.index(ERRORS.len()));
        let (discovery, queries) = WARNINGS.split_at(WARNINGS.find("out\n").unwrap() + 4);
        let merged = scan(&[discovery, head, queries, tail].concat());
        prop_assert_eq!(&merged.counters, &scan(ERRORS).counters);
        prop_assert_eq!((merged.failed_paths.len(), merged.failed_queries.len(), merged.unparsed_count), (1, 1, 0));
        prop_assert!(merged.complete() && merged.suppressed.is_some());
    }

    #[test]
    fn a_cut_run_keeps_only_true_counters(at: Index) {
        let text = &ERRORS[..at.index(ERRORS.find("## Summary").unwrap())];
        let whole_lines = text.rsplit_once('\n').map_or("", |(lines, _)| lines);
        if let Ok(read) = Scan::read(input(text), None) {
            prop_assert!(!read.complete() && scan(ERRORS).counters.starts_with(&read.counters));
            prop_assert_eq!(read.rows.len(), whole_lines.matches("GUID").count());
        } else {
            prop_assert_eq!(whole_lines, "");
        }
    }

    #[test]
    fn cut_topologies_and_tables_are_refused(at: Index, form in 0..3usize) {
        let whole = Topology::read(input(CABLES)).unwrap();
        let fits = |topology: &Topology, text: &str| tables::read(input(text), &mut Routes::new(topology)?);
        prop_assert!(fits(&whole, cut(TABLES[form], &at)).is_err());
        for text in [CABLES, &DISCOVERY[..DISCOVERY.len() - 8]] {
            prop_assert!(Topology::read(input(cut(text, &at))).and_then(|part| fits(&part, TABLES[form])).is_err());
        }
    }

    #[test]
    fn damaged_files_never_crash_a_parser(edits in prop::collection::vec((any::<Index>(), "[ -~\né]{0,3}"), 1..12)) {
        let damaged = |text: &str| {
            let mut bytes = text.as_bytes().to_vec();
            for (at, new) in &edits {
                let at = at.index(bytes.len() - 1);
                bytes.splice(at..=at, new.bytes());
            }
            bytes
        };
        let whole = Topology::read(input(CABLES)).unwrap();
        let mut routes = Routes::new(&whole).unwrap();
        for text in TABLES {
            let _ = tables::read(input(&damaged(text)), &mut routes);
        }
        prop_assert!(routes.broken().iter().map(|broken| broken.pairs).sum::<u64>() <= 16 * 15);
        for text in [CABLES, DISCOVERY, PORT_LIST] {
            let _ = Topology::read(input(&damaged(text))).map(|topology| Routes::new(&topology).map(|routes| routes.broken()));
        }
        let _ = Order::read(input(&damaged(ORDER)), &routes);
        let _ = Log::read(input(&damaged(sample!("routing/stale-order/opensm.log"))));
        let _ = Scan::read(input(&damaged(ERRORS)), Some(input(&damaged(WARNINGS))));
        let _ = Names::read(input(&damaged("# spines\n0xb8599f0300c00010 \"top 1\"\n0x0c42a10300a00060 n6\n")));
    }

    #[test]
    fn the_histograms_follow_their_definition_for_any_tables_and_order(
        edits in prop::collection::vec((0..8usize, 1..25u16, 0..10u8), 0..60),
        slots in Just((0..19).map(|host| (host < 16).then_some(host)).collect::<Vec<_>>()).prop_shuffle(),
    ) {
        let topology = Topology::read(input(CABLES)).unwrap();
        let mut routes = Routes::new(&topology).unwrap();
        tables::read(input(TABLES[0]), &mut routes).unwrap();
        edits.into_iter().for_each(|(switch, lid, port)| routes.set(switch, lid, port));
        let counts = congestion::measure(&routes, &slots, 1);
        prop_assert_eq!([counts.total(), counts.stage()], model(&routes, &slots));
    }
}
