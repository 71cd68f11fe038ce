//! Repeats one request on a thread of its own, so that a slow daemon never holds up the keys.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client;

const DEADLINE: Duration = Duration::from_secs(30);
/// The pause after an answer is this many times as long as it took, so that large ones leave the daemon time to watch.
const REST: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(15);

/// Whom to ask, and how often.
#[derive(Clone)]
pub struct Daemon {
    pub socket: Option<PathBuf>,
    pub period: Duration,
}

/// An answer, or in words why there is none.
pub type Answer<T> = Result<T, String>;

/// Answers of type `A`, made into `T` before they leave the thread.
pub struct Feed<A, T> {
    daemon: Daemon,
    prepare: fn(A) -> T,
    asking: Option<Asking<T>>,
}

struct Asking<T> {
    request: Value,
    /// Each with the time of the next request.
    answers: Receiver<(Answer<T>, Instant)>,
    due: Instant,
    /// Dropping this ends the thread's pause, and so the thread.
    _wanted: Sender<()>,
}

impl<A: DeserializeOwned + 'static, T: Send + 'static> Feed<A, T> {
    pub fn new(daemon: &Daemon, prepare: fn(A) -> T) -> Self {
        Self { daemon: daemon.clone(), prepare, asking: None }
    }

    /// From now on repeats `request`, or nothing. No answer to an earlier request will come.
    pub fn follow(&mut self, request: Option<Value>) {
        if request.as_ref() != self.asking.as_ref().map(|asking| &asking.request) {
            self.asking = request.map(|request| self.ask(request));
        }
    }

    fn ask(&self, request: Value) -> Asking<T> {
        let (deliver, answers) = mpsc::sync_channel(1);
        let (_wanted, unwanted) = mpsc::channel();
        let (Daemon { socket, period }, prepare, asked) = (self.daemon.clone(), self.prepare, request.clone());
        std::thread::spawn(move || {
            loop {
                let began = Instant::now();
                let answer = client::ask(socket.as_deref(), &asked, DEADLINE)
                    .map_err(|error| format!("{error:#}").replace('\n', ". "));
                let pause =
                    if answer.is_ok() { (began.elapsed() * REST).min(LONGEST_REST).max(period) } else { period };
                let _ = deliver.send((answer.map(prepare), Instant::now() + pause));
                if unwanted.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        Asking { request, answers, due: Instant::now(), _wanted }
    }

    pub fn answer(&mut self) -> Option<Answer<T>> {
        let asking = self.asking.as_mut()?;
        let (answer, due) = asking.answers.try_recv().ok()?;
        asking.due = due;
        Some(answer)
    }

    /// How long the present request has gone unanswered.
    pub fn overdue(&self) -> Duration {
        self.asking.as_ref().map_or(Duration::ZERO, |asking| asking.due.elapsed())
    }
}
