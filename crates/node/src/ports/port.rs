//! One port's files. Most reads are a firmware command, and one that fails can write to the kernel log.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::firmware::{TokenBucket, commands_to_read};
use super::text;
use model::port_counters::{self, DRIVER, ETHERNET, Role, STANDARD};
use model::readings::{Bond, PortReading};

/// How often to look for new counter files, and to read the counters of a port that stays down.
const SELDOM: Duration = Duration::from_secs(60);
/// How often to read the files that no verdict on a stall needs. Without them, a reading each second keeps to the
/// bound on firmware commands.
const DETAILS_EVERY: Duration = Duration::from_secs(5);
/// A file that failed rests this long, and four times as long after each further failure.
const FIRST_REST: Duration = Duration::from_secs(15);
const LONGEST_REST: Duration = Duration::from_secs(24 * 3600);
/// RoCE has two entries for each IP address of the port.
const MOST_ROCE_GIDS: usize = 32;

pub struct Port {
    sysfs: PathBuf,
    device_dir: PathBuf,
    dir: PathBuf,
    counter_files: Vec<(&'static str, PathBuf)>,
    /// The network interface of a RoCE port.
    interface: Option<String>,
    listed: Option<Instant>,
    failures: HashMap<PathBuf, Failure>,
    /// The text of the files that are read every `DETAILS_EVERY`, and since when it has been kept.
    details: HashMap<PathBuf, String>,
    details_since: Instant,
    commands: TokenBucket,
    last: PortReading,
}

struct Failure {
    reason: String,
    at: Instant,
    rest: Duration,
}

/// One reading in the making.
struct Pass<'a> {
    failures: &'a mut HashMap<PathBuf, Failure>,
    details: &'a mut HashMap<PathBuf, String>,
    commands: &'a mut TokenBucket,
    now: Instant,
    /// File names, by what is wrong with them.
    problems: BTreeMap<String, Vec<String>>,
}

impl Port {
    /// `blank` names the port.
    pub fn new(sysfs: &Path, blank: PortReading) -> Self {
        let device_dir = sysfs.join("class/infiniband").join(&blank.device);
        Self {
            sysfs: sysfs.to_owned(),
            dir: device_dir.join(format!("ports/{}", blank.port)),
            device_dir,
            counter_files: Vec::new(),
            interface: None,
            listed: None,
            failures: HashMap::new(),
            details: HashMap::new(),
            details_since: Instant::now(),
            commands: TokenBucket::full(Instant::now()),
            last: blank,
        }
    }

    /// How long the next reading has to wait, to keep to the bound on firmware commands.
    pub fn pause(&self, now: Instant) -> Duration {
        self.commands.wait(now)
    }

