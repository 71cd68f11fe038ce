//! The kernel's view of QPs, over RDMA netlink. Each QP in an answer costs the adapter a firmware command.

mod message;
mod pacing;
pub mod tcp;

use std::collections::HashMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;

use netlink_sys::Socket;

use self::message::{Device, Owned, Request};
use self::pacing::{Calls, Pacer};
use model::report::KernelQp;
use model::units::{Pid, QpNum};
use sys::pool::lock;

/// Of one call to the kernel. A list takes many calls, and the pauses between them do not count.
const DEADLINE: Duration = Duration::from_secs(3);
/// Of one list: room for 250,000 QPs.
const MAX_BYTES: usize = 32 << 20;
const MAX_PORTS: u32 = 16;

/// Every user QP on the device, with the process (not the thread) that owns it. A long list takes many seconds.
pub fn device_qps(name: &str) -> Result<Vec<(Pid, KernelQp)>> {
    let pacer = Pacer::of(name);
    let calls = lock(&pacer.list_calls);
    let Some((socket, device)) = connect(name, &calls)? else { return Ok(Vec::new()) };
    let mut request = Some(Request::AllQps(&device).bytes());
    let qps = read_list(&device, &pacer, || next_datagram(&socket, &calls, request.take()))?;
    let mut owners = HashMap::new();
    let mut owner = |thread| *owners.entry(thread).or_insert_with(|| process_of(thread));
    Ok(qps.into_iter().filter_map(|(thread, qp)| Some((owner(thread?)?, qp))).collect())
}

/// The kernel queries a batch of QPs each time that one is received, so pauses between batches pace its commands.
fn read_list(device: &Device, pacer: &Pacer, mut next_batch: impl FnMut() -> Result<Vec<u8>>) -> Result<Vec<Owned>> {
    let (mut qps, mut received) = (Vec::new(), 0);
    while received < MAX_BYTES {
        pacer.wait();
        let batch = next_batch()?;
        received += batch.len();
        let before = qps.len();
        let has_ended = message::unpack(&batch, |answer| qps.extend(message::listed_qps(device, answer)));
        // The kernel's own QPs count too, and so does the one that did not fit, which it queries again.
        pacer.charge((qps.len() - before) as u32 + 1);
        if has_ended? {
            return Ok(qps);
        }
    }
    Err(Error::other(format!("the kernel's list of QPs is larger than the limit of {} MiB", MAX_BYTES >> 20)))
}

/// One QP. `None` if the kernel does not show it.
pub fn one_qp(name: &str, number: QpNum) -> Result<Option<KernelQp>> {
    let pacer = Pacer::of(name);
    let Some((socket, device)) = connect(name, &pacer.single_calls)? else { return Ok(None) };
    // The kernel wants the QP's port, and refuses a wrong one.
    for port in 1..=device.ports.min(MAX_PORTS) {
        pacer.wait_for_one()?;
        let request = Request::OneQp(&device, port, number).bytes();
        let answer = next_datagram(&socket, &pacer.single_calls, Some(request))?;
        let mut found = None;
        match message::unpack(&answer, |attributes| found = message::qp(&device, attributes)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // Kernels before 5.1 know no such question.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => break,
            Err(error) => return Err(error),
            Ok(_) => return Ok(found.map(|(_, qp)| qp)),
        }
    }
    Ok(None)
}

/// `None` where the kernel has no RDMA netlink, or no such device. Listing the devices asks no firmware.
fn connect(name: &str, calls: &Calls) -> Result<Option<(Arc<Socket>, Device)>> {
    let socket = match Socket::new(libc::NETLINK_RDMA as isize) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(None),
        socket => Arc::new(socket?),
    };
    rustix::net::sockopt::set_socket_timeout(&socket, rustix::net::sockopt::Timeout::Recv, Some(DEADLINE))?;
    let mut request = Some(Request::Devices.bytes());
    let (mut devices, mut has_ended) = (Vec::new(), false);
    while !has_ended {
        let datagram = next_datagram(&socket, calls, request.take())?;
        has_ended = message::unpack(&datagram, |answer| devices.extend(message::device(answer)))?;
    }
    Ok(devices.into_iter().find(|device| device.name == name).map(|device| (socket, device)))
}

/// Sends the request, if there is one, and receives one datagram.
fn next_datagram(socket: &Arc<Socket>, calls: &Calls, request: Option<Vec<u8>>) -> Result<Vec<u8>> {
    // The kernel makes its batches as large as the buffer that it is offered, and never needs more than this.
    let smallest_batch = rustix::param::page_size().min(8 << 10);
    let socket = socket.clone();
    calls.within(DEADLINE, move || {
        if let Some(request) = request {
            socket.send(&request, 0)?;
        }
        let mut datagram = Vec::with_capacity(smallest_batch);
        socket.recv(&mut datagram, 0)?;
        Ok(datagram)
    })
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
    fn a_long_list_of_the_kernels_own_qps_is_paced_and_arrives_whole_after_the_deadline() {
        let device = Device { name: "listed_0".into(), index: 0, ports: 1 };
        let started = std::time::Instant::now();
        let mut listed = 0;
        let next_batch = || {
            assert!(listed <= 100 + started.elapsed().as_millis() / 20, "{listed} QPs in {:?}", started.elapsed());
            listed += 40;
            Ok(message::tests::kernel_qps(40, listed == 320))
        };
        assert_eq!(read_list(&device, &Pacer::of(&device.name), next_batch).unwrap().len(), 320);
        assert!(started.elapsed() > DEADLINE);
    }
}
