//! Reading ports from built and captured sysfs trees.

use std::fs;
use std::os::unix::fs::symlink;

use super::port::Port;
use super::*;
use detect::ports::{Ports, Settings};
use model::report::Status;
use model::units::Time;

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    /// A healthy InfiniBand adapter, `mlx5_0`.
    fn new() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        sysfs.add("mlx5_0");
        sysfs
    }

    fn add(&self, device: &str) {
        for (file, text) in [
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/phys_state", "5: LinkUp"),
            ("ports/1/link_layer", "InfiniBand"),
            ("ports/1/rate", "200 Gb/sec (4X HDR)"),
            ("ports/1/counters/symbol_error", "3"),
            ("ports/1/counters/port_rcv_errors", "4"),
            ("ports/1/counters/port_xmit_wait", "900"),
            ("ports/1/hw_counters/local_ack_timeout_err", "5"),
            ("ports/1/hw_counters/lifespan", "12"),
            ("device/current_link_width", "16"),
            ("device/current_link_speed", "16.0 GT/s PCIe"),
        ] {
            self.set(&format!("{device}/{file}"), text);
        }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join("class/infiniband").join(file)
    }

    fn set(&self, file: &str, text: &str) {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        fs::write(path, format!("{text}\n")).unwrap();
    }

    /// Makes reads of the file fail with EINVAL, as they do on the loopback interface's speed.
    fn spoil(&self, file: &str) {
        fs::remove_file(self.path(file)).unwrap();
        symlink("/sys/class/net/lo/speed", self.path(file)).unwrap();
    }

    fn port(&self) -> Port {
        Port::new(self.0.path(), blank("mlx5_0"))
    }

    fn read(&self) -> PortReading {
        self.port().read(Instant::now())
    }
}

fn blank(device: &str) -> PortReading {
    PortReading { device: device.into(), port: 1, ..PortReading::default() }
}

fn reader_of(sysfs: &Path) -> PortReader {
    PortReader::new(Setup::new(sysfs, &sysfs.join("state"), &Settings::default()).writing_the_record())
}

fn names(reading: &PortReading) -> Vec<&str> {
    reading.counters.keys().map(String::as_str).collect()
}

#[test]
fn a_healthy_port_gives_its_state_speeds_and_known_counters() {
    let counters = [("symbol_error", 3), ("port_rcv_errors", 4), ("port_xmit_wait", 900), ("local_ack_timeout_err", 5)];
    let expected = PortReading {
        device: "mlx5_0".into(),
        port: 1,
        state: Some("active".into()),
        phys_state: Some("linkup".into()),
        link_layer: Some("InfiniBand".into()),
        rate_gbps: Some(200.0),
        pcie_width: Some(16),
        pcie_speed_gts: Some(16.0),
        counters: counters.map(|(name, value)| (name.into(), value)).into(),
        link_mode: Some("4X HDR".into()),
        ..PortReading::default()
    };
    let reading = Sysfs::new().read();
    assert_eq!(reading, expected);

    assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&reading).unwrap()), Ok(expected));
}

#[test]
fn counters_without_a_management_agent_cost_only_themselves() {
    let sysfs = Sysfs::new();
    sysfs.set("mlx5_0/ports/1/counters/symbol_error", "N/A (no PMA)");
    sysfs.set("mlx5_0/ports/1/counters/port_xmit_wait", "N/A (no PMA)");
    let reading = sysfs.read();
    assert_eq!(names(&reading), ["local_ack_timeout_err", "port_rcv_errors"]);
    assert_eq!(reading.unreadable, ["port_xmit_wait, symbol_error: reads \"N/A (no PMA)\""]);
}

#[test]
fn a_file_that_fails_is_asked_again_ever_more_seldom() {
    const FILE: &str = "mlx5_0/ports/1/counters/symbol_error";
    let (sysfs, start) = (Sysfs::new(), Instant::now());
    let mut port = sysfs.port();
    let mut read = |seconds| port.read(start + Duration::from_secs(seconds));
    sysfs.spoil(FILE);
    assert!(read(0).unreadable[0].starts_with("symbol_error: Invalid argument"));
    assert_eq!(read(15).unreadable.len(), 1);
    // Were it read now, it would show.
    sysfs.set(FILE, "8");
    assert!((16..75).all(|seconds| !read(seconds).counters.contains_key("symbol_error")));
    let mended = read(75);
    assert_eq!((mended.counters["symbol_error"], mended.unreadable.len()), (8, 0));
}

