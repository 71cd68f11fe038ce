//! One port's files. Most reads are a firmware command, and one that fails can write to the kernel log.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::watch::ports::counters::{self, DRIVER, ETHERNET, STANDARD};
use crate::watch::readings::PortReading;

/// How often to look for new counter files, and to read the counters of a port that stays down.
const SELDOM: Duration = Duration::from_secs(60);
/// A file that failed rests this long, and four times as long after each further failure.
const FIRST_REST: Duration = Duration::from_secs(15);
const LONGEST_REST: Duration = Duration::from_secs(24 * 3600);

pub struct Port {
    sysfs: PathBuf,
    device_dir: PathBuf,
    dir: PathBuf,
    counter_files: Vec<(&'static str, PathBuf)>,
    listed: Option<Instant>,
    failures: HashMap<PathBuf, Failure>,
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
    now: Instant,
    /// File names, by what is wrong with them.
    problems: BTreeMap<String, Vec<String>>,
}

impl Port {
    pub fn new(sysfs: &Path, device: &str, port: u32) -> Self {
        let device_dir = sysfs.join("class/infiniband").join(device);
        Self {
            sysfs: sysfs.to_owned(),
            dir: device_dir.join(format!("ports/{port}")),
            device_dir,
            counter_files: Vec::new(),
            listed: None,
            failures: HashMap::new(),
            last: PortReading { device: device.to_owned(), port, ..PortReading::default() },
        }
    }

    pub fn read(&mut self, now: Instant) -> PortReading {
        let mut pass = Pass { failures: &mut self.failures, now, problems: BTreeMap::new() };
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
        let last = &mut self.last;
        last.state = state;
        if due {
            last.link_layer = pass.value(&self.dir.join("link_layer"), |text| Some(text.to_owned()));
            self.counter_files = counter_files(&self.sysfs, &self.device_dir, last);
            self.listed = Some(now);
        }
        last.phys_state = pass.value(&self.dir.join("phys_state"), state_word);
        last.rate_gbps = pass.value(&self.dir.join("rate"), leading_number);
        // Virtual functions show a width of 0 and an unknown speed, and software devices have neither file.
        let pci = |file| text(&self.device_dir.join("device").join(file)).ok();
        last.pcie_width = pci("current_link_width").and_then(|text| text.parse().ok()).filter(|n| (1..=32).contains(n));
        last.pcie_speed_gts = pci("current_link_speed").and_then(|text| leading_number(&text));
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
                let (reason, rest) = match text(path).map(|text| (parse(&text), text)) {
                    Ok((Some(value), _)) => {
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

    fn counter(&mut self, name: &str, path: &Path) -> Option<(String, u64)> {
        // All ones is what a device that has left the bus answers.
        let value = self.value(path, |text| text.parse().ok().filter(|value| *value != u64::MAX))?;
        if counters::is_full(name, value) {
            self.note("stuck at the maximum until reset (`perfquery -R`)".into(), name);
        }
        Some((name.to_owned(), value))
    }

    fn note(&mut self, problem: String, name: &str) {
        self.problems.entry(problem).or_default().push(name.to_owned());
    }
}

/// The known counters that this port has, each from the first directory that holds it.
fn counter_files(sysfs: &Path, device_dir: &Path, port: &PortReading) -> Vec<(&'static str, PathBuf)> {
    let dir = device_dir.join(format!("ports/{}", port.port));
    let driver: Vec<_> = DRIVER.iter().map(|counter| counter.0).collect();
    let mut places = vec![
        (dir.join("counters"), STANDARD.iter().map(|counter| counter.0).collect()),
        (dir.join("hw_counters"), driver.clone()),
    ];
    if port.port == 1 {
        places.push((device_dir.join("hw_counters"), driver));
    }
    if port.link_layer.as_deref() == Some("Ethernet")
        && let Ok(interface) = text(&dir.join("gid_attrs/ndevs/0"))
    {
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

/// sysfs gives a whole value in one read.
fn text(path: &Path) -> std::io::Result<String> {
    let mut bytes = [0; 64];
    let length = File::open(path)?.read(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().to_owned())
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