    pub fn read(&mut self, now: Instant) -> PortReading {
        if self.last.ignored {
            return self.last.clone();
        }
        let mut pass = Pass {
            failures: &mut self.failures,
            details: &mut self.details,
            commands: &mut self.commands,
            now,
            problems: BTreeMap::new(),
        };
        let state = pass.value(&self.dir.join("state"), state_word);
        // Nothing else is worth a rest of a day at the price of missing a link that drops.
        if let Some(failure) = pass.failures.get_mut(&self.dir.join("state")) {
            failure.rest = failure.rest.min(SELDOM);
        }
        let changed = state.is_some() && state != self.last.state;
        let due = changed || self.listed.is_none_or(|listed| now - listed >= SELDOM);
        if !due && state.as_deref() == Some("down") {
            return self.last.clone();
        }
        if changed {
            // Some files fail only while the link is down.
            pass.failures.clear();
        }
        if due || now - self.details_since >= DETAILS_EVERY {
            pass.details.clear();
            self.details_since = now;
        }
        let last = &mut self.last;
        last.state = state;
        // Virtual functions show a width of 0 and an unknown speed, and software devices have neither file.
        let pci = |file| text(&self.device_dir.join("device").join(file)).ok();
        let width = |file| pci(file)?.parse().ok().filter(|lanes| (1..=32).contains(lanes));
        let speed = |file| leading_number(&pci(file)?);
        if due {
            last.link_layer = pass.value(&self.dir.join("link_layer"), |text| Some(text.to_owned()));
            let is_roce = last.link_layer.as_deref() == Some("Ethernet");
            self.interface = is_roce.then(|| text(&self.dir.join("gid_attrs/ndevs/0")).ok()).flatten();
            self.counter_files = counter_files(&self.sysfs, &self.device_dir, last.port, self.interface.as_deref());
            (last.pcie_max_width, last.pcie_max_speed_gts) = (width("max_link_width"), speed("max_link_speed"));
            self.listed = Some(now);
            if last.is_up() == Some(true) {
                pass.read_addresses(&self.dir, last);
            }
        }
        last.phys_state = pass.value(&self.dir.join("phys_state"), state_word);
        let rate = pass.value(&self.dir.join("rate"), |text| Some((leading_number(text)?, link_mode(text))));
        (last.rate_gbps, last.link_mode) = rate.map_or((None, None), |(rate, mode)| (Some(rate), mode));
        (last.pcie_width, last.pcie_speed_gts) = (width("current_link_width"), speed("current_link_speed"));
        last.bond = self.interface.as_ref().and_then(|interface| bond(&self.sysfs, interface));
        last.counters = self.counter_files.iter().filter_map(|(name, path)| pass.counter(name, path)).collect();
        last.unreadable = pass.problems.iter().map(|(why, names)| format!("{}: {why}", names.join(", "))).collect();
        if self.counter_files.is_empty() {
            last.unreadable.push("counters: the device has none".into());
        }
        last.clone()
    }
}

impl Pass<'_> {
    fn value<T>(&mut self, path: &Path, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let earlier = self.failures.get(path);
        let reason = match earlier {
            Some(failure) if self.now - failure.at < failure.rest => failure.reason.clone(),
            _ => {
                let rest = earlier.map_or(FIRST_REST, |failure| (failure.rest * 4).min(LONGEST_REST));
                let (reason, rest) = match self.text(path).map(|text| (parse(&text), text)) {
                    Ok((Some(value), text)) => {
                        if is_detail(path) {
                            self.details.insert(path.to_owned(), text);
                        }
                        self.failures.remove(path);
                        return Some(value);
                    }
                    // No driver was asked, or it had nothing to complain of.
                    Ok((None, text)) if text.is_empty() => ("empty".into(), Duration::ZERO),
                    Err(error) if error.kind() == ErrorKind::NotFound => ("missing".into(), Duration::ZERO),
                    Ok((None, text)) => (format!("reads {text:?}"), rest.max(FIRST_REST)),
                    Err(error) => (error.to_string(), rest.max(FIRST_REST)),
                };
                self.failures.insert(path.to_owned(), Failure { reason: reason.clone(), at: self.now, rest });
                reason
            }
        };
        self.note(reason, &path.file_name().unwrap_or_default().to_string_lossy());
        None
    }

    fn text(&mut self, path: &Path) -> std::io::Result<String> {
        if let Some(kept) = self.details.get(path) {
            return Ok(kept.clone());
        }
        let text = text(path);
        // Not as of the reading's start: that is long ago if the device hung in between.
        self.commands.charge(self.now.max(Instant::now()), commands_to_read(path));
        text
    }

    /// A port that lacks these files has no fault: its QPs' peers only cannot name it.
    fn read_addresses(&mut self, dir: &Path, port: &mut PortReading) {
        let has_lid = port.is_infiniband();
        let mut read =
            |file: &str| Some(dir.join(file)).filter(|path| path.exists()).and_then(|path| self.text(&path).ok());
        if has_lid {
            let lid = read("lid").and_then(|text| u16::from_str_radix(text.strip_prefix("0x")?, 16).ok());
            port.lid = lid.filter(|lid| *lid != 0);
            port.lid_mask_count = read("lid_mask_count").and_then(|text| text.parse().ok()).unwrap_or(0);
        }
        let gids = (0..if has_lid { 1 } else { MOST_ROCE_GIDS }).filter_map(|index| read(&format!("gids/{index}")));
        // An entry that is not in use has no interface id.
        port.gids =
            gids.filter_map(|text| text.parse().ok()).filter(|gid: &Ipv6Addr| gid.to_bits() as u64 != 0).collect();
        port.gids.dedup();
    }

    fn counter(&mut self, name: &str, path: &Path) -> Option<(String, u64)> {
        // All ones is what a device that has left the bus answers.
        let value = self.value(path, |text| text.parse().ok().filter(|value| *value != u64::MAX))?;
        if port_counters::is_full(name, value) {
            self.note("stuck at the maximum until reset (`perfquery -R`)".into(), name);
        }
        Some((name.to_owned(), value))
    }

    fn note(&mut self, problem: String, name: &str) {
        self.problems.entry(problem).or_default().push(name.to_owned());
    }
}

