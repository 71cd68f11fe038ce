//! Threads for calls that may never return. One thread does all the work until one of them blocks.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long work may wait before more threads are started. `tend` is due this often while there is any.
pub const PATIENCE: Duration = Duration::from_millis(40);
/// A backlog that shrinks by this much in that time needs no more threads, which cost memory for good.
const BRISK: usize = 32;
const MOST_THREADS: usize = 4096;

type Work = Box<dyn FnOnce() + Send>;

/// Callers bound the threads, by submitting nothing more for a thing whose work has not come back.
#[derive(Clone, Default)]
pub struct Pool(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    queue: VecDeque<(Instant, Work)>,
    threads: usize,
    idle: usize,
    /// Threads that the last growth added. It doubles while work keeps waiting.
    growth: usize,
    /// How much work has been taken up since that instant.
    taken: (usize, Option<Instant>),
}

/// A panic ends a reader, so a poisoned lock is never seen for long.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    pub fn submit(&self, work: impl FnOnce() + Send + 'static) {
        lock(&self.0.0).queue.push_back((Instant::now(), Box::new(work)));
    }

    pub fn has_waiting_work(&self) -> bool {
        !lock(&self.0.0).queue.is_empty()
    }

    /// Sees that submitted work gets a thread, and says whether any is still waiting for one.
    pub fn tend(&self) -> bool {
        let mut state = lock(&self.0.0);
        let Some(waited) = state.queue.front().map(|work| work.0.elapsed()) else {
            state.growth = 0;
            return false;
        };
        let is_due = state.taken.1.is_none_or(|since| since.elapsed() >= PATIENCE);
        let slow = is_due && std::mem::replace(&mut state.taken, (0, Some(Instant::now()))).0 < BRISK;
        if state.idle > 0 {
            self.0.1.notify_one();
        } else if waited >= PATIENCE && slow || state.threads == 0 {
            state.growth = (2 * state.growth).clamp(1, state.queue.len());
            for _ in 0..state.growth.min(MOST_THREADS - state.threads) {
                let pool = self.clone();
                let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(move || pool.work());
                state.threads += usize::from(thread.is_ok());
            }
        }
        true
    }

    fn work(&self) {
        let mut state = lock(&self.0.0);
        loop {
            if let Some((_, work)) = state.queue.pop_front() {
                state.taken.0 += 1;
                drop(state);
                work();
                state = lock(&self.0.0);
            } else if state.idle > 0 {
                state.threads -= 1;
                return;
            } else {
                state.idle += 1;
                state = self.0.1.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.idle -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn work_that_never_returns_does_not_hold_up_the_rest() {
        let (pool, (done, heard)) = (Pool::default(), mpsc::channel());
        for _ in 0..20 {
            pool.submit(|| {
                loop {
                    std::thread::park()
                }
            });
        }
        pool.submit(move || done.send(()).unwrap());
        let answered = (0..1000).any(|_| {
            pool.tend();
            heard.recv_timeout(PATIENCE).is_ok()
        });
        assert!(answered && lock(&pool.0.0).threads < 64);
    }
}