#[test]
fn a_device_without_counters_still_has_a_state_and_efa_has_them_on_the_device() {
    let sysfs = Sysfs::new();
    fs::remove_dir_all(sysfs.path("mlx5_0/ports/1/counters")).unwrap();
    fs::remove_dir_all(sysfs.path("mlx5_0/ports/1/hw_counters")).unwrap();
    let reading = sysfs.read();
    assert_eq!((reading.is_up(), reading.counters.len()), (Some(true), 0));
    assert_eq!(reading.unreadable, ["counters: the device has none"]);
    sysfs.set("mlx5_0/hw_counters/tx_pkts", "9");
    assert_eq!(names(&sysfs.read()), ["tx_pkts"]);
}

#[test]
fn an_unreadable_rate_and_a_virtual_functions_pcie_link_are_null() {
    let sysfs = Sysfs::new();
    sysfs.spoil("mlx5_0/ports/1/rate");
    sysfs.set("mlx5_0/device/current_link_width", "0");
    sysfs.set("mlx5_0/device/current_link_speed", "Unknown");
    let reading = sysfs.read();
    assert_eq!((reading.rate_gbps, reading.pcie_width, reading.pcie_speed_gts), (None, None, None));
    assert_eq!((reading.is_up(), reading.counters.len(), reading.unreadable.len()), (Some(true), 4, 1));
}

#[test]
fn a_counter_at_its_maximum_is_named_as_blind() {
    let sysfs = Sysfs::new();
    sysfs.set("mlx5_0/ports/1/counters/symbol_error", "65535");
    assert_eq!(sysfs.read().unreadable, ["symbol_error: stuck at the maximum until reset (`perfquery -R`)"]);
}

#[test]
fn a_roce_port_has_the_crc_errors_of_its_network_interface() {
    let sysfs = Sysfs::new();
    sysfs.set("mlx5_0/ports/1/link_layer", "Ethernet");
    sysfs.set("mlx5_0/ports/1/gid_attrs/ndevs/0", "eth2");
    sysfs.set("../net/eth2/statistics/rx_crc_errors", "100");
    assert_eq!(sysfs.read().counters["rx_crc_errors"], 100);
}

#[test]
fn of_a_port_that_stays_down_only_the_state_is_read() {
    let sysfs = Sysfs::new();
    sysfs.set("mlx5_0/ports/1/state", "1: DOWN");
    let (mut port, now) = (sysfs.port(), Instant::now());
    port.read(now);
    sysfs.set("mlx5_0/ports/1/counters/symbol_error", "50");
    assert_eq!(port.read(now).counters["symbol_error"], 3);
    sysfs.set("mlx5_0/ports/1/state", "4: ACTIVE");
    assert_eq!(port.read(now).counters["symbol_error"], 50);
}

#[test]
fn a_hung_device_is_silent_delays_no_other_and_is_read_again_when_it_answers() {
    let sysfs = Sysfs::new();
    sysfs.add("mlx5_1");
    let (state, pipe) = (sysfs.path("mlx5_0/ports/1/state"), sysfs.0.path().join("pipe"));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    fs::remove_file(&state).unwrap();
    symlink(&pipe, &state).unwrap();

    let mut reader = reader_of(sysfs.0.path());
    let mut until = |silent: [bool; 2]| {
        let found = (0..900).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            reader.read().iter().map(|port| port.silent).eq(silent)
        });
        assert!(found, "the ports were never {silent:?}");
    };
    until([true, false]);
    until([true, false]);
    let firmware = fs::OpenOptions::new().write(true).open(&pipe).unwrap();
    sysfs.set("mlx5_0/ports/1/state", "4: ACTIVE");
    drop(firmware);
    until([false, false]);
}

/// With every counter that is read of a ConnectX-6.
fn sysfs_with_all_counters() -> Sysfs {
    let sysfs = Sysfs::new();
    for (name, ..) in port_counters::STANDARD {
        sysfs.set(&format!("mlx5_0/ports/1/counters/{name}"), "0");
    }
    for (name, _) in port_counters::DRIVER.iter().take_while(|counter| counter.0 != "completer_retry_err") {
        sysfs.set(&format!("mlx5_0/ports/1/hw_counters/{name}"), "0");
    }
    sysfs
}

