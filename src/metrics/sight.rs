//! Which processes qpwatch can no longer read the queues of.

use std::collections::BTreeSet;

use model::report::{JobState, Process, Report, Visibility};
use model::units::Pid;

/// Remembers which processes were observed, since one that never published its queues is no loss.
#[derive(Default)]
pub struct Sight {
    once_observed: BTreeSet<Pid>,
}

impl Sight {
    /// The processes whose VFS does not answer, and those that were observed and now cannot be.
    pub fn lost<'a>(&mut self, report: &'a Report) -> Vec<&'a Process> {
        let suspended_jobs = report.jobs.iter().filter(|job| job.state == JobState::Suspended);
        let suspended: BTreeSet<_> = suspended_jobs.map(|job| &job.owner).collect();
        let observed_before = std::mem::take(&mut self.once_observed);
        let mut lost = Vec::new();
        for process in &report.processes {
            let was_observed = observed_before.contains(&process.pid);
            if was_observed || process.visibility == Visibility::Observed {
                self.once_observed.insert(process.pid);
            }
            let is_lost = match process.visibility {
                Visibility::Unresponsive => !suspended.contains(&process.owner),
                Visibility::Denied | Visibility::NoVfs => was_observed,
                _ => false,
            };
            if is_lost {
                lost.push(process);
            }
        }
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::example;

    #[test]
    fn a_process_is_lost_until_it_is_seen_again_and_a_suspended_job_is_not() {
        let (mut sight, mut report) = (Sight::default(), example::report());
        let mut lost_with = |visibility, state| {
            report.processes[0].visibility = visibility;
            report.jobs[1].state = state;
            sight.lost(&report).iter().map(|process| process.pid.0).collect::<Vec<_>>()
        };
        assert_eq!(lost_with(Visibility::NoVfs, JobState::Working), [0; 0]);
        assert_eq!(lost_with(Visibility::Observed, JobState::Working), [0; 0]);
        assert_eq!(lost_with(Visibility::NoVfs, JobState::Working), [4100]);
        assert_eq!(lost_with(Visibility::Denied, JobState::Working), [4100]);
        assert_eq!(lost_with(Visibility::Unresponsive, JobState::Working), [4100]);
        assert_eq!(lost_with(Visibility::Unresponsive, JobState::Suspended), [0; 0]);
        assert_eq!(lost_with(Visibility::Observed, JobState::Working), [0; 0]);
    }
}
