//! A user's reader: reads that user's trees, and notices those that do not answer.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::protocol::{Reply, Request};
use super::slurm_step;
use super::wire::{Outbox, Wire};
use crate::watch::{Input, Order};
use model::evidence::{Evidence, ProcId};
use model::observation::Trouble;
use model::report::TreeAccess;
use node::discovery::{Address, InMemory, is_exiting};
use sources::ucx::{Files, Session, Tree, trouble};
use sources::{CombinedReader, ReadRequest, ReadResult, Reader, Wanted, verbs};
use sys::pool::{PATIENCE, Pool, lock};
use sys::thread_cpu_time;

/// A tree is silent when one request has taken this long, or one read `SLOWEST_READ`.
const SLOWEST_ANSWER: Duration = Duration::from_millis(1750);
const SLOWEST_READ: Duration = Duration::from_secs(4);
const SLOWEST_EXIT: Duration = Duration::from_secs(30);
/// All the trees of one reader together.
const MOST_QUEUES: usize = 1 << 20;

struct Target {
    address: Address,
    /// Taken by the thread that reads it.
    reader: Mutex<Option<Reader>>,
    flight: Arc<Mutex<Flight>>,
}

#[derive(Default)]
struct Flight {
    /// When the read under way began, and its latest request.
    began: Option<(Instant, Instant)>,
    told_silent: bool,
    queues: usize,
    /// What the last answer cost to send, which the next one is charged with.
    sending: Duration,
}

pub fn serve(mut wire: Wire) -> anyhow::Result<()> {
    let pool = Pool::default();
    let mut targets: HashMap<ProcId, Arc<Target>> = HashMap::new();
    let (mut timeout, mut busy_since) = (None, Instant::now());
    loop {
        let requests = wire.receive(timeout)?;
        if timeout.is_none() {
            busy_since = Instant::now();
        }
        for request in requests {
            match request {
                Request::Open(id, address) => {
                    _ = targets
                        .insert(id, Arc::new(Target { address, reader: Mutex::default(), flight: Arc::default() }))
                }
                Request::Close(id) => _ = targets.remove(&id),
                Request::Order(Order::Read(id, request)) => {
                    let Some(target) = targets.get(&id).cloned() else { continue };
                    let may_list = request.wanted == Wanted::Listing || lock(&target.flight).queues == 0;
                    let queues = || targets.values().map(|target| lock(&target.flight).queues).sum::<usize>();
                    let crowded = may_list && queues() > MOST_QUEUES;
                    let (outbox, others) = (wire.outbox.clone(), pool.clone());
                    pool.submit(move || target.read(id, &request, crowded, &outbox, &others));
                }
                Request::Order(_) | Request::Search(_) => {}
            }
        }
        // What was held for the sake of a read that has turned out slow.
        wire.outbox.flush();
        let waiting = pool.tend();
        let in_flight = targets.iter().filter(|(id, target)| target.watch_over(**id, &wire.outbox)).count() > 0;
        timeout = (waiting || in_flight).then_some(if waiting { PATIENCE } else { 3 * PATIENCE });
        if timeout.is_some() {
            wire.outbox.beat(busy_since);
        }
    }
}

impl Target {
    fn read(&self, id: ProcId, request: &ReadRequest, crowded: bool, outbox: &Outbox, others: &Pool) {
        let begun = thread_cpu_time();
        lock(&self.flight).began = Some((Instant::now(), Instant::now()));
        let reader = lock(&self.reader).take();
        let (result, queues) = match reader.map_or_else(|| self.open(), Ok) {
            Ok(_) if crowded => {
                let why = format!("its user's processes are beyond the limit of {MOST_QUEUES} queues");
                (ReadResult::Failed(Trouble::Refused(why)), 0)
            }
            Ok(mut reader) => match reader.read(request) {
                failed @ ReadResult::Failed(_) => (failed, 0),
                result => (result, lock(&self.reader).insert(reader).queue_count()),
            },
            Err(error) => (ReadResult::Failed(trouble(&error)), 0),
        };
        // Under the lock, so that word of its silence cannot follow its answer.
        let (mut flight, before) = (lock(&self.flight), thread_cpu_time());
        outbox.hold(&Reply::Input(Input::Read(id, result), before.saturating_sub(begun) + flight.sending));
        if !others.has_waiting_work() {
            outbox.flush();
        }
        *flight = Flight { queues, sending: thread_cpu_time().saturating_sub(before), ..Flight::default() };
    }

