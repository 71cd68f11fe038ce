//! A client of the bridge that shares no code with the product's.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::process::Uid;

use super::await_bridge;
use crate::support::ucx::User;

pub fn name(pid: u32) -> String {
    format!("qpwatch.1/{}/{pid}", std::fs::read_link("/proc/self/ns/pid").unwrap().display())
}

pub struct Client(UnixStream);

impl Client {
    pub fn of(pid: u32, uid: u32) -> Self {
        let address = SocketAddr::from_abstract_name(name(pid)).unwrap();
        let connect = move || {
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(uid), None).unwrap();
            UnixStream::connect_addr(&address).unwrap()
        };
        let stream = std::thread::spawn(connect).join().unwrap();
        // Only ends a test that has failed.
        stream.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
        Self(stream)
    }

    pub fn owner(pid: u32) -> Self {
        await_bridge(pid);
        Self::of(pid, User::UID)
    }

    pub fn send(&mut self, request: &str) -> io::Result<()> {
        self.0.write_all(format!("{request}\0").as_bytes())
    }

    pub fn ask(&mut self, request: &str) -> io::Result<String> {
        self.send(request)?;
        let mut head = [[0; 4]; 2];
        self.0.read_exact(head.as_flattened_mut())?;
        let [errno, length] = head.map(u32::from_ne_bytes);
        let mut body = vec![0; length as usize];
        self.0.read_exact(&mut body)?;
        if errno == 0 { Ok(String::from_utf8(body).unwrap()) } else { Err(io::Error::from_raw_os_error(errno as i32)) }
    }

    /// The paths of a directory's entries.
    pub fn list(&mut self, dir: &str) -> io::Result<Vec<String>> {
        Ok(self.ask(&format!("L{dir}"))?.split_terminator('\0').map(|name| format!("{dir}/{name}")).collect())
    }

    pub fn workers(&mut self) -> io::Result<Vec<String>> {
        self.list("/uct/worker")
    }

    pub fn first_iface(&mut self) -> String {
        let worker = self.workers().unwrap().remove(0);
        self.list(&format!("{worker}/iface")).unwrap().remove(0)
    }
}
