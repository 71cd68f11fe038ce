//! Holds a hook to its deadline. The work is a child's, which tells its parent how the hook is to end.

use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{Instant, timeout_at};

use sys::command::Group;

/// Leaves time, of the 5 s that are promised, to start and to tell the journal.
const DEADLINE: Duration = Duration::from_millis(4400);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    pub code: u8,
    /// For standard output.
    pub line: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Word {
    /// Probes need this much more time.
    Extend(Duration),
    /// How to end even if the rest of the work hangs or fails.
    Decided(Ending),
    End(Ending),
    /// The work has failed, and the child has said why.
    GaveUp,
}

/// In the child.
pub fn tell(word: &Word) {
    // A parent that has left has already ended the hook.
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(word).unwrap_or_default());
}

/// Runs this same command line again as the child. It holds none of the scheduler's pipes, and is not waited for.
pub async fn supervise() -> anyhow::Result<Ending> {
    let (mut deadline, mut decided) = (Instant::now() + DEADLINE, None);
    let mut command = Command::new("/proc/self/exe");
    command.arg0("qpwatch").args(["hook", "--worker"]).args(std::env::args_os().skip(2));
    let mut worker = Group::spawn(&mut command)?;
    let mut words = BufReader::new(worker.child.stdout.take().context("no pipe")?).lines();
    let mut remarks = BufReader::new(worker.child.stderr.take().context("no pipe")?).lines();
    loop {
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(deadline) => return decided.context("it did not finish in time"),
            Ok(Some(remark)) = remarks.next_line() => drop(writeln!(std::io::stderr(), "{remark}")),
            word = words.next_line() => {
                let Some(word) = word.ok().flatten().and_then(|word| serde_json::from_str(&word).ok()) else {
                    return decided.context("it ended unexpectedly");
                };
                let ending = match word {
                    Word::Extend(more) => {
                        deadline += more;
                        continue;
                    }
                    Word::Decided(ending) => {
                        decided = Some(ending).filter(|ending| ending.code != 0);
                        continue;
                    }
                    Word::End(ending) => ending,
                    Word::GaveUp => decided.unwrap_or_default(),
                };
                let last = deadline.min(Instant::now() + Duration::from_millis(100));
                while let Ok(Ok(Some(remark))) = timeout_at(last, remarks.next_line()).await {
                    let _ = writeln!(std::io::stderr(), "{remark}");
                }
                return Ok(ending);
            }
        }
    }
}
