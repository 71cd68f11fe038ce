//! Finds the `ibv_context` of each device that a process has open. No library keeps a list of them.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use model::units::Time;
use procfs::process::MMPermissions;

use super::public::{Context, POST_SEND};
use super::search::Search;
use crate::memory::{Memory, file_name};

pub const MOST_CONTEXTS: usize = 256;
const MOST_DESCRIPTORS: usize = 65536;
/// After a search that has left a device without its context. The pause doubles each time.
const PAUSES: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(6 * 3600);
/// It is also at least this many times as long as that search took.
const PAUSE_PER_SEARCH_TIME: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Mlx5,
    Rxe,
}

#[derive(Default)]
pub struct Contexts {
    found: BTreeMap<u64, (Context, Provider)>,
    /// The names in `/dev/infiniband` of the devices that are open, by descriptor.
    open: BTreeMap<u32, String>,
    /// Where each provider has its code.
    code: Vec<(Range<u64>, Provider)>,
    search: Option<Search>,
    search_time: Duration,
    /// When a search that is worth repeating has ended, and the pause after it.
    retry: Option<Time>,
    pause: Duration,
}

impl Contexts {
    pub fn all(&self) -> impl Iterator<Item = &(Context, Provider)> {
        self.found.values()
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    pub fn lacks_one(&self) -> bool {
        self.found.len() < self.open.len()
    }

    /// Forgets the contexts that have been closed, and begins a search if one may be missing.
    /// `in_use` is the number of contexts that have QPs. Any other may be what a closed one has left in the heap.
    pub fn review(&mut self, memory: &Memory, now: Time, in_use: usize) -> io::Result<()> {
        let descriptors = descriptors(memory)?;
        let device_file = |target: &str| Some(target.strip_prefix("/dev/infiniband/")?.to_owned());
        let devices = descriptors.iter().filter_map(|(number, target)| Some((*number, device_file(target)?)));
        let open: BTreeMap<_, _> = devices.filter(|(_, file)| file.starts_with("uverbs")).collect();
        let known_before = self.found.len();
        self.found.retain(|address, (context, _)| {
            let is_open = descriptors.contains_key(&context.descriptor) && open.values().any(|it| *it == context.file);
            is_open && Context::read(memory, *address).as_ref() == Some(context)
        });
        let has_new_device = open.iter().any(|(number, file)| self.open.get(number) != Some(file));
        let may_be_reopened = self.found.len() < known_before && self.found.len() < open.len();
        self.open = open;
        if has_new_device || may_be_reopened {
            (self.retry, self.pause) = (Some(now), Duration::ZERO);
        }
        if in_use >= self.open.len() {
            (self.search, self.retry) = (None, None);
        } else if self.search.is_none() && self.retry.is_some_and(|time| time <= now) {
            self.begin_search(memory)?;
        }
        Ok(())
    }

    fn begin_search(&mut self, memory: &Memory) -> io::Result<()> {
        let mappings = memory.mappings()?;
        let code = mappings.iter().filter(|mapping| mapping.perms.contains(MMPermissions::EXECUTE));
        let of_providers = code.filter_map(|mapping| {
            // A wheel renames a library to `libmlx5-1a2b3c4d.so.1`.
            let provider = match file_name(mapping)?.split(['.', '-']).next()? {
                "libmlx5" => Provider::Mlx5,
                "librxe" => Provider::Rxe,
                _ => return None,
            };
            Some((mapping.address.0..mapping.address.1, provider))
        });
        self.code = of_providers.collect();
        self.search = Some(Search::new(&mappings, self.code.iter().map(|(range, _)| range.clone()).collect()));
        (self.retry, self.search_time) = (None, Duration::ZERO);
        Ok(())
    }

    /// A context is known by the pointers to its provider's functions.
    pub fn search_until(&mut self, memory: &Memory, now: Time, deadline: Instant) -> io::Result<()> {
        let Some(search) = &mut self.search else { return Ok(()) };
        let begun = Instant::now();
        search.advance(memory, deadline, |address, _| {
            let Some(context) = Context::read(memory, address.wrapping_sub(POST_SEND as u64)) else { return };
            let code = self.code.iter().find(|(range, _)| context.functions.iter().all(|it| range.contains(it)));
            let is_open = self.open.values().any(|file| *file == context.file);
            if let Some((_, provider)) = code.filter(|_| is_open && self.found.len() <= MOST_CONTEXTS) {
                self.found.insert(context.address, (context, *provider));
            }
        })?;
        self.search_time += begun.elapsed();
        if search.is_finished() {
            self.search = None;
            let least = (2 * self.pause).max(PAUSE_PER_SEARCH_TIME * self.search_time);
            self.pause = least.clamp(*PAUSES.start(), *PAUSES.end());
            self.retry = self.retry.or(self.lacks_one().then(|| now + self.pause));
        }
        Ok(())
    }
}

/// What each descriptor is open on.
fn descriptors(memory: &Memory) -> io::Result<BTreeMap<u32, String>> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", memory.thread()))?.flatten().take(MOST_DESCRIPTORS);
    let described = |entry: std::fs::DirEntry| {
        let target = std::fs::read_link(entry.path()).ok()?;
        Some((entry.file_name().to_str()?.parse().ok()?, target.to_string_lossy().into_owned()))
    };
    Ok(entries.filter_map(described).collect())
}
