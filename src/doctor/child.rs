//! Looks at files that may lie on a sick mount. A child does it, so each answer is `None` if it does not come in time.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::process::Command;

use sys::command;
use sys::tools::Tools;

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// Above the largest slurm.conf, which lists every node.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Access {
    pub owner: u32,
    pub mode: u32,
}

/// The paths of those programs that can be run, on the `PATH` that hooks and actions get.
pub async fn programs(tools: &Tools, names: &[&str]) -> Option<Vec<PathBuf>> {
    let script = r#"PATH=$1; shift
        for name; do
            found=$(command -v -- "$name") && [ -x "$found" ] && [ -f "$found" ] && printf '%s\n' "$found"
        done"#;
    Some(printed_by(shell(script).arg(tools.path()).args(names)).await?.lines().map(PathBuf::from).collect())
}

/// The owner and mode of those paths that exist.
pub async fn access(paths: &[PathBuf]) -> Option<BTreeMap<PathBuf, Access>> {
    let lines = printed_by(shell(r#"exec stat -L -c '%u %a %n' -- "$@""#).args(paths)).await?;
    let entry = |line: &str| {
        let mut words = line.splitn(3, ' ');
        let access = Access { owner: words.next()?.parse().ok()?, mode: u32::from_str_radix(words.next()?, 8).ok()? };
        Some((words.next()?.into(), access))
    };
    Some(lines.lines().filter_map(entry).collect())
}

/// Whether `test OPTION PATH` holds.
pub async fn test(option: &str, path: &Path) -> Option<bool> {
    Some(!printed_by(shell(r#"test "$1" "$2" && echo yes"#).arg(option).arg(path)).await?.is_empty())
}

/// The text of the files that match a pattern, one after the other.
pub async fn text(pattern: impl AsRef<OsStr>) -> Option<String> {
    printed_by(shell(r#"IFS=; for file in $1; do [ -f "$file" ] && cat -- "$file" && echo; done"#).arg(pattern)).await
}

pub fn shell(script: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, "sh"]).env("PATH", "/usr/bin:/bin");
    shell
}

pub async fn printed_by(program: &mut Command) -> Option<String> {
    let output = command::run(program, b"", TIMEOUT, MAX_OUTPUT_BYTES).await.ok()?;
    output.status.map(|_| String::from_utf8_lossy(&output.stdout).into_owned())
}
