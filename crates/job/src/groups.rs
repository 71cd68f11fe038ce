//! A job's ranks, grouped by where they are, or else by what they do.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use model::readings::is_ucx;
use model::report::position::Frame;
use model::report::{Activity, CallKind, Position, Process};

/// How many groups a line names.
const MOST_NAMED: usize = 5;

/// The ranks that have the same stack. Those whose stack is not known are grouped by activity and library.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Group {
    pub activity: Activity,
    pub library: Option<String>,
    pub ranks: u64,
    /// The numbers of those that have one, in order.
    pub members: Vec<u32>,
    /// The function by which they entered their communication library or the kernel, such as `MPI_Recv`.
    pub call: Option<String>,
    /// The program's own innermost frame: `solver.c:27`, or a function's name.
    pub site: Option<String>,
    /// The call, and then the program's frames, innermost first.
    pub stack: Vec<String>,
    /// For how many seconds none of their calls has returned.
    pub waited_s: Option<f64>,
    /// Their host, if they have only one.
    pub host: Option<String>,
    #[serde(skip)]
    pub position: Option<Position>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub host: &'a str,
    pub process: &'a Process,
    pub position: Option<&'a Position>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Inside {
        is_stopped: bool,
        call: Option<&'a str>,
        frames: &'a [Frame],
    },
    /// Ranks that run the same function are seldom at the same line of it.
    Running {
        is_stopped: bool,
        functions: Vec<&'a str>,
    },
    Doing(Activity, Option<&'a str>),
}

impl<'a> Member<'a> {
    fn is_stopped(self) -> bool {
        self.process.activity == Some(Activity::Stopped)
    }

    /// Which of UCX's libraries a poll loop was caught in is chance.
    fn library(self) -> Option<&'a str> {
        let sampled = || self.process.library.as_deref().map(|name| if is_ucx(name) { "libucp" } else { name });
        self.position.map_or_else(sampled, |position| position.library.as_deref())
    }

    fn key(self) -> Option<Key<'a>> {
        let is_stopped = self.is_stopped();
        Some(match self.position {
            Some(Position { kind: CallKind::Running, frames, .. }) => {
                Key::Running { is_stopped, functions: frames.iter().map(|frame| frame.function.as_str()).collect() }
            }
            Some(position) => Key::Inside { is_stopped, call: position.call_name(), frames: &position.frames },
            None => Key::Doing(self.process.activity?, self.library()),
        })
    }
}

/// Largest first. Also gives each member's place among them; a rank that nobody had reason to look at has none.
pub fn count<'a>(members: impl Iterator<Item = Member<'a>>) -> (Vec<Group>, Vec<Option<usize>>) {
    let (mut groups, mut places) = (Vec::new(), Vec::new());
    // A node's ranks share their positions, so most of them need no comparison of stacks.
    let (mut by_key, mut by_position) = (BTreeMap::new(), HashMap::new());
    for member in members {
        let shared = member.position.map(|position| (std::ptr::from_ref(position), member.is_stopped()));
        let place = shared.and_then(|shared| by_position.get(&shared).copied()).or_else(|| {
            let place = *by_key.entry(member.key()?).or_insert(groups.len());
            groups.extend((place == groups.len()).then(|| Group::new(member)));
            by_position.extend(shared.map(|shared| (shared, place)));
            Some(place)
        });
        place.inspect(|place| groups[*place].add(member));
        places.push(place);
    }
    let mut numbered: Vec<_> = groups.into_iter().enumerate().collect();
    numbered.sort_by_key(|(_, group)| group.order());
    let new_places: HashMap<_, _> = numbered.iter().enumerate().map(|(new, (old, _))| (*old, new)).collect();
    numbered.iter_mut().for_each(|(_, group)| group.members.sort_unstable());
    let places = places.into_iter().map(|old| new_places.get(&old?).copied()).collect();
    (numbered.into_iter().map(|(_, group)| group).collect(), places)
}

