//! One look with no daemon.

use std::time::Duration;

use super::Pipeline;
use crate::config::Config;
use crate::report::{Report, Scope};
use crate::units::{Span, Time};
use crate::watch::Rules;
use crate::watch::evidence::Evidence;

/// How long past its interval a check waits for what is still undecided.
const OVERTIME: Duration = Duration::from_secs(4);
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

pub struct Check {
    pipeline: Pipeline,
    interval: Duration,
    scope: Scope,
}

/// Watches for `interval`, as `check` does.
pub async fn check(config: &Config, interval: Duration, job: Option<&str>) -> anyhow::Result<Report> {
    Ok(Check::start(config, interval, job)?.run(false, |_, _| {}).await)
}

impl Check {
    pub fn start(config: &Config, interval: Duration, job: Option<&str>) -> anyhow::Result<Self> {
        let job = job.map(str::to_owned);
        let mut pipeline = Pipeline::with(config, config.host(), Some(Span(interval)), job.clone())?;
        pipeline.tap = Some(Box::new(|_, _| {}));
        Ok(Self { pipeline, interval, scope: Scope { uid: None, job } })
    }

    pub fn rules(&self) -> Rules {
        self.pipeline.watch.borrow().rules().clone()
    }

    /// Passes all evidence on as well.
    pub fn tap(&mut self, tap: impl FnMut(Time, &Evidence) + 'static) {
        self.pipeline.tap = Some(Box::new(tap));
    }

    /// `progress` gets the time so far, and how many QPs have been read of how many.
    pub async fn run(self, all: bool, mut progress: impl FnMut(Duration, (usize, usize))) -> Report {
        let Self { mut pipeline, interval, scope } = self;
        let end = Time::default() + interval;
        // A large node's first pass can outlast the interval, and its last QP needs a whole one too.
        let (mut last_first_look, mut most_read, mut first_pass) = (Time::default(), 0, true);
        loop {
            let now = pipeline.clock.now();
            let soon = now + PROGRESS_EVERY;
            pipeline.step_until(if now < end { soon.min(end) } else { soon }).await;
            let (now, watch) = (pipeline.clock.now(), pipeline.watch.borrow());
            let examined = watch.examined();
            progress(now - Time::default(), examined);
            if first_pass && examined.0 > most_read {
                (last_first_look, most_read) = (now, examined.0);
            }
            first_pass &= examined.0 < examined.1 || !watch.is_settled();
            if now >= end && watch.is_settled() && !watch.has_open_questions()
                || now >= last_first_look + interval + OVERTIME
            {
                break;
            }
        }
        let (now, mut watch) = (pipeline.clock.now(), pipeline.watch.borrow_mut());
        pipeline.tap.iter_mut().for_each(|tap| tap(now, &Evidence::Tick));
        watch.observe(now, &Evidence::Tick);
        watch.report(now, &scope, all)
    }
}
