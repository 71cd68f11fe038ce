//! The readers under one parent: who reads what, and what happens when one is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::mpsc;

use crate::reader::child::{Child, Serial, Word};
use crate::reader::protocol::{Reply, Request};
use crate::watch::{Input, Order};
use model::evidence::{Evidence, ProcId};
use model::observation::Trouble;
use model::report::Finding;
use model::units::{Pid, Time};
use node::activity::is_frozen;
use node::discovery::{Findings, Ids, Key, Search, Target};
use node::exits::Ended;
use sources::ReadResult;

/// A reader with work in hand that says nothing for this long may have been stopped.
const READER_SILENCE: Duration = Duration::from_secs(2);
/// The node reader's answer on the ports serves as its sign of life, and can take a second itself.
const NODE_READER_SILENCE: Duration = Duration::from_secs(3);
/// A reader runs as its user, so the CPU time that it claims is believed only up to this.
const DEAREST_READ: Duration = Duration::from_secs(60);
const MOST_EXTENSIONS: u8 = 7;
const BACK_OFF: std::ops::RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(30);
/// Killed readers of one user that the kernel has not let go of. Beyond this, none is started.
const MOST_UNREAPED: usize = 4;

type Message = (Serial, Word);

pub struct Supervisor {
    search: Search,
    /// By whose ids they run with. The node reader's are `None`.
    slots: BTreeMap<Option<Ids>, ReaderSlot>,
    ids: BTreeMap<Key, ProcId>,
    targets: BTreeMap<ProcId, Target>,
    /// Killed readers, with the trees whose requests they may still have outstanding.
    unreaped: Vec<(Serial, Option<Ids>, BTreeSet<ProcId>)>,
    inbox: (mpsc::Sender<Message>, mpsc::Receiver<Message>),
    serials: u64,
    gathered: Gathered,
}

#[derive(Default)]
pub struct Gathered {
    /// Each with the CPU time that it took.
    pub inputs: Vec<(Input, Duration)>,
    pub ends: Vec<Ended>,
    pub node_reader_replaced: bool,
}

/// One reader's place, which outlasts the reader.
#[derive(Default)]
struct ReaderSlot {
    child: Option<Child>,
    opened: BTreeSet<ProcId>,
    /// Reads that are under way and have not been called silent, and those that have.
    awaited: BTreeSet<ProcId>,
    silent: BTreeSet<ProcId>,
    /// Since when a word from it is due.
    expected: Option<Time>,
    extensions: u8,
    started: Time,
    back_off: Duration,
    retry: Time,
}

impl Supervisor {
    pub fn start(search: Search) -> anyhow::Result<Self> {
        let (slots, ids, targets, unreaped, gathered) = Default::default();
        let mut supervisor =
            Self { search, slots, ids, targets, unreaped, inbox: mpsc::channel(4), serials: 0, gathered };
        supervisor.ensure_spawned(None, Time::default())?;
        Ok(supervisor)
    }

    pub fn search_for(&mut self, search: Search) {
        if let Some(node_reader) = self.slots.get_mut(&None).and_then(|slot| slot.child.as_mut()) {
            node_reader.queue(&Request::Search(search.clone()));
        }
        self.search = search;
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.slots.values().filter_map(|slot| Some(slot.child.as_ref()?.pid))
    }

    /// Safe to cancel.
    pub async fn listen(&mut self) -> Option<Message> {
        self.inbox.1.recv().await
    }

    /// When `take` has something to do even if no reader speaks.
    pub fn next_deadline(&self) -> Option<Time> {
        let deadlines = self.slots.iter().filter_map(|(ids, slot)| match slot.child {
            None if ids.is_none() => Some(slot.retry),
            _ => slot.deadline(*ids),
        });
        deadlines.chain(self.gathered.inputs.first().map(|_| Time::default())).min()
    }

