//! One look with no daemon.

use std::time::Duration;

use super::Pipeline;
use crate::config::Config;
use crate::watch::Input;
use detect::Rules;
use model::evidence::Evidence;
use model::report::{Report, Scope};
use model::units::{Span, Time};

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
        self.pipeline.watch.borrow().detector().rules().clone()
    }

    /// Passes all evidence on as well.
    pub fn tap(&mut self, tap: impl FnMut(Time, &Input) + 'static) {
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
            let detector = watch.detector();
            let examined = detector.examined();
            progress(now - Time::default(), examined);
            if first_pass && examined.0 > most_read {
                (last_first_look, most_read) = (now, examined.0);
            }
            first_pass &= examined.0 < examined.1 || !detector.is_settled();
            let may_change = || detector.has_open_questions(now) || pipeline.planner.awaits_an_answer(now, detector);
            let is_done = now >= end && detector.is_settled() && !may_change();
            if is_done || now >= last_first_look + interval + OVERTIME {
                break;
            }
        }
        let (now, mut watch) = (pipeline.clock.now(), pipeline.watch.borrow_mut());
        let tick = Input::Evidence(Evidence::Tick);
        pipeline.tap.iter_mut().for_each(|tap| tap(now, &tick));
        watch.observe(now, &tick);
        watch.report(now, &scope, all)
    }
}
