//! A user's reader: carries out looks at that user's trees, and notices those that do not answer.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::packed::PackedLook;
use super::protocol::{Reply, Request};
use super::slurm_step;
use super::wire::{Outbox, Wire};
use crate::node::discovery::{Address, is_exiting};
use crate::report::Source;
use crate::sys::pool::{PATIENCE, Pool, lock};
use crate::sys::thread_cpu_time;
use crate::vfs::files::Files;
use crate::vfs::session::{Session, trouble};
use crate::vfs::tree::Tree;
use crate::watch::evidence::{Evidence, Look, ProcId, Trouble};
use crate::watch::order::{Cost, LookOrder, Order};

/// A tree is silent when one request has taken this long, or one look `SLOWEST_LOOK`.
const SLOWEST_ANSWER: Duration = Duration::from_millis(1750);
const SLOWEST_LOOK: Duration = Duration::from_secs(4);
const SLOWEST_EXIT: Duration = Duration::from_secs(30);
/// All the trees of one reader together.
const MOST_QUEUES: usize = 1 << 20;

struct Target {
    address: Address,
    /// Taken by the thread that reads it.
    session: Mutex<Option<Session>>,
    flight: Arc<Mutex<Flight>>,
}

#[derive(Default)]
struct Flight {
    /// When the look under way began, and its latest request.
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
                        .insert(id, Arc::new(Target { address, session: Mutex::default(), flight: Arc::default() }))
                }
                Request::Close(id) => _ = targets.remove(&id),
                Request::Order(Order::Look(id, order)) => {
                    let Some(target) = targets.get(&id).cloned() else { continue };
                    let crowded = order.list
                        && targets.values().map(|target| lock(&target.flight).queues).sum::<usize>() > MOST_QUEUES;
                    let (outbox, others) = (wire.outbox.clone(), pool.clone());
                    pool.submit(move || target.look(id, &order, crowded, &outbox, &others));
                }
                Request::Order(_) | Request::Search(_) => {}
            }
        }
        // What was held for the sake of a look that has turned out slow.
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
    fn look(&self, id: ProcId, order: &LookOrder, crowded: bool, outbox: &Outbox, others: &Pool) {
        lock(&self.flight).began = Some((Instant::now(), Instant::now()));
        let session = lock(&self.session).take().map_or_else(|| self.open(), Ok);
        let troubled = |trouble| (Look { trouble: Some(trouble), ..Look::default() }, Cost::default(), 0);
        let (look, mut cost, queues) = match session {
            Ok(_) if crowded => {
                troubled(Trouble::Refused(format!("its user's trees are beyond the limit of {MOST_QUEUES} queues")))
            }
            Ok(mut session) => {
                let ((look, cost), queues) = (session.look(order), session.queue_count());
                *lock(&self.session) = look.trouble.is_none().then_some(session);
                (look, cost, queues)
            }
            Err(error) => troubled(trouble(&error)),
        };
        // Under the lock, so that word of its silence cannot follow its answer.
        let (mut flight, before) = (lock(&self.flight), thread_cpu_time());
        cost.sweep += flight.sending;
        outbox.hold(&Reply::Look(id, PackedLook::of(look), cost));
        if !others.has_waiting_work() {
            outbox.flush();
        }
        *flight = Flight { queues, sending: thread_cpu_time().saturating_sub(before), ..Flight::default() };
    }

    fn open(&self) -> io::Result<Session> {
        let address = &self.address;
        if is_behind_closed_process(address) {
            return Err(io::Error::other(
                "its tree is in a private mount namespace, and the process is closed to its own user (not dumpable): \
                 start it without setuid or file capabilities, or in the node's mount namespace",
            ));
        }
        if address.source == Source::Mount && !slurm_step::may_wait_for(address.pid) {
            return Err(io::Error::other(slurm_step::REFUSAL));
        }
        let tree = match (address.source, address.pid) {
            (Source::Bridge, Some(pid)) => crate::bridge::connect(pid)?,
            (source, _) => Box::new(Files::new(PathBuf::from(&address.root), source == Source::Mount)),
        };
        Ok(Session::new(Box::new(Clocked(tree, self.flight.clone())), address.pid))
    }

    /// Tells of a silence, once. Says whether there is a look to watch over.
    fn watch_over(&self, id: ProcId, outbox: &Outbox) -> bool {
        let mut flight = lock(&self.flight);
        let Some((look, request)) = flight.began.filter(|_| !flight.told_silent) else { return false };
        let exits = || look.elapsed() < SLOWEST_EXIT && self.address.pid.is_some_and(is_exiting);
        if (request.elapsed() >= SLOWEST_ANSWER || look.elapsed() >= SLOWEST_LOOK) && !exits() {
            flight.told_silent = true;
            outbox.send(&Reply::Evidence(Evidence::Silent(id), Cost::default()));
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
