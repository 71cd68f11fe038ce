//! The two files of a process that are read every few seconds, kept open: opening one costs more than reading it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use crate::proc::{self, Task};

/// Files that nobody has asked for in this long are closed.
const KEPT_FOR: Duration = Duration::from_secs(10);

/// Up to a third of the descriptors that this process may have.
static MAX_FILES: LazyLock<usize> =
    LazyLock::new(|| getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(3072) as usize / 3);

type Key = (u32, &'static str);

#[derive(Default)]
struct Open {
    files: BTreeMap<Key, (Instant, Arc<File>)>,
    swept: Option<Instant>,
}

static OPEN: LazyLock<Mutex<Open>> = LazyLock::new(Mutex::default);

pub fn state(task: Task) -> Option<char> {
    proc::state_in(&read(task, "stat")?)
}

pub fn wchan(task: Task) -> Option<String> {
    read(task, "wchan").filter(|name| proc::is_place(name))
}

fn read(task: Task, name: &'static str) -> Option<String> {
    let open = || sys::pool::lock(&OPEN);
    let text = |file: &File| {
        let mut bytes = [0; 1024];
        let length = file.read_at(&mut bytes, 0).ok()?;
        Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
    };
    let (key, now) = ((task.tid, name), Instant::now());
    let kept = open().get(key, now);
    // A file fails once its thread has ended, even if another has taken the number.
    kept.and_then(|file| text(&file)).or_else(|| {
        let file = Arc::new(File::open(task.path(name)).ok()?);
        open().keep(key, now, &file);
        text(&file)
    })
}

impl Open {
    fn get(&mut self, key: Key, now: Instant) -> Option<Arc<File>> {
        if self.swept.is_none_or(|swept| now - swept > KEPT_FOR) {
            self.files.retain(|_, (used, _)| now - *used < KEPT_FOR);
            self.swept = Some(now);
        }
        let (used, file) = self.files.get_mut(&key)?;
        *used = now;
        Some(file.clone())
    }

    fn keep(&mut self, key: Key, now: Instant, file: &Arc<File>) {
        self.files.remove(&key);
        if self.files.len() < *MAX_FILES {
            self.files.insert(key, (now, file.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_files_are_bounded_and_those_no_longer_asked_for_are_closed() {
        let (mut open, now, file) = (Open::default(), Instant::now(), Arc::new(tempfile::tempfile().unwrap()));
        (0..5000).for_each(|tid| open.keep((tid, "stat"), now, &file));
        assert_eq!(open.files.len(), *MAX_FILES);
        assert!(open.get((7, "stat"), now + KEPT_FOR * 3 / 4).is_some());
        assert!(open.get((8, "stat"), now + KEPT_FOR * 2).is_none());
        assert!(open.files.is_empty());
    }
}
