//! Joins the readers to the core. `check`, `record` and the daemon all drive this.

mod check;
mod clock;
mod crew;
mod meter;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;

pub use self::check::{Check, check};
pub use self::clock::Clock;
use self::crew::Crew;
use self::meter::Meter;
use crate::config::Config;
use crate::node::discovery::Search;
use crate::node::ports;
use crate::recording::recent::Recent;
use crate::report::Event;
use crate::units::{Pid, Span, Time};
use crate::watch::evidence::Evidence;
use crate::watch::{Rules, Watch};

type Tap = Box<dyn FnMut(Time, &Evidence)>;

pub struct Pipeline {
    pub watch: Rc<RefCell<Watch>>,
    pub clock: Clock,
    /// The evidence of the last moments, from which a stall's recording is cut.
    pub recent: Rc<RefCell<Recent>>,
    crew: Crew,
    /// Gets all evidence in place of `recent`.
    tap: Option<Tap>,
    /// When the core's plan and its next tick are due.
    planned: Time,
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
            watch: config.watch.clone(),
            ports: config.ports.clone(),
            check,
            job,
        };
        Ok(Self {
            crew: Crew::start(search(config, &rules, false)?)?,
            clock: Clock::start(),
            watch: Rc::new(RefCell::new(Watch::new(rules))),
            recent: Rc::default(),
            tap: None,
            planned: Time::default(),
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
        (rules.watch, rules.ports) = (config.watch.clone(), config.ports.clone());
        if let Some(host) = &config.daemon.host {
            rules.host.clone_from(host);
        }
        if let Ok(search) = search(config, rules, self.keeps_port_record) {
            self.crew.search_for(search);
        }
        (self.planned, self.tick) = Default::default();
    }

    /// One turn of the sampling loop; returns at least every few seconds. Safe to cancel.
    pub async fn step(&mut self) -> Vec<Event> {
        self.step_until(self.clock.now() + Duration::from_secs(5)).await
    }

    async fn step_until(&mut self, latest: Time) -> Vec<Event> {
        let beat = self.watch.borrow().beat();
        let wake = [Some(latest), Some(self.planned), beat.map(|_| self.tick), self.crew.next_deadline()]
            .into_iter()
            .flatten()
            .min();
        let wake = self.clock.sleep_until(wake.unwrap_or(latest));
        let word = tokio::time::timeout_at(wake.into(), self.crew.listen()).await.ok().flatten();

        let now = self.clock.now();
        let mut gathered = self.crew.take(word, now);
        if let Some(beat) = beat.filter(|_| now >= self.tick) {
            let beat = beat.as_millis() as u64;
            self.tick = Time((now.0 / beat + 1) * beat);
            gathered.evidence.push((Evidence::Tick, Default::default()));
            self.meter.tick(now, self.crew.pids(), &mut self.watch.borrow_mut());
        }
        let mut watch = self.watch.borrow_mut();
        // The wall clock can be set, and events carry its time.
        watch.rules_mut().epoch = jiff::Timestamp::now().checked_sub(now - Time::default()).unwrap_or_default();
        if gathered.scout_replaced {
            watch.forget_errands();
        }
        let mut events = Vec::new();
        for (evidence, mut cost) in gathered.evidence {
            if matches!(evidence, Evidence::Look(..)) {
                self.meter.add_own_part(&mut cost);
            }
            watch.charge(&evidence, cost);
            events.extend(watch.observe(now, &evidence));
            match &mut self.tap {
                Some(tap) => tap(now, &evidence),
                None => self.recent.borrow_mut().keep(now, evidence, watch.rules()),
            }
        }
        let plan = watch.plan(now);
        self.planned = plan.next;
        self.crew.dispatch(plan.orders, now);
        events
    }

    /// Whether every process found at the start has had its first look.
    pub fn settled(&self) -> bool {
        self.watch.borrow().is_settled()
    }

    /// The pids of the live readers, whose cost is the agent's own.
    pub fn reader_pids(&self) -> Vec<Pid> {
        self.crew.pids().collect()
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
        parents: rules.watch.paths.iter().map(|path| absolute(path)).collect::<anyhow::Result<_>>()?,
        sysfs: absolute(config.sysfs())?,
        exclude_users: rules.watch.exclude_users.clone(),
        exclude_commands: rules.watch.exclude_commands.clone(),
        job_variables: rules.watch.job_variables.clone(),
        period: interval.clamp(Duration::from_millis(200), Duration::from_secs(1)),
        ports,
    })
}