impl Group {
    fn new(first: Member) -> Self {
        let call = first.position.and_then(Position::call_name).map(String::from);
        let frames = first.position.iter().flat_map(|position| &position.frames).map(Frame::to_string);
        Self {
            activity: first.process.activity.unwrap_or(Activity::Unknown),
            library: first.library().map(String::from),
            ranks: 0,
            members: Vec::new(),
            site: first.position.and_then(Position::site).map(String::from),
            stack: call.iter().cloned().chain(frames).collect(),
            call,
            waited_s: first.process.waited_s,
            host: Some(first.host.into()),
            position: first.position.cloned(),
        }
    }

    fn add(&mut self, member: Member) {
        self.ranks += 1;
        self.members.extend(member.process.rank);
        self.waited_s = self.waited_s.zip(member.process.waited_s).map(|(one, other)| one.min(other));
        self.host.take_if(|host| host != member.host);
    }

    /// Largest first. Of two groups of one size, the one that more likely waits for the other.
    fn order(&self) -> (Reverse<u64>, u8, Activity) {
        (Reverse(self.ranks), self.suspicion(), self.activity)
    }

    /// A collective waits for all ranks, a receive for one, and a rank in `MPI_Finalize` has left the others behind.
    pub fn suspicion(&self) -> u8 {
        let Some(position) = &self.position else { return 0 };
        let call = position.call.as_deref().unwrap_or_default().to_lowercase();
        match position.kind.communicates() {
            false => 3,
            true if call == "mpi_finalize" => 2,
            true => {
                u8::from(["send", "recv", "probe", "mpi_wait", "mpi_win_lock"].iter().any(|part| call.contains(part)))
            }
        }
    }

    /// "MPI_Recv at halo.c:27".
    pub fn place(&self) -> Option<String> {
        let function = self.position.as_ref()?.frames.first().map(|frame| frame.function.as_str());
        let name = self.call.as_deref().or(function)?;
        Some(self.site.as_ref().filter(|site| *site != name).map_or(name.into(), |site| format!("{name} at {site}")))
    }
}

/// Adds the ranks of other groups, and keeps the largest first.
pub fn add(groups: &mut Vec<Group>, others: Vec<Group>) {
    for other in others {
        let is_alike =
            |it: &&mut Group| (it.activity, &it.library, &it.stack) == (other.activity, &other.library, &other.stack);
        let Some(group) = groups.iter_mut().find(is_alike) else {
            groups.push(other);
            continue;
        };
        group.ranks += other.ranks;
        group.members.extend(other.members);
        group.members.sort();
        group.waited_s = group.waited_s.zip(other.waited_s).map(|(one, other)| one.min(other));
        group.host.take_if(|host| Some(&*host) != other.host.as_ref());
    }
    groups.sort_by_key(Group::order);
}

pub fn verb(activity: Activity, ranks: u64) -> &'static str {
    let (one, many) = match activity {
        Activity::Polling => ("polls", "poll"),
        Activity::Computing => ("computes", "compute"),
        Activity::Gpu => ("is on the GPU", "are on the GPU"),
        Activity::Io => ("does file I/O", "do file I/O"),
        Activity::Blocked => ("is blocked in the kernel", "are blocked in the kernel"),
        Activity::Sleeping => ("sleeps", "sleep"),
        Activity::Stopped => ("is stopped", "are stopped"),
        Activity::Unknown => ("could not be sampled", "could not be sampled"),
    };
    if ranks == 1 { one } else { many }
}

/// "510 poll".
pub fn doing(activity: Activity, ranks: u64) -> String {
    format!("{ranks} {}", verb(activity, ranks))
}

/// "510 poll in MPI_Allreduce, 1 sleeps, 1 is stopped". It has none of the program's frames, so the journal may get it.
pub fn describe(groups: &[Group]) -> String {
    let mut sums = BTreeMap::<_, u64>::new();
    for group in groups {
        *sums.entry((group.activity, group.call.as_ref().or(group.library.as_ref()))).or_default() += group.ranks;
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(_, ranks)| Reverse(*ranks));
    let named = sums.iter().take(MOST_NAMED).map(|((activity, inside), ranks)| {
        doing(*activity, *ranks) + &inside.map_or(String::new(), |name| format!(" in {name:.40}"))
    });
    let rest: u64 = sums.iter().skip(MOST_NAMED).map(|(_, ranks)| ranks).sum();
    named.chain((rest > 0).then(|| format!("{rest} more"))).collect::<Vec<_>>().join(", ")
}
