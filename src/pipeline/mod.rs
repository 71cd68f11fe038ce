//! Joins the readers to the core. `check`, `record` and the daemon all drive this.

mod check;
mod clock;
mod meter;
mod supervisor;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;

pub use self::check::{Check, check};
pub use self::clock::Clock;
use self::meter::Meter;
use self::supervisor::Supervisor;
use crate::config::Config;
use crate::recording::recent::Recent;
use crate::watch::{Input, Planner, Watch};
use detect::Rules;
use model::evidence::Evidence;
use model::report::Event;
use model::units::{Pid, Span, Time};
use node::discovery::Search;
use node::exits::Ended;
use node::ports;
use sys::thread_cpu_time;

type Tap = Box<dyn FnMut(Time, &Input)>;

pub struct Pipeline {
    pub watch: Rc<RefCell<Watch>>,
    pub clock: Clock,
    /// The evidence of the last moments, from which a stall's recording is cut.
    pub recent: Rc<RefCell<Recent>>,
    /// The processes that ended during the last step.
    pub ends: Vec<Ended>,
    supervisor: Supervisor,
    /// Gets all evidence in place of `recent`.
    tap: Option<Tap>,
    planner: Planner,
    /// When the next read and the next tick are due.
    planned: Option<Time>,
    tick: Time,
    meter: Meter,
    keeps_port_record: bool,
}

impl Pipeline {
    /// Starts watching for as long as this lives. Dropping it ends the readers without waiting.
    pub fn start(config: &Config, host: String) -> anyhow::Result<Self> {
        Self::with(config, host, None, None)
    }

    fn with(config: &Config, host: String, check: Option<Span>, job: Option<String>) -> anyhow::Result<Self> {
        let rules = Rules {
            host,
            epoch: jiff::Timestamp::now(),
            watch: config.watch.detection(),
            ports: config.ports.clone(),
            check,
            job,
        };
        Ok(Self {
            supervisor: Supervisor::start(search(config, &rules, false)?)?,
            clock: Clock::start(),
            planner: Planner::new(&rules, &config.watch),
            watch: Rc::new(RefCell::new(Watch::new(rules))),
            recent: Rc::default(),
            ends: Vec::new(),
            tap: None,
            planned: Some(Time::default()),
            tick: Time::default(),
            meter: Meter::default(),
            keeps_port_record: false,
        })
    }

    /// For the daemon, which keeps the record of the ports in its state directory. Others only read the node's.
    pub fn keeping_the_port_record(mut self, config: &Config) -> Self {
        self.keeps_port_record = true;
        self.configure(config);
        self
    }

    pub fn configure(&mut self, config: &Config) {
        let mut watch = self.watch.borrow_mut();
        let rules = watch.rules_mut();
        (rules.watch, rules.ports) = (config.watch.detection(), config.ports.clone());
        if let Some(host) = &config.daemon.host {
            rules.host.clone_from(host);
        }
        if let Ok(search) = search(config, rules, self.keeps_port_record) {
            self.supervisor.search_for(search);
        }
        self.planner.configure(rules, &config.watch);
        (self.planned, self.tick) = (Some(Time::default()), Time::default());
    }

    /// One turn of the sampling loop; returns at least every few seconds. Safe to cancel.
    pub async fn step(&mut self) -> Vec<Event> {
        self.step_until(self.clock.now() + Duration::from_secs(5)).await
    }

    async fn step_until(&mut self, latest: Time) -> Vec<Event> {
        let tick_interval = self.watch.borrow().detector().tick_interval();
        let deadlines = [self.planned, tick_interval.map(|_| self.tick), self.supervisor.next_deadline()];
        let wake = self.clock.sleep_until(deadlines.into_iter().flatten().fold(latest, Time::min));
        let word = tokio::time::timeout_at(wake.into(), self.supervisor.listen()).await.ok().flatten();

        let now = self.clock.now();
        let mut gathered = self.supervisor.take(word, now);
        if let Some(interval) = tick_interval.filter(|_| now >= self.tick) {
            let step = interval.as_millis() as u64;
            self.tick = Time((now.0 / step + 1) * step);
            gathered.inputs.push((Input::Evidence(Evidence::Tick), Duration::ZERO));
            if let Some((overhead, during)) = self.meter.overhead(now, self.supervisor.pids()) {
                self.planner.charge_overhead(overhead, during);
            }
        }
        if gathered.node_reader_replaced {
            self.planner.forget_node_requests();
        }
        self.ends = gathered.ends;
        if self.ends.iter().any(Ended::may_have_had_a_qp_fail) {
            self.planner.note_failed_process();
        }
        let events = self.take_inputs(now, gathered.inputs);
        let orders = self.planner.orders(now, self.watch.borrow().detector());
        self.planned = self.planner.next_deadline(now);
        self.supervisor.dispatch(orders, now);
        events
    }

    fn take_inputs(&mut self, now: Time, inputs: Vec<(Input, Duration)>) -> Vec<Event> {
        let mut watch = self.watch.borrow_mut();
        // The wall clock can be set, and events carry its time.
        watch.rules_mut().epoch = jiff::Timestamp::now().checked_sub(now - Time::default()).unwrap_or_default();
        let mut events = Vec::new();
        for (input, mut cost) in inputs {
            let begun = thread_cpu_time();
            events.extend(watch.observe(now, &input));
            if !cost.is_zero() {
                cost += thread_cpu_time().saturating_sub(begun);
                self.meter.count(cost);
            }
            self.planner.take(now, &input, cost, watch.detector());
            match &mut self.tap {
                Some(tap) => tap(now, &input),
                None => self.recent.borrow_mut().keep(now, input, watch.detector()),
            }
        }
        events
    }

    /// Whether every process found at the start has had its first look.
    pub fn settled(&self) -> bool {
        self.watch.borrow().detector().is_settled()
    }

    /// The pids of the live readers, whose cost is the agent's own.
    pub fn reader_pids(&self) -> Vec<Pid> {
        self.supervisor.pids().collect()
    }
}

fn search(config: &Config, rules: &Rules, keeps_port_record: bool) -> anyhow::Result<Search> {
    let ports = if keeps_port_record {
        ports::Setup::new(config.sysfs(), &config.state_dir(), &config.ports).writing_the_record()
    } else {
        let state_dir = config.daemon.state_dir.clone().unwrap_or(crate::config::NODE_STATE_DIR.into());
        ports::Setup::new(config.sysfs(), &state_dir, &config.ports)
    };
    // Readers run in `/`.
    let absolute = |path: &std::path::Path| {
        Ok(std::path::absolute(path).with_context(|| format!("cannot make {path:?} an absolute path"))?.into())
    };
    let interval = rules.check.map_or(rules.watch.interval.0, |whole| whole.0 / 10);
    Ok(Search {
        parents: config.watch.paths.iter().map(|path| absolute(path)).collect::<anyhow::Result<_>>()?,
        sysfs: absolute(config.sysfs())?,
        exclude_users: config.watch.exclude_users.clone(),
        exclude_commands: config.watch.exclude_commands.clone(),
        job_variables: config.watch.job_variables.clone(),
        stacks: config.watch.stacks,
        period: interval.clamp(Duration::from_millis(200), Duration::from_secs(1)),
        ports,
    })
}
