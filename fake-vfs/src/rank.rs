//! One rank: publishes its tree, keeps its streams moving and carries out commands.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde_json::{Value, json};

use crate::command::{self, Command, Verb};
use crate::endpoint::{Endpoint, Traffic};
use crate::plain::Plain;
use crate::scenario::{MAX_QPS_IN_RANK, Mode, Scenario};
use crate::state::Shared;
use crate::tree::Tree;
use crate::{ending, libucp, mount};

const RANK_VARIABLES: [&str; 5] = ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK"];

struct Rank {
    number: usize,
    directory: PathBuf,
    shared: Arc<Shared>,
    /// `None` when the tree is mounted.
    plain: Option<Plain>,
    traffic: Traffic,
    computing: Arc<AtomicBool>,
}

pub fn run(scenario: &Scenario, parent: &Path) -> Result<()> {
    let directory = parent.join(std::process::id().to_string());
    std::fs::create_dir(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
    // The main thread does the ending, so that no file is written behind the removal.
    let (sender, commands) = mpsc::sync_channel(1);
    let end = sender.clone();
    ending::when_told(move || drop(end.send(None)));
    std::thread::spawn(move || command::from_stdin().try_for_each(|command| sender.send(Some(command)).ok()));
    let result = Rank::publish(scenario, directory.clone()).and_then(|mut rank| rank.live(scenario, &commands));
    ending::remove_tree(&directory);
    result
}

impl Rank {
    fn publish(scenario: &Scenario, directory: PathBuf) -> Result<Self> {
        let number = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse::<u32>().ok());
        let number = number.unwrap_or(0) as usize;
        if scenario.libucp {
            libucp::map_stand_in().context("cannot map a stand-in for libucp")?;
            libucp::wait_on_worker().context("cannot imitate a UCX worker's event descriptor")?;
        }
        let shared = Arc::new(Shared::new(Tree::new(scenario, number), Duration::ZERO));
        let mounted = match scenario.mode {
            Mode::Plain => false,
            Mode::Auto => mount::serve(shared.clone(), &directory).is_ok(),
            Mode::Fuse => mount::serve(shared.clone(), &directory).map(|()| true).with_context(|| {
                format!("cannot mount {} (it takes /dev/fuse and fusermount3; try --mode plain)", directory.display())
            })?,
        };
        // Ticks slow down as the node grows, so that streaming costs a small part of a core at any size.
        let each = Duration::from_micros(if mounted { 2 } else { 4000 });
        let tick = each * (scenario.ranks * scenario.qps_in_rank()) as u32;
        shared.lock().tick = tick.max(Duration::from_millis(20));
        if scenario.closed_memory {
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        let plain = (!mounted).then(|| Plain::new(&directory));
        Ok(Self { number, directory, shared, plain, traffic: scenario.traffic, computing: Arc::default() })
    }

    fn live(&mut self, scenario: &Scenario, commands: &mpsc::Receiver<Option<Result<Command>>>) -> Result<()> {
        let mine = scenario.steps.iter().filter(|step| step.command.is_for(self.number));
        let mut steps: Vec<_> = mine.map(|step| (step.at.0, step)).collect();
        let mut started = None;
        loop {
            let now = started.map_or(Duration::ZERO, |started: Instant| started.elapsed());
            steps.sort_by_key(|&(due, _)| due);
            for (_, step) in steps.extract_if(.., |&mut (due, _)| due <= now).collect::<Vec<_>>() {
                self.apply(step.command).with_context(|| format!("the step `{}` failed", step.command))?;
                if step.command.verb == Verb::Exit {
                    return Ok(());
                }
                steps.extend(step.every.map(|every| (now.saturating_add(every.0), step)));
            }
            let next_tick = self.advance()?;
            if started.is_none() {
                started = Some(Instant::now());
                crate::announce(if self.plain.is_some() { Mode::Plain } else { Mode::Fuse }, vec![self.identity()]);
            }
            let wait = steps.iter().map(|(due, _)| due.saturating_sub(now)).fold(next_tick, Duration::min);
            match commands.recv_timeout(wait) {
                Ok(Some(command)) => {
                    let last = command.as_ref().is_ok_and(|it| it.verb == Verb::Exit && it.is_for(self.number));
                    let answer = command.and_then(|command| self.apply(command));
                    self.advance()?;
                    command::reply(answer.map(|answer| vec![answer]));
                    if last {
                        return Ok(());
                    }
                }
                Ok(None) => return Ok(()),
                Err(_) => {}
            }
        }
    }

    /// Moves the streams and the files on, and says how long the rank may then sleep.
    fn advance(&mut self) -> Result<Duration> {
        let mut state = self.shared.lock();
        let next_tick = state.advance();
        if let Some(plain) = &mut self.plain {
            plain.write(&mut state.tree).with_context(|| format!("cannot write to {}", self.directory.display()))?;
        }
        Ok(if state.tree.qps.values().any(|qp| qp.endpoint.is_streaming()) { next_tick } else { Duration::MAX })
    }

    fn identity(&self) -> Value {
        json!({"rank": self.number, "pid": std::process::id(), "path": self.directory.to_string_lossy()})
    }

    fn apply(&mut self, command: Command) -> Result<Value> {
        ensure!(command.is_for(self.number), "this is rank {}", self.number);
        let mut answer = self.identity();
        match command.verb {
            Verb::Idle => self.change(command, |endpoint| endpoint.set_traffic(Traffic::Idle))?,
            Verb::Stream => self.change(command, |endpoint| endpoint.set_traffic(Traffic::Streaming))?,
            Verb::Saturate => self.change(command, |endpoint| endpoint.set_traffic(Traffic::Saturated))?,
            Verb::Stall => self.change(command, Endpoint::stall)?,
            Verb::Recover => self.change(command, Endpoint::recover)?,
            Verb::Keepalive => self.change(command, Endpoint::keepalive)?,
            Verb::Fail => self.change(command, Endpoint::fail)?,
            Verb::RequestCredits => self.change(command, Endpoint::request_credits)?,
            Verb::Linger => self.change(command, Endpoint::linger)?,
            Verb::Free => self.change(command, Endpoint::free)?,
            Verb::Relocate => self.change(command, Endpoint::relocate)?,
            Verb::Close => self.chosen(command)?.into_iter().for_each(|id| self.shared.lock().tree.close(id)),
            Verb::Qps => answer["qps"] = self.chosen(command)?.into_iter().map(|id| self.describe(id)).collect(),
            Verb::Add | Verb::AddStalled | Verb::AddUnlisted | Verb::Churn => {
                answer["qps"] = json!([self.add(command)?])
            }
            Verb::Wedge if self.plain.is_some() => bail!("only a mounted tree can be wedged"),
            Verb::Wedge | Verb::Release => self.shared.set_wedged(command.verb == Verb::Wedge),
            Verb::Compute => self.compute(),
            Verb::Rest => std::mem::take(&mut self.computing).store(false, Relaxed),
            Verb::Status => {
                let state = self.shared.lock();
                answer["requests"] = json!(state.requests);
                answer["touched"] = json!(state.touched);
                answer["holding"] = json!(state.holding);
            }
            Verb::Exit => {}
        }
        Ok(answer)
    }

    fn chosen(&self, command: Command) -> Result<Vec<usize>> {
        let qps = &self.shared.lock().tree.qps;
        let Some(id) = command.qp else { return Ok(qps.keys().copied().collect()) };
        ensure!(qps.contains_key(&id), "rank {} has no QP {id}", self.number);
        Ok(vec![id])
    }

    fn change(&self, command: Command, change: impl Fn(&mut Endpoint)) -> Result<()> {
        for id in self.chosen(command)? {
            self.shared.lock().tree.qps.entry(id).and_modify(|qp| change(&mut qp.endpoint));
        }
        Ok(())
    }

    fn add(&self, command: Command) -> Result<Value> {
        let mut state = self.shared.lock();
        let tree = &mut state.tree;
        if let (Verb::Churn, Some((&oldest, _))) = (command.verb, tree.qps.first_key_value()) {
            tree.close(oldest);
        }
        ensure!(tree.qps.len() < MAX_QPS_IN_RANK, "a rank can have at most {MAX_QPS_IN_RANK} QPs");
        let (id, endpoint) = if command.verb == Verb::AddUnlisted { tree.add_during_refresh(0) } else { tree.add(0) };
        endpoint.set_traffic(self.traffic);
        if matches!(command.verb, Verb::AddStalled | Verb::AddUnlisted) {
            endpoint.stall();
        }
        drop(state);
        Ok(self.describe(id))
    }

    /// The truth about a QP.
    fn describe(&self, id: usize) -> Value {
        let state = self.shared.lock();
        let qp = &state.tree.qps[&id];
        let queue = &qp.endpoint.queue;
        json!({
            "qp": id,
            "qp_num": format!("{:#x}", qp.endpoint.qp_num),
            "transport": queue.transport(),
            "path": self.directory.join(&qp.path).to_string_lossy(),
            "owed": queue.owed(),
            "completed": queue.completed(),
            "opens": qp.opens,
        })
    }

    /// Keeps a core busy outside any UCX library, as a rank in a compute phase does.
    fn compute(&self) {
        if !self.computing.swap(true, Relaxed) {
            let computing = self.computing.clone();
            std::thread::spawn(move || {
                while computing.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
    }
}
