//! The readers under one parent: who reads what, and what happens when one is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::mpsc;

use crate::node::activity::is_frozen;
use crate::node::discovery::{Findings, Ids, Key, Search, Target};
use crate::reader::child::{Child, Serial, Word};
use crate::reader::protocol::{Reply, Request};
use crate::report::Finding;
use crate::units::{Pid, Time};
use crate::watch::evidence::{Evidence, Look, ProcId, Trouble};
use crate::watch::order::{Cost, Order};

/// A reader with work in hand that says nothing for this long may have been stopped.
const READER_SILENCE: Duration = Duration::from_secs(2);
/// The scout's answer on the ports serves as its sign of life, and can take a second itself.
const SCOUT_SILENCE: Duration = Duration::from_secs(3);
const MOST_REPRIEVES: u8 = 7;
const BACK_OFF: std::ops::RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(30);
/// Killed readers of one user that the kernel has not let go of. Beyond this, none is started.
const MOST_UNREAPED: usize = 4;

type Message = (Serial, Word);

pub struct Crew {
    search: Search,
    /// By whose ids they run with. The scout's are `None`.
    posts: BTreeMap<Option<Ids>, Post>,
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
    pub evidence: Vec<(Evidence, Cost)>,
    pub scout_replaced: bool,
}

/// One reader's place, which outlasts the reader.
#[derive(Default)]
struct Post {
    child: Option<Child>,
    opened: BTreeSet<ProcId>,
    /// Looks that are under way and have not been called silent, and those that have.
    awaited: BTreeSet<ProcId>,
    silent: BTreeSet<ProcId>,
    /// Since when a word from it is due.
    expected: Option<Time>,
    reprieves: u8,
    started: Time,
    back_off: Duration,
    retry: Time,
}

impl Crew {
    pub fn start(search: Search) -> anyhow::Result<Self> {
        let (posts, ids, targets, unreaped, gathered) = Default::default();
        let mut crew = Self { search, posts, ids, targets, unreaped, inbox: mpsc::channel(4), serials: 0, gathered };
        crew.staff(None, Time::default())?;
        Ok(crew)
    }

    pub fn search_for(&mut self, search: Search) {
        if let Some(scout) = self.posts.get_mut(&None).and_then(|post| post.child.as_mut()) {
            scout.queue(&Request::Search(search.clone()));
        }
        self.search = search;
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.posts.values().filter_map(|post| Some(post.child.as_ref()?.pid))
    }

    /// Safe to cancel.
    pub async fn listen(&mut self) -> Option<Message> {
        self.inbox.1.recv().await
    }

    /// When `take` has something to do even if no reader speaks.
    pub fn next_deadline(&self) -> Option<Time> {
        let deadlines = self.posts.iter().filter_map(|(ids, post)| match post.child {
            None if ids.is_none() => Some(post.retry),
            _ => post.deadline(*ids),
        });
        deadlines.chain(self.gathered.evidence.first().map(|_| Time::default())).min()
    }

    /// Turns what the readers said, or failed to say, into evidence.
    pub fn take(&mut self, word: Option<Message>, now: Time) -> Gathered {
        if let Some((serial, word)) = word {
            let speaker = self
                .posts
                .iter()
                .find(|(_, post)| post.child.as_ref().is_some_and(|child| child.serial == serial))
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
        let overdue = self.posts.iter_mut().filter_map(|(ids, post)| post.is_lost(*ids, now).then_some(*ids));
        overdue.collect::<Vec<_>>().into_iter().for_each(|ids| self.lose(ids, now));
        if self.posts.get(&None).is_some_and(|scout| scout.child.is_none() && scout.retry <= now) {
            self.gathered.scout_replaced = self.staff(None, now).is_ok();
        }
        std::mem::take(&mut self.gathered)
    }

    fn hear(&mut self, ids: Option<Ids>, reply: Reply, now: Time) {
        let Some(post) = self.posts.get_mut(&ids) else { return };
        // A user's reader counts only for the looks that it was sent.
        let wanted = match (&reply, ids) {
            (_, None) => true,
            (Reply::Look(id, ..), _) => post.awaited.remove(id) | post.silent.remove(id),
            (Reply::Evidence(Evidence::Silent(id), _), _) => post.awaited.remove(id) && post.silent.insert(*id),
            _ => false,
        };
        (post.expected, post.reprieves) = ((!post.awaited.is_empty()).then_some(now), 0);
        match reply {
            Reply::Look(id, look, cost) if wanted => {
                self.gathered.evidence.push((Evidence::Look(id, look.unpack()), cost))
            }
            Reply::Evidence(evidence, cost) if wanted => self.gathered.evidence.push((evidence, cost)),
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
                self.posts.values_mut().for_each(|post| _ = post.opened.remove(&id));
            }
            if was.is_none_or(|was| was.facts != target.facts) {
                found.push(Evidence::Found(id, target.facts.clone()));
            }
            self.ids.insert(target.key.clone(), id);
            self.targets.insert(id, target);
        }
        for (id, post) in before.keys().flat_map(|id| self.posts.keys().map(move |ids| (*id, *ids))).collect::<Vec<_>>()
        {
            self.posts.entry(post).and_modify(|post| post.close(id));
        }
        // A user with no tree left needs no reader.
        let needed: BTreeSet<_> =
            self.targets.values().filter_map(|target| Some(target.address.as_ref()?.ids)).collect();
        self.posts.retain(|ids, post| {
            ids.is_none_or(|ids| needed.contains(&ids)) || !post.awaited.is_empty() || !post.silent.is_empty()
        });
        let news =
            before.into_keys().map(Evidence::Left).chain(found).chain([Evidence::Searched(findings.blind_spots)]);
        self.gathered.evidence.extend(news.map(|evidence| (evidence, Cost::default())));
    }