    fn open(&self) -> io::Result<Reader> {
        let Address { source, pid, in_memory: InMemory { verbs, beside_ucx, peers }, .. } = self.address;
        let Some(pid) = pid.filter(|_| verbs || peers) else { return Ok(Reader::Ucx(Box::new(self.open_tree()?))) };
        let tree = (source != TreeAccess::Verbs).then(|| self.open_tree()).transpose()?;
        let verbs = verbs.then(|| verbs::Session::new(pid, beside_ucx));
        Ok(Reader::Combined(Box::new(CombinedReader::new(pid, tree, verbs, peers))))
    }

    fn open_tree(&self) -> io::Result<Session> {
        let address = &self.address;
        if is_behind_closed_process(address) {
            return Err(io::Error::other(
                "its tree is in a private mount namespace, and the process is closed to its own user (not dumpable): \
                 start it without setuid or file capabilities, or in the node's mount namespace",
            ));
        }
        if address.source == TreeAccess::Mount && !slurm_step::may_wait_for(address.pid) {
            return Err(io::Error::other(slurm_step::REFUSAL));
        }
        let tree = match (address.source, address.pid) {
            (TreeAccess::Bridge, Some(pid)) => crate::bridge::connect(pid)?,
            (source, _) => Box::new(Files::new(PathBuf::from(&address.root), source == TreeAccess::Mount)),
        };
        Ok(Session::new(Box::new(Clocked(tree, self.flight.clone())), address.pid, Instant::now))
    }

    /// Tells of a silence, once. Says whether there is a read to watch over.
    fn watch_over(&self, id: ProcId, outbox: &Outbox) -> bool {
        let mut flight = lock(&self.flight);
        let Some((read, request)) = flight.began.filter(|_| !flight.told_silent) else { return false };
        let exits = || read.elapsed() < SLOWEST_EXIT && self.address.pid.is_some_and(is_exiting);
        if (request.elapsed() >= SLOWEST_ANSWER || read.elapsed() >= SLOWEST_READ) && !exits() {
            flight.told_silent = true;
            outbox.send(&Reply::Input(Input::Evidence(Evidence::Silent(id)), Duration::ZERO));
        }
        true
    }
}

/// Another namespace is reached through the process's `root` link. Reading the link touches no file system.
fn is_behind_closed_process(address: &Address) -> bool {
    let root = Path::new(&address.root);
    let link = root.ancestors().filter(|link| link.starts_with("/proc") && link.ends_with("root")).last();
    link.is_some_and(|link| {
        std::fs::read_link(link).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    })
}

/// A tree that notes when each request is made.
struct Clocked(Box<dyn Tree>, Arc<Mutex<Flight>>);

impl Clocked {
    fn tree(&mut self) -> &mut dyn Tree {
        if let Some((_, request)) = &mut lock(&self.1).began {
            *request = Instant::now();
        }
        self.0.as_mut()
    }
}

impl Tree for Clocked {
    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.tree().list(dir)
    }

    fn list_many(&mut self, dir: &Path, each: &mut dyn FnMut(&OsStr)) -> io::Result<()> {
        self.tree().list_many(dir, each)
    }

    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize> {
        self.tree().read(file, into)
    }

    fn link(&mut self, link: &Path) -> io::Result<PathBuf> {
        self.tree().link(link)
    }

    fn grandchildren(&mut self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        self.tree().grandchildren(dir)
    }

    fn ping(&mut self) -> io::Result<()> {
        self.tree().ping()
    }

    fn mark_dirty(&mut self, iface: &Path) -> io::Result<bool> {
        self.tree().mark_dirty(iface)
    }
}
