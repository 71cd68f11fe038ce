//! Which file a process has mapped at an address.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use crate::elf::Elf;
use model::units::Pid;
use node::libraries::Library;
use node::proc::Task;

const MOST_FILES: usize = 256;

/// By device and inode. `None` is a file that cannot be read.
pub type ElfCache = HashMap<((i32, i32), u64), Option<Rc<Elf>>>;

pub struct Mappings<'a> {
    thread: Pid,
    /// Those that hold code, in order.
    code: Vec<MemoryMap>,
    files: &'a mut ElfCache,
}

/// An address in a process's code.
pub struct Place {
    pub library: Library,
    pub file_name: String,
    /// The file, and the address as its own tables have it.
    pub in_file: Option<(Rc<Elf>, u64)>,
}

impl<'a> Mappings<'a> {
    pub fn read(pid: Pid, files: &'a mut ElfCache) -> anyhow::Result<Self> {
        let thread = sys::live_thread(pid);
        let mut code = maps_of(thread).context("its memory map is closed to its own user")?;
        code.retain(|map| map.perms.contains(MMPermissions::EXECUTE));
        if files.len() >= MOST_FILES {
            files.clear();
        }
        Ok(Self { thread, code, files })
    }

    /// `None` if there is no code at the address.
    pub fn at(&mut self, address: u64) -> Option<Place> {
        let map = self.code.get(self.code.partition_point(|map| map.address.1 <= address))?;
        let offset = map.offset + address.checked_sub(map.address.0)?;
        let (name, elf) = match &map.pathname {
            MMapPath::Path(path) => {
                let open = || Elf::open(&reachable_path(self.thread, path)).ok().map(Rc::new);
                (path.to_string_lossy(), self.files.entry((map.dev, map.inode)).or_insert_with(open).clone())
            }
            MMapPath::Vdso => ("[vdso]".into(), self.files.entry(((0, 0), 0)).or_insert_with(own_vdso).clone()),
            _ => ("generated code".into(), None),
        };
        Some(Place {
            library: Library::at(&name),
            file_name: name.rsplit('/').next().unwrap_or_default().to_owned(),
            in_file: elf.and_then(|elf| Some((elf.clone(), elf.address_of(offset)?))),
        })
    }
}

fn maps_of(pid: Pid) -> procfs::ProcResult<Vec<MemoryMap>> {
    Ok(Process::new(pid.0 as i32)?.maps()?.0)
}

/// Through the process's own root. Its program can be had even after a rebuild has deleted it.
fn reachable_path(thread: Pid, path: &Path) -> PathBuf {
    let program = PathBuf::from(format!("/proc/{thread}/exe"));
    if program.read_link().is_ok_and(|target| target == path) {
        return program;
    }
    Path::new(&format!("/proc/{thread}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

/// The kernel gives every process the same.
fn own_vdso() -> Option<Rc<Elf>> {
    let own = Pid(std::process::id());
    let (start, end) = maps_of(own).ok()?.into_iter().find(|map| map.pathname == MMapPath::Vdso)?.address;
    Elf::in_memory(Task::main(own).peek(start, (end - start) as usize)).ok().map(Rc::new)
}