    /// Turns what the readers said, or failed to say, into evidence.
    pub fn take(&mut self, word: Option<Message>, now: Time) -> Gathered {
        if let Some((serial, word)) = word {
            let speaker = self
                .slots
                .iter()
                .find(|(_, slot)| slot.child.as_ref().is_some_and(|child| child.serial == serial))
                .map(|(ids, _)| *ids);
            match (word, speaker) {
                (Word::Replies(replies), Some(ids)) => replies.into_iter().for_each(|reply| self.hear(ids, reply, now)),
                (Word::Lost, Some(ids)) => self.lose(ids, now),
                (Word::Reaped, _) => {
                    let freed: Vec<_> =
                        self.unreaped.extract_if(.., |reader| reader.0 == serial).flat_map(|reader| reader.2).collect();
                    freed.into_iter().for_each(|id| self.refuse(id));
                }
                _ => {}
            }
        }
        let overdue = self.slots.iter_mut().filter_map(|(ids, slot)| slot.is_lost(*ids, now).then_some(*ids));
        overdue.collect::<Vec<_>>().into_iter().for_each(|ids| self.lose(ids, now));
        if self.slots.get(&None).is_some_and(|node_reader| node_reader.child.is_none() && node_reader.retry <= now) {
            self.gathered.node_reader_replaced = self.ensure_spawned(None, now).is_ok();
        }
        std::mem::take(&mut self.gathered)
    }

    fn hear(&mut self, ids: Option<Ids>, reply: Reply, now: Time) {
        let Some(slot) = self.slots.get_mut(&ids) else { return };
        // A user's reader counts only for the reads that it was sent.
        let wanted = match (&reply, ids) {
            (_, None) => true,
            (Reply::Input(Input::Read(id, _), _), _) => slot.awaited.remove(id) | slot.silent.remove(id),
            (Reply::Input(Input::Evidence(Evidence::Silent(id)), _), _) => {
                slot.awaited.remove(id) && slot.silent.insert(*id)
            }
            _ => false,
        };
        (slot.expected, slot.extensions) = ((!slot.awaited.is_empty()).then_some(now), 0);
        match reply {
            Reply::Input(input, cost) if wanted => self.gathered.inputs.push((input, cost.min(DEAREST_READ))),
            Reply::Ended(ended) if wanted => self.gathered.ends.push(ended),
            Reply::Findings(findings) if wanted => self.take_findings(findings),
            _ => {}
        }
    }

    fn take_findings(&mut self, findings: Findings) {
        let mut before = std::mem::take(&mut self.targets);
        let mut known = std::mem::take(&mut self.ids);
        let mut found = Vec::new();
        for target in findings.targets {
            self.serials += 1;
            let id = known.remove(&target.key).unwrap_or(ProcId(self.serials));
            let was = before.remove(&id);
            if was.as_ref().is_some_and(|was| was.address != target.address || was.facts.access != target.facts.access)
            {
                self.slots.values_mut().for_each(|slot| _ = slot.opened.remove(&id));
            }
            if was.is_none_or(|was| was.facts != target.facts) {
                found.push(Evidence::Found(id, target.facts.clone()));
            }
            self.ids.insert(target.key.clone(), id);
            self.targets.insert(id, target);
        }
        for (id, slot) in before.keys().flat_map(|id| self.slots.keys().map(move |ids| (*id, *ids))).collect::<Vec<_>>()
        {
            self.slots.entry(slot).and_modify(|slot| slot.close(id));
        }
        // A user with no tree left needs no reader.
        let needed: BTreeSet<_> =
            self.targets.values().filter_map(|target| Some(target.address.as_ref()?.ids)).collect();
        self.slots.retain(|ids, slot| {
            ids.is_none_or(|ids| needed.contains(&ids)) || !slot.awaited.is_empty() || !slot.silent.is_empty()
        });
        let news =
            before.into_keys().map(Evidence::Left).chain(found).chain([Evidence::Searched(findings.blind_spots)]);
        self.gathered.inputs.extend(news.map(|evidence| (Input::Evidence(evidence), Duration::ZERO)));
    }

