//! Copying endpoints out of a process, which neither wakes it nor runs any of its code.

use std::cell::RefCell;
use std::io::IoSliceMut;
use std::ops::Range;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::layout::WINDOW;
use model::units::Pid;
use sys::live_thread;

/// The kernel's limit on the ranges of one call.
const RANGES_A_CALL: usize = 1024;
const BYTES_A_CALL: usize = 256 << 10;
/// Copying this much between two endpoints costs less than a range of its own. No page fits in it.
const BRIDGED_GAP: usize = 4000;
const SMALLEST_PAGE: usize = 4096;

fn copy(pid: Pid, ranges: &[RemoteIoVec], into: &mut [u8]) -> Result<usize, Errno> {
    let mut copy_from =
        |pid: Pid| process_vm_readv(nix::unistd::Pid::from_raw(pid.0 as i32), &mut [IoSliceMut::new(into)], ranges);
    match copy_from(pid) {
        Err(Errno::ESRCH) => copy_from(live_thread(pid)),
        copied => copied,
    }
}

/// `EFAULT` unless all of them are mapped.
pub fn bytes<const N: usize>(pid: Pid, address: u64) -> Result<[u8; N], Errno> {
    let mut bytes = [0; N];
    let copied = copy(pid, &[RemoteIoVec { base: address as usize, len: N }], &mut bytes)?;
    if copied == N { Ok(bytes) } else { Err(Errno::EFAULT) }
}

/// The start of one endpoint, as far as it is mapped.
pub fn window(pid: Pid, address: u64) -> Result<Vec<u8>, Errno> {
    let base = address as usize;
    let near = (SMALLEST_PAGE - base % SMALLEST_PAGE).min(WINDOW);
    let mut bytes = vec![0; WINDOW];
    let ranges = [RemoteIoVec { base, len: near }, RemoteIoVec { base: base.wrapping_add(near), len: WINDOW - near }];
    let length = copy(pid, &ranges, &mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// Calls `each` with the tag and the `span` of every endpoint that is mapped. Addresses come in rising order.
pub fn sweep(
    pid: Pid,
    endpoints: &[(usize, u64)],
    span: Range<usize>,
    each: impl FnMut(usize, &[u8]),
) -> Result<(), Errno> {
    thread_local! {
        /// Only as large as sweeps have needed: threads come and go, and each would leave a hole of its size in the heap.
        static BYTES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    BYTES.with_borrow_mut(|bytes| sweep_through(bytes, pid, endpoints, span, each))
}

fn sweep_through(
    bytes: &mut Vec<u8>,
    pid: Pid,
    endpoints: &[(usize, u64)],
    span: Range<usize>,
    mut each: impl FnMut(usize, &[u8]),
) -> Result<(), Errno> {
    let length = span.len();
    let most = endpoints.len().min(RANGES_A_CALL);
    let (mut ranges, mut places) = (Vec::<RemoteIoVec>::with_capacity(most), Vec::with_capacity(most));
    let mut rest = endpoints;
    while !rest.is_empty() {
        ranges.clear();
        places.clear();
        let mut total = 0;
        for &(_, address) in rest {
            let base = (address as usize).saturating_add(span.start);
            match ranges.last_mut().and_then(|last| Some((base.checked_sub(last.base)?, last))) {
                _ if total >= BYTES_A_CALL => break,
                Some((offset, last)) if offset <= last.len + BRIDGED_GAP => {
                    total += offset + length - last.len;
                    last.len = offset + length;
                }
                _ if places.len() >= RANGES_A_CALL => break,
                _ => {
                    ranges.push(RemoteIoVec { base, len: length });
                    total += length;
                }
            }
            places.push(total - length);
        }
        bytes.resize(bytes.len().max(total), 0);
        let copied = match copy(pid, &ranges, &mut bytes[..total]) {
            Err(Errno::EFAULT) => 0,
            copied => copied?,
        };
        let whole = places.partition_point(|place| place + length <= copied);
        // The copy has pushed most of itself out of the nearest cache. Loads that wait on nothing bring it back together.
        std::hint::black_box(
            places[..whole].iter().fold(0, |all, &place| all ^ bytes[place] ^ bytes[place + length - 1]),
        );
        rest.iter()
            .zip(&places[..whole])
            .for_each(|(endpoint, &place)| each(endpoint.0, &bytes[place..place + length]));
        // The copy stops at the first byte that is not mapped, so go on behind that endpoint.
        rest = &rest[places.len().min(whole + 1)..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_near_and_far_are_copied_and_unmapped_ones_skipped() {
        let heap: Vec<u8> = (0..4_000_000_u32).map(|at| (at % 251) as u8).collect();
        let offsets: Vec<usize> = (0..3000).map(|at| at * 1300 + at % 2 * 1200).collect();
        let mapped = offsets.iter().map(|&offset| (offset, heap.as_ptr() as u64 + offset as u64));
        let endpoints: Vec<_> = [(0, 4096)].into_iter().chain(mapped).chain([(0, u64::MAX)]).collect();
        let mut seen = Vec::new();
        sweep(Pid(std::process::id()), &endpoints, 10..150, |offset, bytes| {
            assert_eq!(bytes, &heap[offset + 10..offset + 150]);
            seen.push(offset);
        })
        .unwrap();
        assert_eq!(seen, offsets);
    }
}
