//! The lines of UCX's `check_qps.sh`, with qpwatch's verdicts.

use super::text::plain;
use super::{Qp, QpState};

/// `None` for a QP that has no verdict, which is never `ok`, and for one that `all` alone would list.
pub fn line(qp: &Qp, all: bool) -> Option<String> {
    let verdict = match qp.state {
        QpState::Unknown => return None,
        _ if qp.state == QpState::Stuck || qp.unconfirmed => format!("stuck (path={})", plain(&qp.path)),
        _ if all => "ok".to_owned(),
        _ => return None,
    };
    // Verbs has no indices, so they count from its last completion.
    let ci = qp.ci.unwrap_or(if qp.outstanding.is_some() { 0 } else { qp.pi.unwrap_or(0) });
    let (number, pi) = (qp.qp_num.map_or(0, |number| number.0), qp.pi.or(qp.outstanding).unwrap_or(0));
    Some(format!("qp={number:#x}: pi={pi} ci={ci} initial_ci={} - {verdict}\n", qp.initial_ci.unwrap_or(ci)))
}
