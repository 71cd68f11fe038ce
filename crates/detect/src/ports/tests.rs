//! Ports over time, from built readings.

use proptest::prelude::*;

use super::*;
use model::report::EventKind::{PortDown, PortErrors, PortFlapping, PortSlow, PortUp};

fn port(number: u32, state: &str, counters: &[(&str, u64)]) -> PortReading {
    PortReading {
        device: "mlx5_0".into(),
        port: number,
        state: Some(state.into()),
        rate_gbps: Some(if state == "active" { 200.0 } else { 10.0 }),
        pcie_width: Some(16),
        counters: counters.iter().map(|&(name, value)| (name.into(), value)).collect(),
        ..PortReading::default()
    }
}

fn up(counters: &[(&str, u64)]) -> PortReading {
    port(1, "active", counters)
}

#[derive(Default)]
struct Node {
    ports: Ports,
    settings: Settings,
    now: Time,
}

impl Node {
    fn with(settings: &str) -> Self {
        Self { settings: toml::from_str(settings).unwrap(), ..Self::default() }
    }

    /// Takes a reading a second after the last.
    fn sees(&mut self, readings: &[PortReading]) -> Vec<EventKind> {
        self.wait(1);
        self.ports.observe(self.now, readings, &self.settings).iter().map(|change| change.kind).collect()
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
    }

    fn findings(&self) -> Vec<String> {
        let findings = self.ports.report(self.now, &self.settings).1;
        findings.iter().map(|finding| format!("{}: {}", finding.status, finding.text)).collect()
    }

    fn growth(&self, counter: &str) -> u64 {
        self.ports.report(self.now, &self.settings).0[0].growth[counter]
    }

    fn evidence(&self) -> PortEvidence {
        self.ports.evidence("mlx5_0", None, Time(0))
    }
}

#[test]
fn an_old_total_is_not_news_and_a_reset_is_not_growth() {
    let mut node = Node::default();
    for total in [60_000, 60_002, 500, 503] {
        assert_eq!(node.sees(&[up(&[("symbol_error", total)])]), []);
    }
    assert_eq!((node.growth("symbol_error"), node.findings().len()), (5, 0));
}

#[test]
fn errors_past_the_limit_are_told_once_and_count_for_one_window() {
    let mut node = Node::with("max_errors = 5\nwindow = '1m'");
    let events = [0, 5, 6, 9].map(|total| node.sees(&[up(&[("port_rcv_errors", total)])]));
    assert_eq!(events, [vec![], vec![], vec![PortErrors], vec![]]);
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 gathered 9 physical errors within 60 s (port_rcv_errors)"]);
    assert!(node.evidence().errors);
    node.wait(60);
    assert!(node.findings().is_empty());
}

#[test]
fn errors_shortly_before_a_stall_was_noticed_explain_it_and_older_ones_are_only_named() {
    let mut node = Node::default();
    for second in 0..40 {
        node.sees(&[up(&[("symbol_error", second.min(1) * 412)])]);
    }
    let [soon, late] = [10_000, 30_000].map(|since| node.ports.evidence("mlx5_0", None, Time(since)));
    assert_eq!((soon.errors, late.errors), (true, false));
    assert_eq!(late.detail, "mlx5_0:1 is up, has the fault \"errors\"");
}

#[test]
fn data_counters_alone_show_traffic() {
    let mut node = Node::default();
    node.sees(&[up(&[("port_xmit_data", 7)])]);
    node.sees(&[up(&[("port_xmit_data", 7 + 10_240)])]);
    assert_eq!(node.ports.packets("mlx5_0"), Some(10));
}

#[test]
fn congestion_is_shown_and_is_no_error() {
    let mut node = Node::default();
    node.sees(&[up(&[("port_xmit_wait", 0)])]);
    assert_eq!(node.sees(&[up(&[("port_xmit_wait", 1 << 30)])]), []);
    assert_eq!((node.growth("port_xmit_wait"), node.evidence().errors, node.findings().len()), (1 << 30, false, 0));
}

#[test]
fn a_second_port_without_a_cable_is_no_fault_and_no_cause() {
    let mut node = Node::default();
    let idle = [("link_downed", 0), ("port_rcv_packets", 0)];
    assert_eq!(node.sees(&[up(&[]), port(2, "down", &idle)]), []);
    let said = node.evidence();
    assert_eq!((said.down, said.partly_down, node.findings().len()), (false, false, 0));
    assert_eq!(node.sees(&[port(1, "down", &[]), port(2, "down", &idle)]), [PortDown]);
    assert!(node.evidence().down);
}

