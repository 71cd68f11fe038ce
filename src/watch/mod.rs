//! The pure core: evidence and the time go in; events, reports and what to read next come out.

pub mod ports;
pub mod readings;
mod settings;

pub use self::settings::Settings;
use crate::report::{Explanation, Qp, Report, Scope};
use crate::units::Time;

pub struct Watch;

/// Where a listing of QPs goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor;

impl Watch {
    pub fn set_host(&mut self, _host: String) {
        unimplemented!()
    }

    pub fn host(&self) -> &str {
        unimplemented!()
    }

    /// The report, with `qps` left empty: `qps` gives them a page at a time.
    pub fn overview(&self, _now: Time, _scope: &Scope) -> Report {
        unimplemented!()
    }

    /// Up to `limit` QPs from `from` on, and where to go on if there are more.
    pub fn qps(
        &self,
        _now: Time,
        _scope: &Scope,
        _all: bool,
        _from: Cursor,
        _limit: usize,
    ) -> (Vec<Qp>, Option<Cursor>) {
        unimplemented!()
    }

    /// `qp` is an id, or a number that only one QP in the scope has.
    pub fn explain(&self, _now: Time, _scope: &Scope, _qp: &str) -> Result<Explanation, String> {
        unimplemented!()
    }
}
