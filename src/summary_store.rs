//! A directory of summaries, `JOB/HOST.UID.json`, which many nodes may share. Every call here can block.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::config::{Config, NODE_STATE_DIR};
use job::summary::{Summary, VERSION};
use model::report::Workload;
use sys::dir::{json_files, make_dir};
use sys::{file, user};

pub const LARGEST_FILE: u64 = 8 << 20;
/// What NFS makes of root.
const SQUASHED_ROOT: u32 = 65534;

#[derive(Clone, Debug)]
pub struct Store(pub PathBuf);

/// A job's id is its owner's claim, so only part of it can go into a path as it is.
fn file_name(text: &str) -> String {
    let escape = |(place, byte): (usize, u8)| match byte {
        _ if byte.is_ascii_alphanumeric() || (place > 0 && b"._-+[]".contains(&byte)) => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    format!("{:.200}", text.bytes().enumerate().map(escape).collect::<String>())
}

/// A file's owner can change what is in it, but not its name.
fn uid_in_name(path: &Path) -> Option<u32> {
    path.file_stem()?.to_str()?.rsplit('.').find(|part| !part.starts_with("run"))?.parse().ok()
}

impl Store {
    /// The daemon's own summaries, of jobs as their processes name them.
    pub fn working(config: &Config) -> Self {
        Self(config.state_dir().join("jobs"))
    }

    /// The epilog's summaries, of jobs as the scheduler names them.
    pub fn published(config: &Config) -> Self {
        config.hook.summary_dir.clone().map_or_else(|| Self::of_node(config), Self)
    }

    /// Where they go when the site names no directory, or that one fails.
    pub fn of_node(config: &Config) -> Self {
        Self(config.state_dir().join("summaries"))
    }

    /// Where to look for them. A user's state directory is not the node's.
    pub fn readable(config: &Config) -> Vec<Self> {
        let node = Config::site().daemon.state_dir.unwrap_or(NODE_STATE_DIR.into());
        let node = config.daemon.state_dir.is_none().then(|| Self(node.join("summaries")));
        [Self::published(config), Self::of_node(config)].into_iter().chain(node).collect()
    }

    pub fn job_dir(&self, job: &str) -> PathBuf {
        self.0.join(file_name(job))
    }

    /// Where others can write to the store, one of them may have put a link or a directory of their own there first.
    pub fn make_job_dir(&self, job: &str) -> anyhow::Result<PathBuf> {
        let dir = self.job_dir(job);
        make_dir(&dir, 0o755)?;
        ensure!(self.is_own_dir(&dir)?, "{} is a link, or another user's", dir.display());
        Ok(dir)
    }

    fn is_own_dir(&self, dir: &Path) -> std::io::Result<bool> {
        let (found, owners) =
            (fs::symlink_metadata(dir)?, [user::own_uid(), fs::metadata(&self.0)?.uid(), SQUASHED_ROOT]);
        Ok(found.is_dir() && owners.contains(&found.uid()))
    }

    /// Removes the summaries that are older than `age`, with their links and markers, and nothing else.
    pub fn remove_older_than(&self, age: Duration) -> std::io::Result<()> {
        let is_ours = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(".action-") || name.ends_with(".json") && uid_in_name(path).is_some()
        };
        let is_old = |file: &fs::DirEntry| file.metadata().is_ok_and(|it| sys::dir::age(&it) > Some(age));
        for dir in fs::read_dir(&self.0)?.flatten().filter(|dir| self.is_own_dir(&dir.path()).unwrap_or(false)) {
            let files = fs::read_dir(dir.path()).into_iter().flatten().flatten();
            files.filter(|file| is_ours(&file.path()) && is_old(file)).for_each(|file| Self::remove(&file.path()));
        }
        Ok(())
    }

    /// The files of a job, by whose they are.
    pub fn files_of(&self, job: &str) -> BTreeMap<u32, Vec<PathBuf>> {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for path in json_files(&self.job_dir(job)).unwrap_or_default() {
            if let Some(uid) = uid_in_name(&path) {
                files.entry(uid).or_default().push(path);
            }
        }
        files
    }

    /// The names under which an array's tasks have summaries.
    pub fn tasks_of(&self, array: &str) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let is_task = |name: &String| name.strip_prefix(array).is_some_and(|task| task.starts_with(['_', '[']));
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_task).collect()
    }

    pub fn path(&self, summary: &Summary) -> PathBuf {
        let Workload { uid, .. } = summary.summary.owner;
        let run = if summary.summary.run == 0 { String::new() } else { format!(".run{}", summary.summary.run) };
        let dir = self.job_dir(&summary.summary.owner.name().unwrap_or_default());
        // Two components of a heterogeneous job can share a node.
        let component = summary.summary.component.as_ref().map_or(String::new(), |id| format!("+{id}"));
        dir.join(format!("{}.{uid}{run}.json", file_name(&format!("{}{component}", summary.host))))
    }

    /// Writes a summary that only the writer can read.
    pub fn save(&self, summary: &Summary) -> anyhow::Result<PathBuf> {
        let path = self.path(summary);
        self.make_job_dir(&summary.summary.owner.name().unwrap_or_default())?;
        file::replace(&path, (serde_json::to_string(summary)? + "\n").as_bytes(), 0o400)?;
        Ok(path)
    }

    /// Writes a summary for the job's owner, to be found under the job's array form, short form or component as well.
    /// It goes beside those of earlier runs. The `group` may read it too.
    pub fn publish(&self, summary: &Summary, group: Option<u32>) -> anyhow::Result<PathBuf> {
        let mut summary = summary.clone();
        while self.path(&summary).exists() {
            summary.summary.run += 1;
        }
        let (path, owner) = (self.save(&summary)?, &summary.summary.owner);
        // The array form is the processes' own claim, so it must not pass for a raw id, nor displace another's link.
        let is_array =
            |alias: &&str| alias.split_once('_').is_some_and(|(a, b)| a.parse::<u32>().and(b.parse::<u32>()).is_ok());
        // PBS adds its server's name to the number that people use.
        let number = owner.job.as_deref().and_then(|job| Some(job.split_once('.')?.0));
        let component = summary.summary.component.as_deref().filter(|id| Some(*id) != owner.job.as_deref());
        let other_name = component.or(owner.job_alias.as_deref().filter(is_array)).or(number);
        if let Some(Ok(dir)) = other_name.map(|name| self.make_job_dir(name)) {
            let _ = symlink(
                Path::new("..").join(path.strip_prefix(&self.0)?),
                dir.join(path.file_name().unwrap_or_default()),
            );
        }
        if group.is_some() {
            let file = fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
            fchown(&file, None, group)
                .and_then(|()| file.set_permissions(Permissions::from_mode(0o440)))
                .with_context(|| format!("cannot give {} to summary_group", path.display()))?;
        }
        if owner.uid != user::own_uid() {
            lchown(&path, Some(owner.uid), None)
                .with_context(|| format!("cannot give {} to the job's owner", path.display()))?;
        }
        Ok(path)
    }

    /// Removes a summary's file, and the job's directory if that leaves it empty.
    pub fn remove(path: &Path) {
        let _ = fs::remove_file(path);
        let _ = path.parent().map(fs::remove_dir);
    }

    pub fn load(path: &Path) -> anyhow::Result<Summary> {
        let summary: Summary = serde_json::from_str(&file::read_text(path, LARGEST_FILE)?)
            .with_context(|| format!("{} is not a summary", path.display()))?;
        ensure!(summary.summary.version == VERSION, "{} was written by a newer qpwatch", path.display());
        ensure!(uid_in_name(path) == Some(summary.summary.owner.uid), "{} claims another's uid", path.display());
        Ok(summary)
    }

    /// Every summary with its file. What a crash left half written is removed.
    pub fn load_all(&self) -> Vec<(PathBuf, Summary)> {
        let files = walkdir::WalkDir::new(&self.0).min_depth(2).max_depth(2).into_iter().flatten();
        let load = |path: PathBuf| match Self::load(&path) {
            Ok(summary) => Some((path, summary)),
            Err(error) => {
                if error.downcast_ref::<serde_json::Error>().is_some_and(|error| !error.is_data()) {
                    Self::remove(&path);
                }
                None
            }
        };
        files.map(walkdir::DirEntry::into_path).filter_map(load).collect()
    }

    /// What this user's earlier watchers on this host have left in a store that many nodes share.
    pub fn load_own(&self, host: &str) -> Vec<(PathBuf, Summary)> {
        let name = format!("{}.{}.json", file_name(host), user::own_uid());
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|job| job.path().join(&name));
        files.filter_map(|path| Some((path.clone(), Self::load(&path).ok()?))).collect()
    }

    /// The readable summaries of one job.
    pub fn of_job(&self, job: &str) -> Vec<Summary> {
        json_files(&self.job_dir(job)).unwrap_or_default().iter().filter_map(|path| Self::load(path).ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claimed_id_cannot_leave_the_directory() {
        let store = Store("/state".into());
        assert_eq!(store.job_dir("../../etc/x"), Path::new("/state/%2e.%2f..%2fetc%2fx"));
        assert_eq!(store.job_dir("12[3].head"), Path::new("/state/12[3].head"));
    }

    #[test]
    fn retention_removes_old_summaries_and_no_other_file() {
        let (dir, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        symlink(elsewhere.path(), dir.path().join("9")).unwrap();
        let files = ["7/n1.5.json", "7/.action-x", "8/n1.5.json", "8/notes.json", "9/n1.5.json", "8/n2.5.json"];
        for (name, days) in files.iter().zip([3, 3, 3, 3, 3, 1]) {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let modified = std::time::SystemTime::now() - Duration::from_hours(24 * days);
            fs::File::create(path).unwrap().set_modified(modified).unwrap();
        }
        Store(dir.path().into()).remove_older_than(Duration::from_hours(48)).unwrap();
        assert_eq!(files.map(|name| dir.path().join(name).exists()), [false, false, false, true, true, true]);
        assert!(!dir.path().join("7").exists());
    }

    #[test]
    fn a_planted_link_is_not_followed() {
        let (dir, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        symlink(elsewhere.path(), dir.path().join("7")).unwrap();
        let summary = Summary::new(Workload { job: Some("7".into()), ..Workload::default() }, "n1", Default::default());
        assert!(Store(dir.path().into()).save(&summary).unwrap_err().to_string().contains("is a link"));
    }
}
