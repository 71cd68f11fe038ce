//! The kernel's view of QPs, over RDMA netlink.

mod message;

use std::collections::HashMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use netlink_sys::Socket;

use self::message::{Device, Request};
use crate::report::KernelQp;
use crate::units::{Pid, QpNum};

const DEADLINE: Duration = Duration::from_secs(3);
/// Of one answer: room for 250,000 QPs.
const MAX_BYTES: usize = 32 << 20;
/// Questions to one device that may be unanswered at a time.
const MAX_OUTSTANDING: usize = 4;

/// Every user QP on the device, with the process (not the thread) that owns it.
pub fn device_qps(device: &str) -> Result<Vec<(Pid, KernelQp)>> {
    ask(device, |socket, device| {
        let mut qps = Vec::new();
        exchange(socket, &Request::AllQps(device), |answer| qps.extend(message::listed_qps(device, answer)))?;
        let mut owners = HashMap::new();
        let mut owner = |thread| *owners.entry(thread).or_insert_with(|| process_of(thread));
        Ok(qps.into_iter().filter_map(|(thread, qp)| Some((owner(thread?)?, qp))).collect())
    })
}

/// One QP, at the cost of one firmware command. `None` if the kernel does not show it.
pub fn one_qp(device: &str, number: QpNum) -> Result<Option<KernelQp>> {
    ask(device, move |socket, device| {
        let mut found = None;
        // The kernel wants the QP's port, and refuses a wrong one before it asks the firmware.
        for port in 1..=device.ports.min(16) {
            match exchange(socket, &Request::OneQp(device, port, number), |answer| found = message::qp(device, answer))
            {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // Kernels before 5.1 know no such question.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => break,
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        Ok(found.map(|(_, qp)| qp))
    })
}

/// The answer is empty where the kernel has no RDMA netlink, or no such device.
fn ask<T: Default + Send + 'static>(
    device: &str,
    question: impl FnOnce(&Socket, &Device) -> Result<T> + Send + 'static,
) -> Result<T> {
    let socket = match Socket::new(libc::NETLINK_RDMA as isize) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(T::default()),
        socket => socket?,
    };
    rustix::net::sockopt::set_socket_timeout(&socket, rustix::net::sockopt::Timeout::Recv, Some(DEADLINE))?;
    let name = device.to_owned();
    within(DEADLINE, device, move || {
        let mut devices = Vec::new();
        exchange(&socket, &Request::Devices, |answer| devices.extend(message::device(answer)))?;
        devices.iter().find(|device| device.name == name).map_or(Ok(T::default()), |device| question(&socket, device))
    })
}

/// The kernel waits for the firmware inside `send` and `recv`, where no socket timeout reaches: hence a thread.
fn within<T: Send + 'static>(
    deadline: Duration,
    device: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    static OUTSTANDING: Mutex<Vec<(String, std::thread::JoinHandle<()>)>> = Mutex::new(Vec::new());

    let silent = || Error::new(ErrorKind::TimedOut, format!("{device} does not answer over RDMA netlink"));
    let (outbox, answer) = mpsc::channel();
    {
        let mut outstanding = crate::sys::pool::lock(&OUTSTANDING);
        outstanding.retain(|(_, thread)| !thread.is_finished());
        if outstanding.iter().filter(|(name, _)| name == device).count() >= MAX_OUTSTANDING {
            return Err(silent());
        }
        let thread = std::thread::Builder::new().name("netlink".into()).spawn(move || drop(outbox.send(work())))?;
        outstanding.push((device.to_owned(), thread));
    }
    answer.recv_timeout(deadline).map_err(|_| silent())?
}

/// Passes on the attributes of each message of the answer.
fn exchange(socket: &Socket, request: &Request, mut each: impl FnMut(&[u8])) -> Result<()> {
    socket.send(&request.bytes(), 0)?;
    let mut datagram = Vec::with_capacity(64 << 10);
    let mut received = 0;
    while received < MAX_BYTES {
        datagram.clear();
        received += socket.recv(&mut datagram, 0)?;
        if message::unpack(&datagram, &mut each)? || !request.is_dump() {
            return Ok(());
        }
    }
    Err(Error::other(format!("the kernel's list of QPs is larger than the limit of {} MiB", MAX_BYTES >> 20)))
}

/// The kernel names the thread that made the QP, which may have ended since.
fn process_of(thread: u32) -> Option<Pid> {
    let status = super::proc::read(format!("/proc/{thread}/status")).ok()?;
    super::proc::number(&status, "Tgid:")?.try_into().ok().map(Pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_without_the_device_gives_an_empty_answer() {
        assert_eq!(device_qps("no_such_0").unwrap(), []);
        assert_eq!(one_qp("no_such_0", QpNum(17)).unwrap(), None);
    }

    #[test]
    fn a_qp_made_by_a_thread_belongs_to_its_process() {
        let owner = std::thread::spawn(|| process_of(rustix::thread::gettid().as_raw_pid() as u32));
        assert_eq!(owner.join().unwrap(), Some(Pid(std::process::id())));
    }

    #[test]
    fn a_hung_device_times_out_gathers_few_threads_and_delays_no_other() {
        let firmware = std::sync::Arc::new(Mutex::new(()));
        let _hung = firmware.lock().unwrap();
        for _ in 0..20 {
            let firmware = firmware.clone();
            let answer = within(Duration::from_millis(1), "hung_0", move || Ok(firmware.lock().is_ok()));
            assert_eq!(answer.unwrap_err().kind(), ErrorKind::TimedOut);
        }
        assert_eq!(std::sync::Arc::strong_count(&firmware), 1 + MAX_OUTSTANDING);
        assert_eq!(within(Duration::from_secs(90), "well_0", || Ok(7)).unwrap(), 7);
    }
}
