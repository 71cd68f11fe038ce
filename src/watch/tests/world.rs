//! A process's tree in memory: fixed files, and modelled queues that can move between two reads.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fake_vfs::{Counter, SendQueue, Transport, Ucx};
use rustix::io::Errno;

use sources::ucx::Tree;

#[derive(Default)]
pub struct World {
    pub files: BTreeMap<String, String>,
    pub queues: Vec<Modelled>,
    pub assertions: bool,
    /// Every file that was read, by its name alone, and every listing of an interface.
    pub reads: Vec<String>,
    pub listings: usize,
    /// How often the root was listed, which shows that the tree answers.
    pub pings: usize,
    /// How long each of those listings of an interface takes by the clock, and all have taken.
    pub listing_wait: Duration,
    pub waited: Duration,
    /// Called after each file is read.
    pub meanwhile: Option<Meanwhile>,
}

type Meanwhile = Box<dyn FnMut(&mut [Modelled]) + Send>;

pub struct Modelled {
    pub dir: String,
    pub number: u32,
    queue: SendQueue,
    /// The endpoint's object, whose address names the directory.
    memory: Box<[u16; 400]>,
}

impl Modelled {
    pub fn change<T>(&mut self, change: impl FnOnce(&mut SendQueue) -> T) -> T {
        use Counter::*;
        let outcome = change(&mut self.queue);
        for (at, counter) in
            [PrevSwPi, SigPi, HwCi, BbMax, Available, Unsignaled, Psn, AckedPsn].into_iter().enumerate()
        {
            self.memory[20 + 7 * at] = self.queue.counter(counter) as u16;
        }
        if self.queue.transport().is_mlx5() {
            self.memory[10..12].copy_from_slice(&[self.number as u16, 0]);
        }
        outcome
    }
}

impl World {
    /// Adds a queue, whose position is returned, on its transport's interface of a worker.
    pub fn add(&mut self, worker: u32, queue: SendQueue) -> usize {
        let transport = queue.transport();
        /// Addresses to name interfaces after, by worker and transport.
        static IFACES: [[u8; 4]; 4] = [[0; 4]; 4];
        let address = match transport {
            // A DCI's path stands in a snapshot, so it has to be the same in every run.
            Transport::DcMlx5 => 2,
            _ => std::ptr::from_ref(&IFACES[worker as usize][transport as usize]).addr(),
        };
        let iface = format!("uct/worker/{worker:#x}/iface/{address:#x}");
        let (mut memory, number) = (Box::new([0x7777; 400]), self.queues.last().map_or(0x100, |last| last.number + 1));
        for (word, pair) in memory.iter_mut().zip(address.to_ne_bytes().as_chunks().0) {
            *word = u16::from_ne_bytes(*pair);
        }
        let dir = match transport {
            Transport::DcMlx5 => format!("{iface}/dci/{number}"),
            _ => format!("{iface}/ep/{:p}", memory.as_ptr()),
        };
        self.files.insert(format!("{iface}/memory_domain"), "-> ../mlx5_0_0x55".into());
        self.queues.push(Modelled { dir, number, queue, memory });
        self.queues.last_mut().unwrap().change(|_| {});
        self.queues.len() - 1
    }

    fn ucx(&self) -> Ucx {
        Ucx { minor: 19, assertions: self.assertions }
    }

    fn content(&self, path: &str) -> Option<String> {
        if let Some(iface) = path.strip_suffix("/cq_available").filter(|_| !self.files.contains_key(path)) {
            let queues = self.queues.iter().filter(|queue| queue.dir.starts_with(iface));
            return Some(format!("{}\n", 4094 - queues.map(|queue| i32::from(queue.queue.outstanding())).sum::<i32>()))
                .filter(|_| !self.queues.is_empty());
        }
        self.files.get(path).cloned().or_else(|| {
            let (queue, name) = self
                .queues
                .iter()
                .find_map(|queue| Some((queue, path.strip_prefix(&queue.dir)?.strip_prefix('/')?)))?;
            let (_, content) = self.ucx().files(queue.queue.transport()).iter().find(|file| file.0 == name)?;
            Some(self.ucx().text(*content, &queue.queue, queue.number))
        })
    }
}

#[derive(Clone, Default)]
pub struct Shared(pub Arc<Mutex<World>>);

impl Tree for Shared {
    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>> {
        let mut world = self.0.lock().unwrap();
        if dir.parent().is_some_and(|parent| parent.ends_with("iface")) {
            world.listings += 1;
            world.waited = world.waited + world.listing_wait;
        }
        world.pings += usize::from(dir == Path::new(""));
        let prefix = if dir == Path::new("") { String::new() } else { format!("{}/", dir.display()) };
        let modelled = world.queues.iter().flat_map(|queue| match prefix.starts_with(&queue.dir) {
            true => world
                .ucx()
                .files(queue.queue.transport())
                .iter()
                .map(|file| format!("{}/{}", queue.dir, file.0))
                .collect(),
            false => vec![queue.dir.clone()],
        });
        let paths = world.files.keys().cloned().chain(modelled).chain(["ucs".to_owned()]);
        let names: BTreeSet<OsString> =
            paths.filter_map(|path| Some(path.strip_prefix(&prefix)?.split('/').next()?.into())).collect();
        if names.is_empty() { Err(Errno::NOENT.into()) } else { Ok(names.into_iter().collect()) }
    }

    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize> {
        let world = &mut *self.0.lock().unwrap();
        let content = world.content(file.to_str().unwrap());
        world.reads.push(file.file_name().unwrap().to_str().unwrap().to_owned());
        world.meanwhile.iter_mut().for_each(|meanwhile| meanwhile(&mut world.queues));
        content.ok_or(Errno::NOENT)?.as_bytes().read(into)
    }

    fn link(&mut self, link: &Path) -> io::Result<PathBuf> {
        let content = self.0.lock().unwrap().content(link.to_str().unwrap());
        Ok(content.as_deref().and_then(|content| content.strip_prefix("-> ")).ok_or(Errno::INVAL)?.into())
    }
}