    pub fn dispatch(&mut self, orders: Vec<Order>, now: Time) {
        for order in orders {
            let Order::Look(id, _) = order else {
                let Some(Post { child: Some(scout), expected, .. }) = self.posts.get_mut(&None) else { continue };
                if order == Order::Ports {
                    expected.get_or_insert(now);
                }
                scout.queue(&Request::Order(order));
                continue;
            };
            let address = self.targets.get(&id).and_then(|target| target.address.clone());
            let staffed = address.filter(|address| self.staff(Some(address.ids), now).is_ok());
            match staffed.and_then(|address| Some((self.posts.get_mut(&Some(address.ids))?, address))) {
                Some((Post { child: Some(child), opened, awaited, expected, .. }, address)) => {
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
        self.posts.values_mut().filter_map(|post| post.child.as_mut()).for_each(Child::flush);
    }

    /// Sees that the post has a reader, unless it is backing off.
    fn staff(&mut self, ids: Option<Ids>, now: Time) -> anyhow::Result<()> {
        let post = self.posts.entry(ids).or_default();
        if post.child.is_some() {
            return Ok(());
        }
        anyhow::ensure!(now >= post.retry, "backing off");
        post.back_off = (2 * post.back_off).clamp(*BACK_OFF.start(), *BACK_OFF.end());
        (post.started, post.retry) = (now, now + post.back_off);
        anyhow::ensure!(
            self.unreaped.iter().filter(|reader| reader.1 == ids).count() < MOST_UNREAPED,
            "too many readers are stuck"
        );
        self.serials += 1;
        let child = post.child.insert(Child::spawn(Serial(self.serials), ids, self.inbox.0.clone())?);
        if ids.is_none() {
            child.queue(&Request::Search(self.search.clone()));
            child.flush();
            post.expected = Some(now);
        }
        Ok(())
    }

    fn lose(&mut self, ids: Option<Ids>, now: Time) {
        let Some(post) = self.posts.get_mut(&ids) else { return };
        let back_off = if now - post.started > 2 * *BACK_OFF.end() { *BACK_OFF.start() } else { post.back_off };
        let lost = std::mem::replace(post, Post { back_off, retry: now + back_off, ..Post::default() });
        // A silent tree gets no new request while the old one may be outstanding, or stuck readers would pile up.
        self.unreaped.extend(lost.child.map(|child| (child.serial, ids, lost.silent)));
        lost.awaited.into_iter().for_each(|id| self.refuse(id));
        if ids.is_none() {
            let lost =
                Finding::blind_spot("the reader that searches the node has stopped".into(), "it is being replaced");
            self.gathered.evidence.push((Evidence::Searched(vec![lost]), Cost::default()));
        }
    }

    /// Answers a look in place of a reader.
    fn refuse(&mut self, id: ProcId) {
        self.gathered
            .evidence
            .push((Evidence::Look(id, Look { trouble: Some(Trouble::NoReader), ..Look::default() }), Cost::default()));
    }
}

impl Post {
    fn deadline(&self, ids: Option<Ids>) -> Option<Time> {
        Some(self.expected? + if ids.is_some() { READER_SILENCE } else { SCOUT_SILENCE })
    }

    /// A reader that is late and not stopped is starved of CPU, or we were, and a new one would fare no better.
    fn is_lost(&mut self, ids: Option<Ids>, now: Time) -> bool {
        if self.deadline(ids).is_none_or(|deadline| now < deadline) {
            return false;
        }
        (self.expected, self.reprieves) = (Some(now), self.reprieves + 1);
        self.reprieves > MOST_REPRIEVES || self.child.as_ref().is_some_and(|child| is_frozen(child.pid))
    }

    fn close(&mut self, id: ProcId) {
        let known = self.opened.remove(&id) | self.awaited.remove(&id) | self.silent.remove(&id);
        self.expected = self.expected.filter(|_| !known || !self.awaited.is_empty());
        if let Some(child) = self.child.as_mut().filter(|_| known) {
            child.queue(&Request::Close(id));
        }
    }
}
