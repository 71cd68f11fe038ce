//! Reports as people read them.

use super::{Explanation, Report};

/// The verdict in one line, which also says what could not be seen.
pub fn headline(_report: &Report) -> String {
    unimplemented!()
}

/// The headline, then short tables. `all` lifts the limit on rows.
pub fn report(_report: &Report, _all: bool) -> String {
    unimplemented!()
}

pub fn explanation(_explanation: &Explanation) -> String {
    unimplemented!()
}