    pub fn dispatch(&mut self, orders: Vec<Order>, now: Time) {
        for order in orders {
            let Order::Read(id, _) = order else {
                let Some(ReaderSlot { child: Some(node_reader), expected, .. }) = self.slots.get_mut(&None) else {
                    continue;
                };
                if order == Order::Ports {
                    expected.get_or_insert(now);
                }
                node_reader.queue(&Request::Order(order));
                continue;
            };
            let address = self.targets.get(&id).and_then(|target| target.address.clone());
            let spawned = address.filter(|address| self.ensure_spawned(Some(address.ids), now).is_ok());
            match spawned.and_then(|address| Some((self.slots.get_mut(&Some(address.ids))?, address))) {
                Some((ReaderSlot { child: Some(child), opened, awaited, expected, .. }, address)) => {
                    if opened.insert(id) {
                        child.queue(&Request::Open(id, address));
                    }
                    child.queue(&Request::Order(order));
                    awaited.insert(id);
                    expected.get_or_insert(now);
                }
                _ => self.refuse(id),
            }
        }
        self.slots.values_mut().filter_map(|slot| slot.child.as_mut()).for_each(Child::flush);
    }

    /// Sees that the slot has a reader, unless it is backing off.
    fn ensure_spawned(&mut self, ids: Option<Ids>, now: Time) -> anyhow::Result<()> {
        let slot = self.slots.entry(ids).or_default();
        if slot.child.is_some() {
            return Ok(());
        }
        anyhow::ensure!(now >= slot.retry, "backing off");
        slot.back_off = (2 * slot.back_off).clamp(*BACK_OFF.start(), *BACK_OFF.end());
        (slot.started, slot.retry) = (now, now + slot.back_off);
        anyhow::ensure!(
            self.unreaped.iter().filter(|reader| reader.1 == ids).count() < MOST_UNREAPED,
            "too many readers are stuck"
        );
        self.serials += 1;
        let child = slot.child.insert(Child::spawn(Serial(self.serials), ids, self.inbox.0.clone())?);
        if ids.is_none() {
            child.queue(&Request::Search(self.search.clone()));
            child.flush();
            slot.expected = Some(now);
        }
        Ok(())
    }

    fn lose(&mut self, ids: Option<Ids>, now: Time) {
        let Some(slot) = self.slots.get_mut(&ids) else { return };
        let back_off = if now - slot.started > 2 * *BACK_OFF.end() { *BACK_OFF.start() } else { slot.back_off };
        let lost = std::mem::replace(slot, ReaderSlot { back_off, retry: now + back_off, ..ReaderSlot::default() });
        // A silent tree gets no new request while the old one may be outstanding, or stuck readers would pile up.
        self.unreaped.extend(lost.child.map(|child| (child.serial, ids, lost.silent)));
        lost.awaited.into_iter().for_each(|id| self.refuse(id));
        if ids.is_none() {
            let lost =
                Finding::blind_spot("the reader that searches the node has stopped".into(), "it is being replaced");
            self.gathered.inputs.push((Input::Evidence(Evidence::Searched(vec![lost])), Duration::ZERO));
        }
    }

    /// Answers a read in place of a reader.
    fn refuse(&mut self, id: ProcId) {
        self.gathered.inputs.push((Input::Read(id, ReadResult::Failed(Trouble::NoReader)), Duration::ZERO));
    }
}

impl ReaderSlot {
    fn deadline(&self, ids: Option<Ids>) -> Option<Time> {
        Some(self.expected? + if ids.is_some() { READER_SILENCE } else { NODE_READER_SILENCE })
    }

    /// A reader that is late and not stopped is starved of CPU, or we were, and a new one would fare no better.
    fn is_lost(&mut self, ids: Option<Ids>, now: Time) -> bool {
        if self.deadline(ids).is_none_or(|deadline| now < deadline) {
            return false;
        }
        (self.expected, self.extensions) = (Some(now), self.extensions + 1);
        self.extensions > MOST_EXTENSIONS || self.child.as_ref().is_some_and(|child| is_frozen(child.pid))
    }

    fn close(&mut self, id: ProcId) {
        let known = self.opened.remove(&id) | self.awaited.remove(&id) | self.silent.remove(&id);
        self.expected = self.expected.filter(|_| !known || !self.awaited.is_empty());
        if let Some(child) = self.child.as_mut().filter(|_| known) {
            child.queue(&Request::Close(id));
        }
    }
}
