//! What the kernel shows of threads that cannot be killed. It reads no file that waits for their memory lock.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::config::Config;
use model::report::SCHEMA;
use sys::dir::{make_dir, prune};
use sys::file;

const MOST_THREADS: usize = 1024;
const MOST_FILES: usize = 100;

/// Every thread of the node that is in an uninterruptible wait, since one of them may hold what the job waits for.
pub fn blocked_threads() -> anyhow::Result<Vec<Value>> {
    let threads = glob::glob("/proc/[0-9]*/task/[0-9]*")?.flatten();
    let describe = |dir: PathBuf| {
        let read = |name| fs::read(dir.join(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        let status = read("status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let number = |name| field(name)?.split_whitespace().next()?.parse::<u32>().ok();
        field("State:")?.starts_with('D').then(|| {
            json!({
                "pid": number("Tgid:"), "tid": number("Pid:"), "uid": number("Uid:"), "command": field("Name:"),
                "cgroup": read("cgroup"), "wchan": read("wchan"),
            })
        })
    };
    Ok(threads.filter_map(describe).take(MOST_THREADS).collect())
}

/// Adds each thread's kernel stack, as far as they come within a second: a process in `exec` withholds its own.
pub fn add_stacks(threads: &mut [Value]) {
    let paths: Vec<_> = threads.iter().map(|it| format!("/proc/{}/task/{}/stack", it["pid"], it["tid"])).collect();
    let (send, stacks) = std::sync::mpsc::channel();
    std::thread::spawn(move || paths.iter().try_for_each(|path| send.send(fs::read_to_string(path).ok())));
    for (thread, stack) in
        threads.iter_mut().zip(std::iter::from_fn(|| stacks.recv_timeout(std::time::Duration::from_secs(1)).ok()))
    {
        thread["stack"] = stack.into();
    }
}

/// For root alone, as it shows other users' processes.
pub fn save(config: &Config, job: &str, threads: Vec<Value>, report: Option<Value>) -> anyhow::Result<PathBuf> {
    let (dir, now) = (config.state_dir().join("unkillable"), jiff::Timestamp::now());
    make_dir(&dir, 0o700)?;
    prune(&dir, MOST_FILES - 1);
    let path = dir.join(format!("{job}.{}.json", now.as_millisecond()));
    let evidence = json!({"schema": SCHEMA, "time": now, "job": job, "blocked": threads, "report": report});
    file::replace(&path, format!("{evidence:#}\n").as_bytes(), 0o600)?;
    Ok(path)
}
