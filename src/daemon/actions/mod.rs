//! A site's commands, run on chosen events.

mod episodes;
mod hung;
mod plan;
mod run;
mod turn;

use std::rc::Rc;

use tokio::sync::broadcast::error::RecvError;
use tokio::task::spawn_local;

use self::episodes::Episodes;
use self::plan::{Plan, Step};
use self::run::Runner;
use super::hub::Hub;
use super::inquiries::Inquiries;
use super::summaries::Summaries;
use model::report::Scope;

pub async fn serve(hub: Rc<Hub>, inquiries: Rc<Inquiries>, summaries: Rc<Summaries>) {
    let (mut events, mut plan, mut episodes) = (hub.events.subscribe(), Plan::default(), Episodes::default());
    let runner = Runner::new(hub.clone(), inquiries, summaries);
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
            for action in config.action.iter().filter(|action| episodes.take(action, event)) {
                plan.forget_runs_for(action, event);
            }
            plan.take(now, event, &config.action);
        }
        for step in plan.due(now, &config.action, || hub.overview(&Scope::default())) {
            match step {
                Step::Run(action, event) => {
                    let recovery = episodes.recovery(&action, &event);
                    spawn_local(runner.clone().run(action, *event, recovery));
                }
                Step::Limited(action) => hub.journal.say(format!(
                    "action {} has reached its max_per_hour of {}, and skips further events",
                    action.name(),
                    action.max_per_hour
                )),
            }
        }
    }
}
