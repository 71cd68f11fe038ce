//! Makes a rank look like a UCX process that waits for completions, so that its stalls need confirming.

use std::ffi::c_void;

use anyhow::Result;
use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// Maps a page of code that is named `libucp.so`, and which nothing calls.
#[expect(unsafe_code)]
pub fn map_stand_in() -> Result<()> {
    let file = memfd_create("libucp.so", MemfdFlags::CLOEXEC)?;
    let length = rustix::param::page_size();
    ftruncate(&file, length as u64)?;
    let anywhere = std::ptr::null_mut::<c_void>();
    // SAFETY: the kernel picks an unused address, and nothing reads or runs the page.
    unsafe { mmap(anywhere, length, ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE, file, 0) }?;
    Ok(())
}

/// Starts a thread that sleeps as one does in `ucp_worker_wait`: in `poll`, on an epoll set that holds an eventfd.
/// Spinning is more common, but a node has too few cores for a simulated job's ranks to do so.
pub fn wait_on_worker() -> Result<()> {
    let event = eventfd(0, EventfdFlags::CLOEXEC)?;
    let worker = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&worker, &event, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    std::thread::Builder::new().name("progress".into()).spawn(move || {
        let _stays_open = event;
        loop {
            let _ = poll(&mut [PollFd::new(&worker, PollFlags::IN)], None);
        }
    })?;
    Ok(())
}
