use std::time::Duration;

use super::*;
use model::report::JobState;

fn event(kind: EventKind, second: i64, qp: u32) -> Event {
    let time = Timestamp::from_second(second).unwrap();
    let (pid, qp_num, path) = (Some(Pid(7)), Some(QpNum(qp)), Some(format!("/ep/{qp}")));
    Event { pid, qp_num, path, rank: Some(3), stalled_s: Some(10.0), ..Event::new(kind, time, "n1", String::new()) }
}

fn after(events: impl IntoIterator<Item = Event>) -> Summary {
    let owner = Workload { uid: 1001, job: Some("9912".into()), ..Workload::default() };
    let mut summary = Summary::new(owner, "n1", Timestamp::UNIX_EPOCH);
    events.into_iter().for_each(|event| summary.note(&event));
    summary
}

#[test]
fn a_stall_that_is_confirmed_and_reported_again_stays_one_stall() {
    use EventKind::*;
    let summary = after([event(Unconfirmed, 20, 1), event(Stuck, 30, 1), event(Stuck, 50, 1), event(Gone, 70, 1)]);
    assert_eq!(
        summary.line(),
        "job 9912 of uid 1001 on n1: watched for 0 s of 70 s; 1 stall; stuck QP 0x1 of rank 3 for 60 s from 1970-01-01T00:00:10Z"
    );
}

#[test]
fn a_stall_whose_end_had_no_event_is_over_once_its_rank_is_shown_healthy() {
    let mut summary = after([event(EventKind::Stuck, 20, 1)]);
    let mut recovered = |counts| {
        let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
        let rank = Process { counts, ..serde_json::from_value(rank).unwrap() };
        summary.observe(Timestamp::from_second(60).unwrap(), Duration::ZERO, None, &[&rank]);
        summary.summary.stalls[0].recovered()
    };
    let counts = |idle, suspect| model::report::Counts { idle, suspect, ..Default::default() };
    assert_eq!([counts(0, 0), counts(3, 1), counts(4, 0)].map(&mut recovered), [false, false, true]);
}

#[test]
fn a_qps_error_is_over_once_the_job_communicates_again() {
    let error = Event { path: None, stalled_s: None, ..event(EventKind::QpError, 20, 1) };
    let mut summary = after([error.clone()]);
    let mut is_over = |state| {
        let job = Job { state, ..Job::default() };
        summary.observe(Timestamp::from_second(60).unwrap(), Duration::ZERO, Some(&job), &[]);
        summary.summary.stalls[0].recovered()
    };
    assert_eq!([JobState::Waiting, JobState::Communicating].map(&mut is_over), [false, true]);

    let resumed = Event::new(EventKind::Resumed, Timestamp::from_second(30).unwrap(), "n1", String::new());
    assert!(after([error, resumed]).summary.stalls[0].recovered());
}

#[test]
fn the_picture_of_a_hang_outlasts_a_restart_and_the_ranks_exits_but_not_new_progress() {
    let mut summary = after([Event::new(EventKind::Quiet, Timestamp::UNIX_EPOCH, "n1", String::new())]);
    let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
    let rank: Process = serde_json::from_value(rank).unwrap();
    let mut kept = |state, quiet, ranks| {
        let job = Job { state, quiet, ..Job::default() };
        summary.observe(Timestamp::UNIX_EPOCH, Duration::ZERO, Some(&job), &vec![&rank; ranks]);
        (summary.jobs[0].quiet, summary.processes.len(), summary.summary.stalls[0].recovered())
    };
    assert_eq!(kept(JobState::Waiting, true, 3), (true, 3, false));
    assert_eq!(kept(JobState::Waiting, false, 3), (true, 3, false));
    assert_eq!(kept(JobState::Waiting, true, 1), (true, 3, false));
    assert_eq!(kept(JobState::Working, false, 1), (false, 1, true));
}

#[test]
fn a_look_at_ranks_that_are_exiting_does_not_lose_the_jobs_size() {
    let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
    let (rank, mut summary): (Process, _) = (serde_json::from_value(rank).unwrap(), after([]));
    for job in [Some(&Job { size: Some(4), ..Job::default() }), None] {
        summary.observe(Timestamp::UNIX_EPOCH, Duration::ZERO, job, &[&rank]);
    }
    assert_eq!(summary.jobs[0].size, Some(4));
}

#[test]
fn a_hang_is_kept_until_the_job_resumes() {
    let event = |kind, second| {
        let blank = Event::new(kind, Timestamp::from_second(second).unwrap(), "n1", String::new());
        Event { quiet_s: Some(300.0), ..blank }
    };
    let hung = after([event(EventKind::Quiet, 400), event(EventKind::Hung, 410)]).summary;
    assert_eq!((hung.hang.unwrap().since.as_second(), hung.stalls.len()), (110, 1));
    assert!(after([event(EventKind::Hung, 410), event(EventKind::Resumed, 500)]).summary.hang.is_none());
}

#[test]
fn at_the_limit_the_stall_that_lasts_displaces_one_that_recovered() {
    let passing = (0..500).flat_map(|qp| [event(EventKind::Stuck, 20, qp), event(EventKind::Recovered, 21, qp)]);
    let History { stalls, stalls_omitted, .. } = after(passing.chain([event(EventKind::Stuck, 90, 999)])).summary;
    assert_eq!((stalls.len(), stalls_omitted), (200, 301));
    assert_eq!(stalls.iter().find(|stall| !stall.recovered()).unwrap().qp_num, Some(QpNum(999)));
}
