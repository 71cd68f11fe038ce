//! What this node's Slurm and enroot have been told about qpwatch.

use std::path::{Path, PathBuf};

use super::child;
use crate::bridge::library::FILE_NAME;
use crate::config::Config;
use sys::user::own_uid;

pub const PACKAGE_DIR: &str = "/usr/lib/qpwatch";
const CONF_DIRS: [&str; 5] = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc", "/opt/slurm/etc"];
const ENROOT_DIRS: [&str; 2] = ["/etc/enroot", "/usr/local/etc/enroot"];
/// Followed from one file and those that it includes. This also ends a file that includes itself.
const MAX_INCLUDES: usize = 64;
const NOBODY: u32 = 65534;

#[derive(Default)]
pub struct Slurm {
    pub plugstack_conf: PathBuf,
    /// The words of its lines and of those that it includes, in the order in which Slurm loads them.
    pub plugstack: Vec<Vec<String>>,
    /// What `srun` says about the plugin when it starts.
    pub complaint: Option<String>,
    /// Why the bridge cannot be preloaded.
    pub bridge_error: Option<String>,
    /// A TaskProlog that preloads the bridge.
    pub task_prolog: Option<String>,
    pub prolog_calls_hook: bool,
    pub enroot_mounts_bridge: bool,
    pub enroot_sets_preload: bool,
}

impl Slurm {
    /// Empty on a node without Slurm, and `None` if a file does not answer.
    pub async fn read(config: &Config) -> Option<Self> {
        let named = std::env::var_os("SLURM_CONF").map(PathBuf::from).or(config.hook.slurm_conf.clone());
        let usual = CONF_DIRS.map(|dir| Path::new(dir).join("slurm.conf"));
        let candidates: Vec<_> = named.into_iter().chain(usual).collect();
        let existing = child::access(&candidates).await?;
        let Some(slurm_conf) = candidates.iter().find(|file| existing.contains_key(*file)) else {
            return Some(Self::default());
        };

        let settings = lines_with_includes(slurm_conf).await?;
        let plugstack_conf = slurm_conf.with_file_name("plugstack.conf");
        let plugstack_conf = values(&settings, "PlugStackConfig").last().map_or(plugstack_conf, PathBuf::from);
        let plugstack = lines_with_includes(&plugstack_conf).await?.iter().map(|line| words(line)).collect();
        let mut slurm = Self { plugstack_conf, plugstack, ..Self::default() };

        for script in values(&settings, "TaskProlog") {
            let text = child::text(script).await?;
            if mentions(&text, FILE_NAME) || mentions(&text, "qpwatch-task-prolog") {
                slurm.task_prolog = Some(script.into());
            }
        }
        for script in values(&settings, "Prolog") {
            slurm.prolog_calls_hook |= mentions(&child::text(script).await?, "qpwatch");
        }
        for dir in ENROOT_DIRS {
            slurm.enroot_mounts_bridge |= mentions(&child::text(format!("{dir}/mounts.d/*.fstab")).await?, "qpwatch");
            slurm.enroot_sets_preload |= mentions(&child::text(format!("{dir}/environ.d/*.env")).await?, FILE_NAME);
        }
        if slurm.first_mention().is_some() {
            slurm.complaint = complaint(config, slurm_conf).await?;
        }
        if slurm.first_mention().is_some() || slurm.task_prolog.is_some() {
            slurm.bridge_error = try_preload(&slurm.bridge()).await?.err();
        }
        Some(slurm)
    }

    /// The line of plugstack.conf by which the site chose the plugin.
    pub fn first_mention(&self) -> Option<&[String]> {
        self.plugstack.iter().find(|line| line.iter().any(|word| word.contains("qpwatch"))).map(Vec::as_slice)
    }

    /// Where in `plugstack` the plugin with this in its file's name is loaded.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.plugstack.iter().position(|line| match line.as_slice() {
            [kind, path, ..] if kind == "optional" || kind == "required" => {
                path.rsplit('/').next().is_some_and(|file| file.contains(name))
            }
            _ => false,
        })
    }

    pub fn bridge(&self) -> String {
        let argument = self.position("qpwatch").and_then(|line| self.plugstack[line].get(2));
        argument.cloned().unwrap_or(format!("{PACKAGE_DIR}/{FILE_NAME}"))
    }
}

/// The lines of a file without comments, each `include` followed by the lines that it stands for.
async fn lines_with_includes(file: &Path) -> Option<Vec<String>> {
    let read_reversed = async |pattern: PathBuf| {
        let text = child::text(&pattern).await?;
        Some(text.rsplit('\n').map(|line| (uncommented(line).to_owned(), pattern.clone())).collect::<Vec<_>>())
    };
    let mut pending = read_reversed(file.into()).await?;
    let mut lines = Vec::new();
    let mut includes = 0;
    while let Some((line, source)) = pending.pop() {
        if let [keyword, pattern, ..] = words(&line).as_slice()
            && keyword.eq_ignore_ascii_case("include")
            && includes < MAX_INCLUDES
        {
            includes += 1;
            pending.extend(read_reversed(source.parent()?.join(pattern)).await?);
        }
        lines.push(line);
    }
    Some(lines)
}

fn uncommented(line: &str) -> &str {
    line.split_once('#').map_or(line, |(before, _)| before)
}

/// As in Slurm, a carriage return stays part of its word.
fn words(line: &str) -> Vec<String> {
    line.split([' ', '\t']).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn mentions(text: &str, name: &str) -> bool {
    text.lines().any(|line| uncommented(line).contains(name))
}

/// Of a key of slurm.conf, which may be given more than once.
fn values<'a>(lines: &'a [String], key: &str) -> impl Iterator<Item = &'a str> {
    let pairs = lines.iter().filter_map(|line| line.split_once('='));
    pairs
        .filter(move |(name, _)| name.trim().eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim().trim_matches('"'))
}

/// `srun` loads the plugins before it reads its options, and needs no controller to print its version.
async fn complaint(config: &Config, slurm_conf: &Path) -> Option<Option<String>> {
    let mut srun = child::shell("exec srun --version 2>&1");
    let said = child::printed_by(srun.env("PATH", config.tools().path()).env("SLURM_CONF", slurm_conf)).await?;
    Some(said.lines().find(|line| line.contains("qpwatch")).map(String::from))
}

/// The trial that the plugin makes before each task, and like that one not as root.
async fn try_preload(bridge: &str) -> Option<Result<(), String>> {
    let mut trial = child::shell(
        r#"[ -r "$1" ] || { echo it is missing, or users may not read it; exit; }
        LD_PRELOAD=$1 /bin/sh -c 'echo ok' 2>&1 || echo a shell that loads it fails"#,
    );
    if own_uid() == 0 {
        trial.uid(NOBODY).gid(NOBODY);
    }
    let said = child::printed_by(trial.arg(bridge).current_dir("/")).await?;
    Some(if said == "ok\n" { Ok(()) } else { Err(said.lines().next().unwrap_or_default().into()) })
}
