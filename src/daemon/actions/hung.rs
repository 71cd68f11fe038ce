//! Holds an action on `hung` back until the job has been hung for long enough, and its nodes say so once more.

use tokio::time::timeout;

use crate::config::Action;
use crate::daemon::inquiries::{Answer, Inquiries};
use crate::gather::inquiry::Finding;
use crate::pipeline::Clock;
use model::report::Event;
use model::units::Span;

/// What the last inquiry found, or `None` if the hang has ended first.
pub async fn confirm(inquiries: &Inquiries, clock: &Clock, action: &Action, event: &Event) -> Option<Finding> {
    let owner = event.owner.as_ref()?;
    let mut answers = inquiries.answers(owner)?;
    let allows = |answer: &Answer| answer.finding.hung && (answer.finding.certain || action.when_uncertain);
    let after = action.after.map(|after| after.0).unwrap_or_default();
    let mut wait = after.saturating_sub(Span::of(event.quiet_s.unwrap_or_default()).0);
    loop {
        let is_interrupted = timeout(wait, answers.wait_for(|answer| !allows(answer))).await.is_ok();
        if !is_interrupted {
            let due = clock.now();
            inquiries.ask_again(owner);
            let fresh = answers.wait_for(|answer| answer.asked >= due).await.ok()?;
            if allows(&fresh) {
                return Some(fresh.finding.clone());
            }
        }
        // Time under a debugger, or beside a step that works, does not count.
        answers.wait_for(allows).await.ok()?;
        wait = after;
    }
}
