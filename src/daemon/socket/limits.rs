//! How many connections, and how much of the daemon's time, users may have.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

const FOR_EACH_USER: usize = 16;
const FOR_ALL_USERS: usize = 128;
/// Root and the daemon's own user have these to themselves.
const FOR_THE_TRUSTED: usize = 128;
/// Work for users is followed by a rest this many times as long, which leaves them a fifth of a core.
const REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Limits {
    /// The uid behind each connection; `None` for the trusted.
    seated: RefCell<Vec<Option<u32>>>,
    /// Users queue here, and the one in front waits for this instant.
    rested: Mutex<Option<Instant>>,
}

/// One connection's share, given back when it is dropped.
pub struct Seat {
    limits: Rc<Limits>,
    /// The only user whose processes this client may see; `None` for the trusted.
    pub uid: Option<u32>,
}

impl Limits {
    pub fn admit(self: &Rc<Self>, uid: Option<u32>) -> Result<Seat, String> {
        let mut seated = self.seated.borrow_mut();
        let own = if uid.is_some() { FOR_EACH_USER } else { FOR_THE_TRUSTED };
        if seated.iter().filter(|other| **other == uid).count() >= own {
            return Err(format!("too many connections: you may have {own} at once"));
        }
        if uid.is_some() && seated.iter().flatten().count() >= FOR_ALL_USERS {
            return Err(format!("too many connections: all users together may have {FOR_ALL_USERS} at once"));
        }
        seated.push(uid);
        Ok(Seat { limits: self.clone(), uid })
    }
}

impl Seat {
    /// Does a piece of work in this client's turn. The work must not wait for the client.
    pub async fn in_turn<T>(&self, work: impl Future<Output = T>) -> T {
        if self.uid.is_none() {
            return work.await;
        }
        let mut rested = self.limits.rested.lock().await;
        if let Some(rested) = rested.filter(|rested| *rested > Instant::now()) {
            tokio::time::sleep_until(rested).await;
        }
        let began = Instant::now();
        let outcome = work.await;
        *rested = Some(Instant::now() + LONGEST_REST.min(began.elapsed() * REST));
        outcome
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seated = self.limits.seated.borrow_mut();
        if let Some(place) = seated.iter().position(|uid| *uid == self.uid) {
            seated.swap_remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_together_cannot_take_the_seats_of_root() {
        let limits = Rc::new(Limits::default());
        let mut seats: Vec<_> = (0..10_000).filter_map(|n| limits.admit(Some(1 + n / 100)).ok()).collect();
        assert_eq!((seats.len(), seats.iter().filter(|seat| seat.uid == Some(1)).count()), (128, 16));
        assert!(limits.admit(None).is_ok() && limits.admit(Some(500)).is_err());
        seats.pop();
        assert!(limits.admit(Some(500)).is_ok());
    }
}
