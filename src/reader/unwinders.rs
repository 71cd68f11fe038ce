//! The node reader's unwinders: one for each user, started when a stack is wanted and ended soon after.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::unwinder::{Answer, Reply, Request, receive, send};
use model::report::Position;
use model::units::Pid;
use node::calls::sample::Sample;
use node::calls::{Unwinder, Unwound};
use node::proc::Task;
use sys::pool::lock;

const LONGEST_ANSWER: Duration = Duration::from_secs(5);
const LONGEST_IDLE: Duration = Duration::from_secs(10);
/// After a program has cost an unwinder its life, the same request for its other ranks is refused for this long.
const REFUSED_FOR: Duration = Duration::from_secs(30);
const LOST: &str = "its files could not be read within the limits of time and memory";

/// The uid, the gid and the further groups, with which the job's files can be opened.
type Credentials = Vec<u32>;
type Order = (Pid, Request, mpsc::Sender<Reply>);

#[derive(Clone, Default)]
pub struct Unwinders(Arc<Mutex<BTreeMap<Credentials, mpsc::Sender<Order>>>>);

/// One rank's use of its user's unwinder.
pub struct RankUnwinder<'a> {
    unwinders: &'a Unwinders,
    pid: Pid,
    pub cpu: Duration,
}

impl Unwinders {
    pub fn of(&self, pid: Pid) -> RankUnwinder<'_> {
        RankUnwinder { unwinders: self, pid, cpu: Duration::ZERO }
    }

    fn submit(&self, credentials: Credentials, order: Order) {
        let mut all = lock(&self.0);
        if !all.contains_key(&credentials) {
            let (sender, orders) = mpsc::channel();
            let (this, own) = (self.clone(), credentials.clone());
            if std::thread::Builder::new().spawn(move || this.pass_on(&own, &orders)).is_ok() {
                all.insert(credentials.clone(), sender);
            }
        }
        if let Some(sender) = all.get(&credentials) {
            let _ = sender.send(order);
        }
    }

    /// An order that is dropped without a reply has failed.
    fn pass_on(&self, credentials: &Credentials, orders: &mpsc::Receiver<Order>) {
        let (mut process, mut failures) = (None, BTreeMap::new());
        while let Some((pid, request, reply_to)) = self.next_order(credentials, orders) {
            let attempt = (std::fs::read_link(format!("/proc/{pid}/exe")).ok(), matches!(request, Request::Unwind(..)));
            failures.retain(|_, at: &mut Instant| at.elapsed() < REFUSED_FOR);
            if failures.contains_key(&attempt) {
                continue;
            }
            process = process.or_else(|| UnwinderProcess::spawn(credentials).ok());
            match process.as_mut().and_then(|process| process.ask(&request).ok()) {
                Some(reply) => _ = reply_to.send(reply),
                None => {
                    failures.insert(attempt, Instant::now());
                    drop(reply_to);
                    process = None;
                }
            }
        }
    }

    fn next_order(&self, credentials: &Credentials, orders: &mpsc::Receiver<Order>) -> Option<Order> {
        orders.recv_timeout(LONGEST_IDLE).ok().or_else(|| {
            // Under the lock, so that no order comes between the last look and the end.
            let mut all = lock(&self.0);
            orders.try_recv().inspect_err(|_| _ = all.remove(credentials)).ok()
        })
    }
}

struct UnwinderProcess {
    child: Child,
    socket: UnixStream,
}

impl UnwinderProcess {
    fn spawn(credentials: &Credentials) -> std::io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(LONGEST_ANSWER))?;
        socket.set_write_timeout(Some(LONGEST_ANSWER))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("qpwatch").arg("unwinder").args(credentials.iter().map(u32::to_string));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, socket })
    }

    fn ask(&mut self, request: &Request) -> anyhow::Result<Reply> {
        let begun = Instant::now();
        send(&mut self.socket, request)?;
        let (answer, cpu): Reply = receive(&mut self.socket, || begun.elapsed() < LONGEST_ANSWER)?;
        // It runs as its user, so it is not believed beyond what is possible.
        Ok((answer, cpu.min(begun.elapsed())))
    }
}

impl Drop for UnwinderProcess {
    /// One that waits for a hung file system holds up its user's stacks, and so no second one joins it.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl RankUnwinder<'_> {
    fn ask(&mut self, request: Request) -> Result<Answer, String> {
        let status = procfs::process::Process::new(self.pid.0 as i32).and_then(|process| process.status());
        let status = status.map_err(|_| "it has exited")?;
        let credentials = [status.ruid, status.rgid].into_iter().chain(status.groups).collect();
        let (reply_to, reply) = mpsc::channel();
        self.unwinders.submit(credentials, (self.pid, request, reply_to));
        let (answer, cpu) = reply.recv().map_err(|_| LOST)?;
        self.cpu += cpu;
        match answer {
            Answer::Failed(why) => Err(format!("{why:.200}")),
            answer => Ok(answer),
        }
    }
}

impl Unwinder for RankUnwinder<'_> {
    fn unwind(&mut self, samples: Vec<Sample>) -> Result<Vec<Unwound>, String> {
        let Answer::Unwound(threads) = self.ask(Request::Unwind(self.pid, samples))? else { return Err(LOST.into()) };
        Ok(threads.into_iter().map(Unwound::within_limits).collect())
    }

    fn add_lines(&mut self, task: Task, unwound: &Unwound) -> Result<Position, String> {
        match self.ask(Request::AddLines(task.pid, task.tid, unwound.clone()))? {
            Answer::Position(position) => Ok(position.within_limits()),
            _ => Err(LOST.into()),
        }
    }
}