#[test]
fn of_two_cabled_ports_one_that_is_down_is_blamed_only_for_its_own_qps() {
    let mut node = Node::default();
    node.sees(&[up(&[]), port(2, "down", &[("link_downed", 1)])]);
    let said = [None, Some(1), Some(2)].map(|port| node.ports.evidence("mlx5_0", port, Time(0)));
    assert_eq!(said.map(|said| (said.down, said.partly_down)), [(false, true), (false, false), (true, false)]);
}

#[test]
fn a_port_that_was_up_since_boot_is_a_fault_at_first_sight_unless_ignored() {
    let dead = [port(1, "init", &[("port_rcv_packets", 7)])];
    let (mut node, mut tolerant) = (Node::default(), Node::with("ignore = ['mlx5_0:1']"));
    assert_eq!((node.sees(&dead), tolerant.sees(&dead)), (vec![PortDown], vec![]));
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 is down: it waits for a subnet manager (init)"]);
    assert!(tolerant.findings().is_empty() && tolerant.evidence().down);
}

#[test]
fn a_required_port_is_critical_when_down_or_missing() {
    let mut node = Node::with("required = ['MLX5_0:1']");
    assert!(node.findings().is_empty());
    assert_eq!((node.sees(&[]), node.sees(&[])), (vec![PortDown], vec![]));
    assert_eq!(node.findings(), ["critical: port MLX5_0:1 is required, and the node has no such port"]);
    assert_eq!(node.sees(&[port(1, "down", &[])]), []);
    assert_eq!(node.findings(), ["critical: port mlx5_0:1 is down"]);
    assert_eq!(node.sees(&[up(&[])]), [PortUp]);
    assert!(node.findings().is_empty());
}

#[test]
fn a_port_name_that_is_not_one_is_refused_with_the_form() {
    for name in ["mlx5_0", "mlx5_0:0", "mlx5_0/1", ":1", "mlx5_0:1,mlx5_1:1", "mlx5_*:1"] {
        let error = toml::from_str::<Settings>(&format!("required = ['{name}']")).unwrap_err();
        assert!(error.to_string().contains("write device and number"), "{name}");
    }
}

#[test]
fn a_device_that_vanishes_is_down_until_it_is_forgotten() {
    let mut node = Node::default();
    node.sees(&[up(&[])]);
    assert_eq!(node.sees(&[]), [PortDown]);
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 is down: its device is gone"]);
    node.wait(600);
    assert_eq!((node.sees(&[]), node.findings()), (vec![], vec![]));
}

#[test]
fn falls_that_the_counter_never_counted_hide_no_later_drops() {
    let mut node = Node::default();
    for state in ["active", "init", "active", "init", "active", "init", "active", "active"] {
        node.sees(&[port(1, state, &[("link_downed", 0)])]);
    }
    node.wait(3600);
    (0..4).for_each(|drops| _ = node.sees(&[up(&[("link_downed", drops)])]));
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 flaps: 3 drops within 10 min"]);
}

#[test]
fn each_drop_counts_once_whether_the_state_or_the_counter_shows_it() {
    let mut node = Node::default();
    let readings = [("active", 7), ("down", 7), ("active", 8), ("active", 9), ("active", 10), ("active", 11)];
    let events = readings.map(|(state, drops)| node.sees(&[port(1, state, &[("link_downed", drops)])]));
    let bounce = vec![PortDown, PortUp];
    assert_eq!(events, [vec![], vec![PortDown], vec![PortUp], bounce, vec![PortDown, PortUp, PortFlapping], vec![]]);
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 flaps: 4 drops within 10 min"]);
}

#[test]
fn a_port_is_slow_below_its_best_or_the_sites_minimum() {
    let mut node = Node::default();
    node.sees(&[up(&[])]);
    assert_eq!(node.sees(&[PortReading { rate_gbps: None, pcie_width: None, ..up(&[]) }]), []);
    assert_eq!(node.sees(&[PortReading { rate_gbps: Some(50.0), pcie_width: Some(8), ..up(&[]) }]), [PortSlow]);
    assert_eq!(node.findings(), ["warning: port mlx5_0:1 is slow: 50 Gb/s instead of 200, PCIe x8 instead of x16"]);
    assert_eq!(Node::with("min_rate_gbps = 400").sees(&[up(&[])]), [PortSlow]);
}

#[test]
fn a_device_that_stays_silent_is_unknown_and_not_down() {
    let mut node = Node::default();
    node.sees(&[up(&[])]);
    let silent = PortReading { device: "mlx5_0".into(), port: 1, silent: true, ..PortReading::default() };
    assert_eq!((node.sees(&[silent]), node.findings()), (vec![], vec![]));
    node.wait(10);
    assert_eq!(node.findings(), ["unknown: port mlx5_0:1 cannot be read: its device does not answer"]);
    assert!(!node.evidence().down);
}

