//! Plumbing that several commands share: bounded files, commands under a deadline, accounts.

pub mod command;
pub mod dir;
pub mod file;
pub mod pool;
pub mod tools;
pub mod user;
pub mod words;

use model::units::Pid;

/// The scheduler's name for this node where it has given one, else the short host name.
pub fn host_name() -> String {
    std::env::var("SLURMD_NODENAME").ok().filter(|name| !name.is_empty()).unwrap_or_else(|| {
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        name.split('.').next().unwrap_or_default().to_owned()
    })
}

/// Runs asynchronous work on this thread, and does not wait for blocking calls that it left behind.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    outcome
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The CPU time of all of a process's threads, also those that have ended.
pub fn process_cpu_time(pid: Pid) -> Option<std::time::Duration> {
    let clock = nix::time::ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid.0 as i32)).ok()?;
    clock.now().ok().map(Into::into)
}

/// The id under which `/proc` and the system calls show the process's memory, descriptors and namespaces. That is
/// its pid, until its main thread ends before the others and takes those views with it.
pub fn live_thread(pid: Pid) -> Pid {
    /// Threads to try. The first one after the main thread is nearly always alive.
    const MOST_TRIED: usize = 64;

    // The first figure is the size of the thread's memory.
    let is_alive = |thread: &u32| {
        std::fs::read(format!("/proc/{pid}/task/{thread}/statm")).is_ok_and(|sizes| !sizes.starts_with(b"0 "))
    };
    if is_alive(&pid.0) {
        return pid;
    }
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let threads = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    threads.take(MOST_TRIED).find(is_alive).map_or(pid, Pid)
}

/// Splits the items among up to `most_threads` threads, and gives what `work` makes of each share, in order.
pub fn in_shares<I: Sync, T: Send>(items: &[I], most_threads: usize, work: impl Fn(&[I]) -> T + Sync) -> Vec<T> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(most_threads));
    std::thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(threads).max(1));
        let workers: Vec<_> = shares.map(|share| scope.spawn(|| work(share))).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
