//! A site's commands, run on chosen events.

mod plan;
mod run;

use std::rc::Rc;

use tokio::sync::broadcast::error::RecvError;
use tokio::task::spawn_local;

use self::plan::{Plan, Step};
use self::run::Runner;
use super::hub::Hub;
use model::report::Scope;

pub async fn serve(hub: Rc<Hub>) {
    let (mut events, mut plan, runner) = (hub.events.subscribe(), Plan::default(), Runner::new(hub.clone()));
    loop {
        let wait = plan.next_due().map(|due| due - hub.clock.now());
        let batch = tokio::select! {
            () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => None,
            batch = events.recv() => match batch {
                Ok(batch) => Some(batch),
                Err(RecvError::Lagged(_)) => None,
                Err(RecvError::Closed) => return,
            },
        };
        let (config, now) = (hub.config.borrow().clone(), hub.clock.now());
        for event in batch.iter().flat_map(|batch| batch.iter()) {
            plan.take(now, event, &config.action);
        }
        for step in plan.due(now, &config.action, || hub.overview(&Scope::default())) {
            match step {
                Step::Run(action, event) => drop(spawn_local(runner.clone().run(action, *event))),
                Step::Limited(action) => hub.journal.say(format!(
                    "action {} has reached its max_per_hour of {}, and passes over further events",
                    action.name(),
                    action.max_per_hour
                )),
            }
        }
    }
}