#[test]
fn retries_are_blamed_only_while_they_keep_coming_and_little_else_does() {
    let blamed = |retries: fn(u64) -> u64, packets_a_second: u64| {
        let mut node = Node::default();
        for second in 0..20 {
            let (retries, received) = (retries(second), second * packets_a_second);
            node.sees(&[up(&[("local_ack_timeout_err", retries), ("port_rcv_packets", received)])]);
        }
        node.evidence().retransmitting
    };
    assert!(blamed(|second| second, 2));
    assert!(blamed(|second| second / 4, 0));
    assert!(!blamed(|second| second, 5000));
    assert!(!blamed(|second| second.min(5), 0));
    assert!(!blamed(|second| second / 19 * 100, 0));
}

#[test]
fn packets_are_counted_while_watched_and_not_by_a_full_counter() {
    let mut node = Node::default();
    let packets = [100, 150, u32::MAX.into()].map(|total| {
        node.sees(&[up(&[("port_xmit_packets", total), ("port_rcv_packets", total)]), port(2, "down", &[])]);
        node.ports.packets("mlx5_0")
    });
    assert_eq!(packets, [Some(0), Some(100), None]);
}

#[test]
fn a_device_that_has_left_is_down_only_for_a_process_that_holds_it_and_not_if_it_has_moved() {
    let mut node = Node::default();
    let is_down_for = |node: &Node, held: &str| node.ports.evidence_for(&[held.into()], "mlx5_0", None, Time(0)).down;
    node.sees(&[up(&[])]);
    node.sees(&[]);
    assert_eq!(["mlx5_0", "uverbs0 (deleted)", "mlx5_1"].map(|held| is_down_for(&node, held)), [true, true, false]);
    node.sees(&[PortReading { device: "mlx5_0".into(), port: 1, absence: Some(Absence::Moved), ..Default::default() }]);
    assert_eq!((is_down_for(&node, "mlx5_0"), node.findings()), (false, vec![]));
}

#[test]
fn a_virtual_function_that_leaves_is_no_fault_of_the_node() {
    let mut node = Node::default();
    let mut function = up(&[]);
    function.adapter.is_virtual = true;
    assert_eq!((node.sees(&[function]), node.sees(&[]), node.findings()), (vec![], vec![], vec![]));
}

#[test]
fn a_port_that_is_not_up_yet_just_after_the_boot_is_unknown_and_raises_nothing() {
    let mut node = Node::default();
    assert_eq!(node.sees(&[PortReading { booting: true, ..port(1, "init", &[]) }]), []);
    let waiting = "port mlx5_0:1 is down: it waits for a subnet manager (init)";
    assert_eq!(node.findings(), [format!("unknown: {waiting}, but the node has only just booted")]);
    assert_eq!(node.sees(&[port(1, "init", &[])]), [PortDown]);
    assert_eq!(node.findings(), [format!("warning: {waiting}")]);
}

#[test]
fn one_link_integrity_error_warns_and_drains_nothing() {
    let mut node = Node::default();
    let events = [3, 4].map(|total| node.sees(&[up(&[("local_link_integrity_errors", total)])]));
    assert_eq!(events, [vec![], vec![PortErrors]]);
    assert!(node.ports.grounds_to_drain(node.now, &node.settings).is_empty());
}

#[test]
fn a_device_with_an_ignored_port_says_nothing_of_traffic() {
    let mut node = Node::with("ignore = ['mlx5_0:2']");
    let ignored = PortReading { device: "mlx5_0".into(), port: 2, ignored: true, ..PortReading::default() };
    node.sees(&[up(&[("port_xmit_data", 7)]), ignored]);
    assert_eq!((node.ports.packets("mlx5_0"), node.findings()), (None, vec![]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn down_and_up_events_alternate_and_agree_with_the_report(steps in prop::collection::vec((0..4u8, any::<u64>()), 1..60)) {
        let (mut node, mut down) = (Node::default(), false);
        for (state, total) in steps {
            let counters = [("link_downed", total % 4), ("symbol_error", total), ("port_rcv_errors", total)];
            let reading = match state {
                0 => None,
                1 => Some(port(1, "down", &counters)),
                2 => Some(PortReading { state: None, ..up(&counters) }),
                _ => Some(up(&counters)),
            };
            for kind in node.sees(reading.as_slice()).into_iter().filter(|kind| [PortDown, PortUp].contains(kind)) {
                prop_assert_eq!(kind == PortDown, !down);
                down = !down;
            }
            let reported = node.ports.report(node.now, &node.settings).0;
            prop_assert_eq!(reported.iter().any(|port| port.faults.contains(&PortFault::Down)), down);
        }
    }
}
