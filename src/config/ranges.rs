//! Which values make sense, for the file and for the flags that stand for its keys.

use std::path::PathBuf;
use std::time::Duration;

use super::Config;
use model::report::Visibility;
use model::units::Span;

/// Parses the time between two looks.
pub fn interval(text: &str) -> Result<Span, String> {
    text.parse().and_then(|span| not_too_often(span).map(|()| span))
}

/// Parses a duration above zero.
pub fn positive(text: &str) -> Result<Span, String> {
    text.parse().and_then(|span| above_zero(span).map(|()| span))
}

/// The first senseless value: its section, its key if that is known, and what is wrong.
pub fn fault(config: &Config) -> Option<(&'static str, Option<&'static str>, String)> {
    let (daemon, watch) = (&config.daemon, &config.watch);
    let budget = watch.cpu_budget > 0.0 && watch.cpu_budget <= 100.0;
    // A bare 90 means seconds, and would remove every summary.
    let keeps_a_day = config.hook.summary_retention.is_none_or(|age| age.0 >= Duration::from_hours(24));
    let named = daemon.host.as_deref().is_none_or(is_host_name);
    [
        ("daemon", "socket", absolute(&daemon.socket)),
        ("daemon", "state_dir", absolute(&daemon.state_dir)),
        ("daemon", "sysfs", absolute(&daemon.sysfs)),
        ("daemon", "host", demand(named, "must be 1 to 253 letters, digits, dots, dashes or underscores")),
        ("daemon", "history_mib", demand((1..=4096).contains(&daemon.history_mib), "must be from 1 to 4096")),
        ("watch", "paths", absolute(&watch.paths)),
        ("watch", "interval", not_too_often(watch.interval)),
        ("watch", "stuck_after", above_zero(watch.stuck_after)),
        ("watch", "quiet_after", above_zero(watch.quiet_after)),
        ("watch", "gpu_quiet_after", above_zero(watch.gpu_quiet_after)),
        ("watch", "unpolled_warn_after", watch.unpolled_warn_after.map_or(Ok(()), above_zero)),
        ("watch", "cpu_budget", demand(budget, "must be above 0 and at most 100 (percent of one core)")),
        ("watch", "accept", blind_spots(&watch.accept)),
        ("watch", "exclude_commands", patterns(&watch.exclude_commands)),
        ("watch", "never_quiet", patterns(&watch.never_quiet)),
        ("metrics", "textfile", absolute(&config.metrics.textfile)),
        ("hook", "summary_dir", absolute(&config.hook.summary_dir)),
        ("hook", "summary_retention", demand(keeps_a_day, "must be at least a day: write it as \"90d\"")),
        ("hook", "path", absolute(&config.hook.path)),
        ("hook", "slurm_conf", absolute(&config.hook.slurm_conf)),
    ]
    .into_iter()
    .find_map(|(section, key, outcome)| Some((section, Some(key), format!("{key} {}", outcome.err()?))))
    .or_else(|| Some(("metrics", None, config.metrics.validate().err()?.to_string())))
}

fn demand(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn not_too_often(span: Span) -> Result<(), String> {
    demand(span.0 >= Duration::from_millis(50), "must be at least 50ms")
}

fn above_zero(span: Span) -> Result<(), String> {
    demand(span.0 >= Duration::from_millis(1), "must be above 0 (at least 1ms)")
}

fn is_host_name(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// The daemon, the hooks and people each start in another directory.
fn absolute<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<(), String> {
    paths.into_iter().try_for_each(|path| demand(path.is_absolute(), &format!("must start with /, unlike {path:?}")))
}

fn blind_spots(accepted: &[Visibility]) -> Result<(), String> {
    let blind = accepted.iter().all(|visibility| !matches!(visibility, Visibility::Observed | Visibility::Stale));
    demand(blind, "takes only unresponsive, denied, no-vfs, no-ucx and opted-out")
}

fn patterns(patterns: &[String]) -> Result<(), String> {
    patterns.iter().try_for_each(|pattern| match glob::Pattern::new(pattern) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("has the bad pattern {pattern:?}: {}", error.msg)),
    })
}
