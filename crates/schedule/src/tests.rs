//! The scheduler on a clock that only the test moves, with reads that cost what the test says.

use super::*;

const STEP: Duration = Duration::from_secs(1);

struct Node {
    scheduler: Scheduler,
    now: Time,
    costs: BTreeMap<Task, Duration>,
    /// Every read so far, with its time.
    reads: Vec<(Time, Task)>,
}

impl Node {
    fn new(cpu_budget: f64) -> Self {
        let (interval, stuck_after) = (Duration::from_secs(1), Duration::from_secs(10));
        let scheduler = Scheduler::new(Settings { interval, stuck_after, cpu_budget: Some(cpu_budget) });
        Self { scheduler, now: Time(0), costs: BTreeMap::new(), reads: Vec::new() }
    }

    /// Each read comes with its cost in microseconds. Suspects are urgent, and are wanted every second.
    fn add(&mut self, id: u64, user: u32, reads: &[(Read, u64)]) {
        let mut needs = Vec::new();
        for &(read, micros) in reads {
            let (task, urgent) = (Task::Process(ProcId(id), read), read == Read::Suspects);
            self.costs.insert(task.clone(), Duration::from_micros(micros));
            needs.push(Need { task, by: Time(0), gap: Duration::from_secs(urgent.into()), urgent });
        }
        self.scheduler.set_process_needs(ProcId(id), user, needs);
    }

    /// Forgets the earlier reads.
    fn run(&mut self, seconds: u64) {
        self.reads.clear();
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            while let started @ [_, ..] = &self.scheduler.start_due(self.now)[..] {
                for task in started {
                    self.scheduler.finish(task, self.costs[task], Outcome::Done);
                    self.reads.push((self.now, task.clone()));
                }
            }
            self.now = self.now + STEP;
        }
    }

    fn count(&self, id: u64, read: Read) -> usize {
        self.reads.iter().filter(|(_, task)| *task == Task::Process(ProcId(id), read)).count()
    }

    /// In percent of a core, over a run of `seconds`.
    fn spent(&self, seconds: u64, counted: impl Fn(&Task) -> bool) -> f64 {
        let tasks = self.reads.iter().map(|(_, task)| task).filter(|task| counted(task));
        100.0 * tasks.map(|task| self.costs[task].as_secs_f64()).sum::<f64>() / seconds as f64
    }
}

#[test]
fn sweeps_come_after_100_times_their_cost_but_within_the_interval_and_half_of_stuck_after() {
    for (micros, sweeps_a_minute) in [(10, 60), (300, 20), (1500, 12)] {
        let mut node = Node::new(5.0);
        (0..100).for_each(|id| node.add(id, 1, &[(Read::Sweep, micros)]));
        node.run(10);
        node.run(60);
        assert_eq!([0, 99].map(|id| node.count(id, Read::Sweep)), [sweeps_a_minute; 2], "{micros} µs");
    }
}

#[test]
fn the_budget_is_a_ceiling_in_the_long_run_and_every_process_gets_its_turn() {
    for cpu_budget in [0.1, 1.0, 5.0] {
        let mut node = Node::new(cpu_budget);
        (0..64).for_each(|id| node.add(id, id as u32 % 3, &[(Read::Sweep, 10_000), (Read::Listing, 10_000)]));
        node.run(1000);
        node.run(3000);
        let spent = node.spent(3000, |_| true);
        assert!((0.95 * cpu_budget..1.02 * cpu_budget).contains(&spent), "{spent}% of {cpu_budget}%");
        assert!((0..64).all(|id| node.count(id, Read::Sweep) > 0), "at {cpu_budget}%");
    }
}

#[test]
fn a_burst_may_take_five_minutes_of_the_budget() {
    let mut node = Node::new(5.0);
    (0..100).for_each(|id| node.add(id, 1, &[(Read::Suspects, 100_000)]));
    node.run(10);
    let seconds = node.spent(100, |_| true);
    assert!((15.0..16.0).contains(&seconds), "{seconds} s");
}

#[test]
fn suspects_are_read_on_time_when_sweeps_have_spent_what_they_may() {
    let mut node = Node::new(1.0);
    (0..64).for_each(|id| node.add(id, 1, &[(Read::Sweep, 10_000)]));
    node.run(600);
    node.add(100, 1, &[(Read::Suspects, 20_000)]);
    node.run(20);
    assert_eq!(node.count(100, Read::Suspects), 20);
}

#[test]
fn listings_keep_a_fifth_of_the_budget_however_much_else_is_wanted() {
    let mut node = Node::new(1.0);
    (0..64).for_each(|id| node.add(id, 1, &[(Read::Suspects, 5000), (Read::Sweep, 5000), (Read::Listing, 5000)]));
    node.run(1000);
    node.run(2000);
    let listings = node.spent(2000, |task| matches!(task, Task::Process(_, Read::Listing)));
    assert!((0.19..0.22).contains(&listings), "{listings}%");
    assert!(node.spent(2000, |_| true) < 1.02);
}

#[test]
fn a_user_with_endless_suspects_and_queues_takes_nothing_from_another() {
    let mut node = Node::new(5.0);
    (0..200).for_each(|id| node.add(id, 1, &[(Read::Suspects, 50_000), (Read::Sweep, 300_000)]));
    node.add(1000, 2, &[(Read::Suspects, 1000), (Read::Sweep, 1000), (Read::Listing, 1000)]);
    node.run(300);
    node.run(600);
    let [suspects, sweeps] = [Read::Suspects, Read::Sweep].map(|read| node.count(1000, read));
    assert!(suspects == 600 && sweeps >= 120, "{suspects} and {sweeps}");
    assert!(node.spent(600, |_| true) < 5.1);
}

#[test]
fn a_source_gets_one_request_at_a_time_and_an_unfinished_sweep_goes_on_at_once() {
    let mut node = Node::new(5.0);
    let task = |read| Task::Process(ProcId(1), read);
    node.add(1, 1, &[(Read::Sweep, 1), (Read::Listing, 1), (Read::Activity, 1)]);
    assert_eq!(node.scheduler.start_due(Time(0)), [task(Read::Listing), task(Read::Activity)]);
    assert_eq!(node.scheduler.start_due(Time(500)), []);
    node.scheduler.finish(&task(Read::Listing), Duration::ZERO, Outcome::Done);
    assert_eq!(node.scheduler.start_due(Time(500)), [task(Read::Sweep)]);
    node.scheduler.finish(&task(Read::Sweep), Duration::ZERO, Outcome::Unfinished);
    assert_eq!(node.scheduler.start_due(Time(500)), [task(Read::Sweep)]);
    node.scheduler.remove_process(ProcId(1));
    assert_eq!((node.scheduler.start_due(Time(90_000)), node.scheduler.running().count()), (vec![], 0));
}
