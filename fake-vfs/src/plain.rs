//! Publishes a tree as plain files. Each file, and each QP's directory, changes in one step.

use std::collections::BTreeMap;
use std::fs;
use std::io::Result;
use std::path::{Path, PathBuf};

use fake_vfs::Content;

use crate::tree::{Entry, Leaf, Tree};

pub struct Plain {
    root: PathBuf,
    /// The QPs on disk, with the counters that their files hold.
    written: BTreeMap<usize, (String, Vec<i32>)>,
}

impl Plain {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), written: BTreeMap::new() }
    }

    /// Brings the files up to date.
    pub fn write(&mut self, tree: &mut Tree) -> Result<()> {
        tree.refresh(|_| true);
        let staged = self.root.join(".staged");
        for (_, (path, _)) in self.written.extract_if(.., |id, _| !tree.qps.contains_key(id)) {
            fs::rename(self.root.join(path), &staged)?;
            fs::remove_dir_all(&staged)?;
        }
        for (path, leaf) in &tree.leaves {
            let target = self.root.join(path);
            match (leaf, tree.get(path)) {
                (&Leaf::Queue(id), _) => self.write_qp(tree, id, &staged)?,
                (Leaf::Credits(_), Some(Entry::File(text))) => replace(&staged, &target, &text)?,
                _ if target.symlink_metadata().is_ok() => {}
                (_, Some(Entry::File(text))) => replace(&staged, &target, &text)?,
                (_, Some(Entry::Link(to))) => std::os::unix::fs::symlink(to, with_parent(&target)?)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn write_qp(&mut self, tree: &Tree, id: usize, staged: &Path) -> Result<()> {
        let qp = &tree.qps[&id];
        let directory = self.root.join(&qp.path);
        let files = tree.ucx.files(qp.endpoint.queue.transport());
        let value = |&(_, content): &(&str, Content)| match content {
            Content::Counter(counter) => qp.endpoint.queue.counter(counter),
            _ => 0,
        };
        let now: Vec<i32> = files.iter().map(value).collect();
        let before = self.written.insert(id, (qp.path.clone(), now.clone())).map(|(_, values)| values);
        // A DCI of UCX 1.18 has its directory before it is made.
        if before.is_none() && !directory.exists() {
            for &(name, content) in files {
                fs::write(with_parent(&staged.join(name))?, qp.endpoint.text(content))?;
            }
            return fs::rename(staged, with_parent(&directory)?);
        }
        for (index, &(name, content)) in files.iter().enumerate() {
            if before.as_ref().is_none_or(|before| before[index] != now[index]) {
                replace(staged, &directory.join(name), &qp.endpoint.text(content))?;
            }
        }
        Ok(())
    }
}

fn replace(staged: &Path, target: &Path, text: &str) -> Result<()> {
    fs::write(staged, text)?;
    fs::rename(staged, with_parent(target)?)
}

fn with_parent(path: &Path) -> Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}