#[test]
fn a_reading_each_second_never_waits_for_firmware_commands_and_has_the_rate_within_five() {
    let sysfs = sysfs_with_all_counters();
    let mut port = sysfs.port();
    // Ahead of the real clock, however slowly the test runs.
    let start = Instant::now() + Duration::from_secs(3600);
    for second in 0..100 {
        let now = start + Duration::from_secs(second);
        assert_eq!(port.pause(now), Duration::ZERO);
        sysfs.set("mlx5_0/ports/1/rate", &format!("{} Gb/sec (4X HDR)", 100 + second));
        sysfs.set("mlx5_0/ports/1/hw_counters/local_ack_timeout_err", &second.to_string());
        let reading = port.read(now);
        assert_eq!((reading.counters.len(), reading.counters["local_ack_timeout_err"]), (26, second));
        assert_eq!(reading.rate_gbps, Some((100 + second / 5 * 5) as f64));
    }
}

#[test]
fn readings_without_a_pause_keep_to_the_bound_on_firmware_commands() {
    use rustix::fs::inotify;

    let sysfs = sysfs_with_all_counters();
    let opens = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    let watch = |directory| inotify::add_watch(&opens, sysfs.path(directory), inotify::WatchFlags::OPEN).unwrap();
    let commands_in = BTreeMap::from([
        (watch("mlx5_0/ports/1"), 7),
        (watch("mlx5_0/ports/1/counters"), 1),
        (watch("mlx5_0/ports/1/hw_counters"), 3),
    ]);

    let started = Instant::now();
    let mut reader = reader_of(sysfs.0.path());
    // A machine that stands still for a second makes the device silent for a while.
    std::iter::repeat_with(|| reader.read()).filter(|ports| !ports[0].silent).take(8).for_each(drop);
    let allowed = 100 + 73 + started.elapsed().as_millis() / 20;

    let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(&opens, &mut buffer);
    let mut commands = 0;
    while let Ok(event) = events.next() {
        let is_file = !event.events().contains(inotify::ReadFlags::ISDIR);
        if is_file && event.file_name() != Some(c"link_layer") {
            commands += commands_in[&event.wd()];
        }
    }
    assert!((73 + 7 * 32..=allowed).contains(&commands), "{commands} of {allowed}");
}

#[test]
fn a_node_without_rdma_has_no_ports() {
    assert_eq!(reader_of(tempfile::tempdir().unwrap().path()).read(), []);
}

/// The ports after ten seconds in which the counters rose evenly from a run's first capture to its last.
fn replay(run: &str) -> Ports {
    let [first, last] = [1, 3].map(|number| {
        let sysfs = Sysfs(tempfile::tempdir().unwrap());
        let capture =
            fs::read_to_string(format!("{}/../../tests/data/ports/{run}-{number}.tsv", env!("CARGO_MANIFEST_DIR")));
        for (file, text) in capture.unwrap().lines().filter_map(|line| line.split_once('\t')) {
            sysfs.set(file, text.trim_end_matches("\\n"));
        }
        Port::new(sysfs.0.path(), blank("rxe0")).read(Instant::now())
    });
    assert!(last.unreadable.is_empty(), "{last:?}");
    let mut ports = Ports::default();
    for second in 0..=10 {
        let mut reading = first.clone();
        reading.counters.iter_mut().for_each(|(name, value)| *value += (last.counters[name] - *value) * second / 10);
        ports.observe(Time(second * 1000), &[reading], &Settings::default());
    }
    ports
}

#[test]
fn captured_soft_roce_ports_testify_to_what_happened() {
    for (run, down, retransmitting, not_ready, sending) in [
        ("conda-stream-64k", false, false, false, true),
        ("debian-stream-64k", false, false, false, true),
        ("debian-stream-small", false, false, false, true),
        ("conda-perftest-64k", false, false, false, true),
        ("conda-drop-default-timeout", false, true, false, true),
        ("debian-drop-many", false, false, false, false),
        ("debian-recv-stopped-nofc", false, false, true, true),
        ("debian-link-down", true, false, false, false),
        ("conda-peer-link-down", true, false, false, false),
    ] {
        let ports = replay(run);
        let said = ports.evidence("rxe0", None, Time(0));
        assert_eq!(
            (said.down, said.retransmitting, said.receiver_not_ready, said.sending, said.errors),
            (down, retransmitting, not_ready, Some(sending), false),
            "{run}: {}",
            said.detail
        );
        let worst = ports.report(Time(10_000), &Settings::default()).1.iter().map(|finding| finding.status).max();
        assert_eq!(worst, down.then_some(Status::Warning), "{run}");
    }
}
