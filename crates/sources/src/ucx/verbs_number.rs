//! The number of an rc_verbs QP. It is not in the endpoint, but in the `ibv_qp` that the endpoint points to.

use super::memory;
use model::units::{Pid, QpNum};

/// Where `struct ibv_qp` has `qp_num`. The struct is public, and has not changed.
const QP_NUM_OFFSET: u64 = 6 * WORD as u64 + 4;
const WORD: usize = size_of::<usize>();
/// An rc_verbs endpoint is about this long.
const SEARCHED: usize = 128;

/// The offsets in an endpoint that have always pointed to its QP.
#[derive(Default)]
pub struct QpPointer {
    candidates: Option<Vec<u64>>,
}

impl QpPointer {
    /// `number` is what the endpoint's file says.
    pub fn learn(&mut self, pid: Pid, endpoint: u64, number: QpNum) {
        let candidates = self.candidates.get_or_insert_with(|| (0..SEARCHED as u64).step_by(WORD).collect());
        candidates.retain(|offset| number_behind(pid, endpoint.saturating_add(*offset)) == Some(number));
    }

    /// The endpoint's number, if all the candidates agree on it.
    pub fn number(&self, pid: Pid, endpoint: u64) -> Option<QpNum> {
        let candidates = self.candidates.as_ref()?;
        let mut numbers = candidates.iter().map(|offset| number_behind(pid, endpoint.saturating_add(*offset)));
        let first = numbers.next()??;
        numbers.all(|number| number == Some(first)).then_some(first)
    }
}

fn number_behind(pid: Pid, pointer_at: u64) -> Option<QpNum> {
    let qp = usize::from_ne_bytes(memory::bytes(pid, pointer_at).ok()?) as u64;
    let number = u32::from_ne_bytes(memory::bytes(pid, qp.checked_add(QP_NUM_OFFSET)?).ok()?);
    (number < 1 << 24).then_some(QpNum(number))
}
