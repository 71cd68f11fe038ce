//! The privileged reader: searches the node, and reads all but the queues: activity, calls, ports and the kernel's QPs.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::calls::Calls;
use super::protocol::{Reply, Request};
use super::wire::{Outbox, Wire};
use crate::watch::{Input, Order};
use model::evidence::{Evidence, ProcId};
use node::discovery::{Discovery, Search};
use node::exits::Exits;
use node::ports::PortService;
use node::{activity, netlink};
use sys::pool::{PATIENCE, Pool, lock};
use sys::thread_cpu_time;

/// A search that takes this long is stuck in the kernel. The node reader then ends, and its parent reports that.
const LONGEST_SEARCH: Duration = Duration::from_secs(15);

/// A reading that takes this long waits for the memory lock of a process that is blocked while holding it.
const LONGEST_ACTIVITY: Duration = Duration::from_secs(15);

pub fn serve(mut wire: Wire) -> anyhow::Result<()> {
    let pool = Pool::default();
    let searching = Arc::new(Mutex::new(None::<Instant>));
    let (searches, news) = mpsc::channel();
    let calls = Calls::default();
    let ports = PortService::new({
        let outbox = wire.outbox.clone();
        move |evidence| tell(&outbox, evidence, Duration::ZERO)
    });
    let exits = follow_exits(wire.outbox.clone(), searches.clone())?;
    spawn({
        let (outbox, searching, searches) = (wire.outbox.clone(), searching.clone(), searches.clone());
        let calls = calls.clone();
        move || search(&news, &searches, &searching, &calls, &exits, &outbox)
    })?;
    let (awaited, mut timeout) = (Awaited::default(), None);
    loop {
        for request in wire.receive(timeout)? {
            let outbox = wire.outbox.clone();
            match request {
                Request::Search(search) => {
                    ports.configure(search.ports.clone());
                    searches.send(Some(search))?;
                }
                Request::Order(Order::Call(id, pid, question)) => {
                    let calls = calls.clone();
                    pool.submit(move || {
                        let begun = thread_cpu_time();
                        let (reading, of_unwinder) = calls.answer(id, pid, question);
                        tell(
                            &outbox,
                            Evidence::Call(id, reading),
                            thread_cpu_time().saturating_sub(begun) + of_unwinder,
                        );
                    });
                }
                Request::Order(order) => {
                    let (ports, awaited) = (ports.clone(), awaited.clone());
                    let looked_at = if let Order::Activity(id, _) = order { Some(id) } else { None };
                    if looked_at.is_some_and(|id| !awaited.begin(id)) {
                        continue;
                    }
                    pool.submit(move || {
                        let begun = thread_cpu_time();
                        let evidence = carry_out(order, &ports);
                        looked_at.inspect(|id| awaited.end(*id));
                        if let Some(evidence) = evidence {
                            // The other readings are nobody's, and count as overhead.
                            let cost = looked_at.map(|_| thread_cpu_time().saturating_sub(begun));
                            tell(&outbox, evidence, cost.unwrap_or_default());
                        }
                    });
                }
                Request::Open(..) | Request::Close(_) => {}
            }
        }
        for id in awaited.overdue(Instant::now()) {
            tell(&wire.outbox, Evidence::Activity(id, activity::unanswered()), Duration::ZERO);
        }
        anyhow::ensure!(
            lock(&searching).is_none_or(|since| since.elapsed() < LONGEST_SEARCH),
            "the search of the node hangs"
        );
        timeout = pool.tend().then_some(PATIENCE);
    }
}

/// After an abnormal end, the node is searched at once: the job's epilog may be about to ask.
fn follow_exits(outbox: Outbox, search_now: mpsc::Sender<Option<Search>>) -> std::io::Result<Exits> {
    Exits::start(move |ended| {
        let is_normal = ended.end.is_normal();
        outbox.send(&Reply::Ended(ended));
        if !is_normal {
            let _ = search_now.send(None);
        }
    })
}

/// The activity readings under way, each with whether it is still owed an answer.
#[derive(Clone, Default)]
struct Awaited(Arc<Mutex<HashMap<ProcId, (Instant, bool)>>>);

impl Awaited {
    /// False while an earlier reading hangs, which a second one would do too.
    fn begin(&self, id: ProcId) -> bool {
        let mut all = lock(&self.0);
        let is_first = !all.contains_key(&id);
        all.entry(id).or_insert((Instant::now(), true)).1 = true;
        is_first
    }

    fn end(&self, id: ProcId) {
        lock(&self.0).remove(&id);
    }

    fn overdue(&self, now: Instant) -> Vec<ProcId> {
        let mut all = lock(&self.0);
        let late = all.iter_mut().filter(|(_, (begun, _))| now - *begun >= LONGEST_ACTIVITY);
        late.filter_map(|(id, (_, owed))| std::mem::take(owed).then_some(*id)).collect()
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}

fn tell(outbox: &Outbox, evidence: Evidence, cpu: Duration) {
    outbox.send(&Reply::Input(Input::Evidence(evidence), cpu));
}

fn carry_out(order: Order, ports: &PortService) -> Option<Evidence> {
    Some(match order {
        Order::Activity(id, pid) => Evidence::Activity(id, activity::observe(pid)),
        Order::Ports => {
            ports.read();
            return None;
        }
        Order::DeviceQps(device) => match netlink::device_qps(&device) {
            Ok(qps) => Evidence::DeviceQps(device, qps),
            Err(_) => Evidence::KernelSilent(device),
        },
        Order::KernelQp(id, device, number) => {
            Evidence::KernelQp(id, device.clone(), number, netlink::one_qp(&device, number).ok()?)
        }
        Order::Read(..) | Order::Call(..) => return None,
    })
}

/// `news` brings a new search, or `None` when a watched directory has changed or a rank has failed.
fn search(
    news: &mpsc::Receiver<Option<Search>>,
    wake: &mpsc::Sender<Option<Search>>,
    searching: &Mutex<Option<Instant>>,
    calls: &Calls,
    exits: &Exits,
    outbox: &Outbox,
) {
    let Ok(Some(first)) = news.recv() else { return };
    let wake = wake.clone();
    let mut discovery = Discovery::new(first, move || _ = wake.send(None));
    let mut told = None;
    loop {
        *lock(searching) = Some(Instant::now());
        if let Some(findings) = discovery.search().filter(|findings| told.as_ref() != Some(findings)) {
            let pids: BTreeSet<_> = findings.targets.iter().map(|target| target.facts.pid).collect();
            exits.follow(&findings.targets);
            calls.keep_only(&pids);
            activity::set_reported(pids);
            outbox.send(&Reply::Findings(findings.clone()));
            told = Some(findings);
        }
        exits.tend();
        *lock(searching) = None;
        if let Ok(first) = news.recv_timeout(discovery.period()) {
            // Ranks start together, and a directory comes just before its mount.
            std::thread::sleep(Duration::from_millis(50));
            if let Some(search) = [first].into_iter().chain(news.try_iter()).flatten().last() {
                discovery.configure(search);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_that_hangs_is_answered_once_for_each_order_and_holds_one_thread() {
        let (awaited, id, late) = (Awaited::default(), ProcId(1), Instant::now() + 2 * LONGEST_ACTIVITY);
        assert!(awaited.begin(id) && awaited.overdue(Instant::now()).is_empty());
        assert_eq!((awaited.overdue(late), awaited.overdue(late)), (vec![id], vec![]));
        assert_eq!((awaited.begin(id), awaited.overdue(late)), (false, vec![id]));
        awaited.end(id);
        assert!(awaited.begin(id));
    }
}
