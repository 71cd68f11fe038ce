//! The job whose control group Slurm has put a process in.

use std::fs;
use std::path::Path;

use crate::proc;

#[derive(Debug, PartialEq)]
pub enum CgroupJob {
    Id(String),
    /// From Slurm 26.05 the group is named by this unique id, and the job's number could not be found.
    Sluid(String),
}

/// `cgroups` is the text of `/proc/PID/cgroup`.
pub fn job_of(cgroups: &str, sysfs: &Path) -> Option<CgroupJob> {
    let paths = cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    paths.filter(|path| path.contains("slurm")).find_map(|path| {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        if let Some(id) = parts.iter().find_map(|part| part.strip_prefix("job_")?.parse::<u64>().ok()) {
            return Some(CgroupJob::Id(id.to_string()));
        }
        let place = parts.windows(2).position(|pair| is_sluid(pair[0]) && pair[1].starts_with("step_"))?;
        let id = id_from_step_daemon(&parts[..place + 2], sysfs);
        Some(id.map_or_else(|| CgroupJob::Sluid(parts[place].into()), CgroupJob::Id))
    })
}

/// An `s` and 13 digits of base 32.
fn is_sluid(name: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    name.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.bytes().all(is_digit))
}

/// Each step's `slurmstepd` is in the step's subgroup `slurm`, and calls itself `slurmstepd: [JOB.STEP]`.
fn id_from_step_daemon(step_group: &[&str], sysfs: &Path) -> Option<String> {
    /// The daemon and the helpers that it has forked.
    const MOST_TRIED: usize = 8;

    // The group is outside our cgroup namespace.
    if step_group.contains(&"..") {
        return None;
    }
    let members = proc::read(sysfs.join("fs/cgroup").join(step_group.join("/")).join("slurm/cgroup.procs")).ok()?;
    members.lines().take(MOST_TRIED).find_map(|pid| {
        let title = fs::read_to_string(format!("/proc/{}/cmdline", pid.parse::<u32>().ok()?)).ok()?;
        let (job, _step) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
        job.parse::<u64>().ok().map(|job| job.to_string())
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_numbered_group_names_its_job() {
        let job = |cgroups| job_of(cgroups, Path::new("/nowhere"));
        assert_eq!(job("4:freezer:/slurm/uid_7/job_77/step_0\n"), Some(CgroupJob::Id("77".into())));
        assert_eq!(job("0::/system.slice/slurmstepd.scope/job_77/step_0/user\n"), Some(CgroupJob::Id("77".into())));
        assert_eq!(job("0::/user.slice/job_9\n"), None);
    }

    #[test]
    fn a_sluid_is_mapped_to_the_number_in_the_title_of_the_steps_daemon() {
        let step = "system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0";
        let sysfs = tempfile::tempdir().unwrap();
        let job = || job_of(&format!("0::/{step}/user/task_3\n"), sysfs.path());
        assert_eq!(job(), Some(CgroupJob::Sluid("s5K1KKYAYG5D00".into())));

        let mut shell = Command::new("sh");
        shell.arg0("slurmstepd: [77.0 stepmgr]").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut daemon = shell.spawn().unwrap();
        // Its title is in place once it runs.
        writeln!(daemon.stdin.as_ref().unwrap(), "echo").unwrap();
        daemon.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let group = sysfs.path().join("fs/cgroup").join(step).join("slurm");
        fs::create_dir_all(&group).unwrap();
        fs::write(group.join("cgroup.procs"), format!("{}\n", daemon.id())).unwrap();
        assert_eq!(job(), Some(CgroupJob::Id("77".into())));
        daemon.wait().unwrap();
    }
}
