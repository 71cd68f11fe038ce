//! The users whom a site excludes, while its directory service may be down.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::unistd::{Uid, User};

use model::report::Finding;
use sys::user::uid_of;

const RETRY_EVERY: Duration = Duration::from_secs(2);
/// How long a round waits for the directory service. A later answer is taken up by a later round.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct ExcludedUsers {
    excluded: BTreeSet<u32>,
    /// The names that could not be looked up yet.
    unresolved: Vec<String>,
    /// Uids that have an account of their own, so that no unresolved name can mean them.
    cleared: BTreeSet<u32>,
    last_lookup: Option<(Instant, BTreeSet<u32>)>,
    awaited: Option<mpsc::Receiver<Lookup>>,
}

/// What the directory service answered.
struct Lookup {
    /// Each uid that has an account, with the account's name.
    accounts: Vec<(u32, String)>,
    /// Each name that has an account, with the account's uid.
    resolved: Vec<(u32, String)>,
}

impl ExcludedUsers {
    /// `users` are names or uids.
    pub fn new(users: &[String]) -> Self {
        Self {
            excluded: users.iter().filter_map(|user| user.parse().ok()).collect(),
            unresolved: users.iter().filter(|user| user.parse::<u32>().is_err()).cloned().collect(),
            ..Self::default()
        }
    }

    /// Why the processes of a uid must not be read, if so. When in doubt, they are not.
    pub fn reason(&self, uid: u32) -> Option<&'static str> {
        if self.excluded.contains(&uid) {
            Some("the site excludes its user")
        } else if !self.unresolved.is_empty() && !self.cleared.contains(&uid) {
            Some("its user may be one that the site excludes, whose name cannot be looked up")
        } else {
            None
        }
    }

    pub fn blind_spots(&self) -> Vec<Finding> {
        let finding = |name| {
            Finding::blind_spot(
                format!("there is no user {name:?}, so no process is read whose uid has no account"),
                "correct `[watch] exclude_users`, or start the directory service (sssd)",
            )
        };
        self.unresolved.iter().map(finding).collect()
    }

    /// Looks the unresolved names up again, and the `present` uids with them. Says whether anything has changed.
    pub fn update(&mut self, present: impl Iterator<Item = u32>) -> bool {
        if self.unresolved.is_empty() {
            return false;
        }
        let doubtful: BTreeSet<_> = present.filter(|uid| !self.cleared.contains(uid)).collect();
        let is_due = match &self.last_lookup {
            Some((time, uids)) => time.elapsed() >= RETRY_EVERY || !doubtful.is_subset(uids),
            None => true,
        };
        let mut patience = Duration::ZERO;
        if is_due && self.awaited.is_none() {
            self.awaited = look_up(self.unresolved.clone(), doubtful.clone());
            self.last_lookup = Some((Instant::now(), doubtful));
            patience = LONGEST_WAIT;
        }
        let Some(Ok(lookup)) = self.awaited.as_ref().map(|answer| answer.recv_timeout(patience)) else { return false };
        self.awaited = None;
        self.take(lookup)
    }

    fn take(&mut self, Lookup { accounts, mut resolved }: Lookup) -> bool {
        let changed = !accounts.is_empty() || !resolved.is_empty();
        for (uid, name) in accounts {
            if self.unresolved.contains(&name) {
                resolved.push((uid, name));
            } else {
                self.cleared.insert(uid);
            }
        }
        for (uid, name) in resolved {
            self.excluded.insert(uid);
            self.unresolved.retain(|unresolved| *unresolved != name);
        }
        changed
    }
}

/// Asks on a thread of its own, since a directory service can hang.
fn look_up(names: Vec<String>, uids: BTreeSet<u32>) -> Option<mpsc::Receiver<Lookup>> {
    let (outbox, answer) = mpsc::channel();
    let work = move || {
        // The uids come first: a service that comes up between the two must not clear a uid and miss its name.
        let account = |uid| Some((uid, User::from_uid(Uid::from_raw(uid)).ok()??.name));
        let accounts = uids.into_iter().filter_map(account).collect();
        let resolved = names.into_iter().filter_map(|name| Some((uid_of(&name).ok()?, name))).collect();
        let _ = outbox.send(Lookup { accounts, resolved });
    };
    std::thread::Builder::new().spawn(work).ok().map(|_| answer)
}