fn is_detail(file: &Path) -> bool {
    let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    matches!(name, "phys_state" | "rate") || port_counters::role(name) == Some(Role::Shown)
}

/// The known counters that this port has, each from the first directory that holds it.
fn counter_files(sysfs: &Path, device_dir: &Path, port: u32, interface: Option<&str>) -> Vec<(&'static str, PathBuf)> {
    let dir = device_dir.join(format!("ports/{port}"));
    let driver: Vec<_> = DRIVER.iter().map(|counter| counter.0).collect();
    let mut places = vec![
        (dir.join("counters"), STANDARD.iter().map(|counter| counter.0).collect()),
        (dir.join("hw_counters"), driver.clone()),
    ];
    if port == 1 {
        places.push((device_dir.join("hw_counters"), driver));
    }
    if let Some(interface) = interface {
        let statistics = sysfs.join("class/net").join(interface).join("statistics");
        places.push((statistics, ETHERNET.iter().map(|counter| counter.0).collect()));
    }
    let mut files = BTreeMap::new();
    for (place, known) in places {
        let present = super::entries(&place);
        for name in known.into_iter().filter(|name| present.iter().any(|file| file == name)) {
            files.entry(name).or_insert_with(|| place.join(name));
        }
    }
    files.into_iter().collect()
}

/// The RDMA port of a bond stays active until its last member is down.
fn bond(sysfs: &Path, interface: &str) -> Option<Bond> {
    let interfaces = sysfs.join("class/net");
    let listed = text(&interfaces.join(interface).join("bonding/slaves")).ok()?;
    let members: Vec<_> = listed.split_whitespace().collect();
    let is_down = |member: &&&str| {
        text(&interfaces.join(member).join("bonding_slave/mii_status")).is_ok_and(|status| status != "up")
    };
    let down = members.iter().filter(is_down).map(|member| member.to_string()).collect();
    Some(Bond { name: interface.to_owned(), members: members.len() as u32, down })
}

/// `100 Gb/sec (4X EDR)` is `4X EDR`. Old kernels leave out `SDR`.
fn link_mode(rate: &str) -> Option<String> {
    let mode = rate.split_once('(')?.1.strip_suffix(')')?.trim();
    Some(if mode.ends_with('X') { format!("{mode} SDR") } else { mode.to_owned() })
}

/// `4: ACTIVE` is `active`.
fn state_word(text: &str) -> Option<String> {
    let word = text.rsplit(':').next()?.trim().to_lowercase();
    (word.starts_with(char::is_alphabetic) && !word.starts_with("n/a") && word != "unknown").then_some(word)
}

/// `100 Gb/sec (4X EDR)` is 100, and `16.0 GT/s PCIe` is 16.
fn leading_number(text: &str) -> Option<f64> {
    text.split(' ').next()?.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0)
}
