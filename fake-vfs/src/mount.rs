//! Publishes a tree through FUSE, the way UCX does through libfuse: by path, one request at a time.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyStatfs, Request,
};

use crate::state::{Shared, State};
use crate::tree::Entry;

const CACHE: Duration = Duration::from_secs(1);

pub fn serve(shared: Arc<Shared>, directory: &Path) -> std::io::Result<()> {
    let command = std::fs::read_to_string("/proc/self/comm")?;
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName(format!("{}@pid:{}", command.trim_end(), std::process::id())),
        // `MountOption::Subtype` is dropped when root mounts without fusermount3.
        MountOption::CUSTOM("subtype=ucx_vfs".into()),
        MountOption::DefaultPermissions,
    ];
    let tables = Tables { paths: vec!["".into()], ..Tables::default() };
    let session = fuser::Session::new(Server { shared, tables: tables.into() }, directory, &config)?;
    std::thread::spawn(|| session.run());
    Ok(())
}

struct Server {
    shared: Arc<Shared>,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    /// By inode number, less one.
    paths: Vec<Arc<str>>,
    inodes: HashMap<Arc<str>, INodeNo>,
    next_handle: u64,
    texts: HashMap<FileHandle, String>,
    listings: HashMap<FileHandle, Vec<(String, FileType)>>,
}

impl Tables {
    fn path(&self, inode: INodeNo) -> Arc<str> {
        self.paths[inode.0 as usize - 1].clone()
    }

    fn inode(&mut self, path: String) -> INodeNo {
        *self.inodes.entry(path.into()).or_insert_with_key(|path| {
            self.paths.push(path.clone());
            INodeNo(self.paths.len() as u64)
        })
    }

    fn handle(&mut self) -> FileHandle {
        self.next_handle += 1;
        FileHandle(self.next_handle)
    }
}

impl Server {
    /// Takes a request that its sender waits for, which is where a wedge bites.
    fn take(&self) -> (MutexGuard<'_, State>, MutexGuard<'_, Tables>) {
        (self.shared.take_request(), self.tables.lock().unwrap())
    }

    /// Takes a request that nobody waits for.
    fn take_in_passing(&self) -> MutexGuard<'_, Tables> {
        self.shared.lock().requests += 1;
        self.tables.lock().unwrap()
    }
}

fn join(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.into() } else { format!("{directory}/{name}") }
}

fn kind(entry: &Entry) -> FileType {
    match entry {
        Entry::Directory => FileType::Directory,
        Entry::File(_) => FileType::RegularFile,
        Entry::Link(_) => FileType::Symlink,
    }
}

/// The kernel keeps this size for a second, and cuts a longer value down to it unless it is read with `O_DIRECT`.
fn attributes(ino: INodeNo, entry: &Entry) -> FileAttr {
    static OWNER: std::sync::LazyLock<(u32, u32)> =
        std::sync::LazyLock::new(|| (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()));
    let (size, perm) = match entry {
        Entry::Directory => (0, 0o500),
        Entry::File(text) | Entry::Link(text) => (text.len() as u64, 0o400),
    };
    FileAttr {
        ino,
        size,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: kind(entry),
        perm,
        nlink: 1,
        uid: OWNER.0,
        gid: OWNER.1,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        // libfuse asks for this wherever the kernel has it.
        let _ = config.add_capabilities(InitFlags::FUSE_AUTO_INVAL_DATA);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (mut state, mut tables) = self.take();
        let path = join(&tables.path(parent), &name.to_string_lossy());
        match state.stat(&path) {
            Some(entry) => reply.entry(&CACHE, &attributes(tables.inode(path), &entry), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let (mut state, tables) = self.take();
        match state.stat(&tables.path(inode)) {
            Some(entry) => reply.attr(&CACHE, &attributes(inode, &entry)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        let (state, tables) = self.take();
        match state.tree.get(&tables.path(inode)) {
            Some(Entry::Link(target)) => reply.data(target.as_bytes()),
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let (mut state, mut tables) = self.take();
        let Some(Entry::File(text)) = state.open(&tables.path(inode)) else { return reply.error(Errno::ENOENT) };
        let handle = tables.handle();
        tables.texts.insert(handle, text);
        reply.opened(handle, FopenFlags::empty());
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (_state, tables) = self.take();
        let rest = tables.texts.get(&handle).and_then(|text| text.as_bytes().get(offset as usize..)).unwrap_or(&[]);
        reply.data(&rest[..rest.len().min(size as usize)]);
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.take_in_passing().texts.remove(&handle);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let _taken = self.take();
        reply.statfs(0, 0, 0, 0, 0, 512, 255, 0);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(self.take().1.handle(), FopenFlags::empty());
    }

    fn readdir(&self, _: &Request, inode: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let (mut state, mut tables) = self.take();
        if offset == 0 {
            let path = tables.path(inode);
            let Some(names) = state.list(&path) else { return reply.error(Errno::ENOENT) };
            let dots = [".", ".."].map(|name| (name.to_owned(), FileType::Directory));
            let typed = names.into_iter().filter_map(|name| {
                let kind = kind(&state.tree.get(&join(&path, &name))?);
                Some((name, kind))
            });
            tables.listings.insert(handle, dots.into_iter().chain(typed).collect());
        }
        let listing = tables.listings.get(&handle).map_or(&[][..], Vec::as_slice);
        for (index, (name, kind)) in listing.iter().enumerate().skip(offset as usize) {
            // libfuse's number for an inode that it has not looked up.
            if reply.add(INodeNo(0xffff_ffff), index as u64 + 1, *kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.take_in_passing().listings.remove(&handle);
        reply.ok();
    }
}
