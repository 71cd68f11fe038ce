//! The rule that says whether a job hangs: its nodes' reports go in, and one verdict comes out.
//! Nothing here does I/O or reads a clock.

mod array;
pub mod evidence;
mod groups;
pub mod hostlist;
mod judge;
mod merge;
pub mod node_report;
mod part;
pub mod print;
pub mod record;
mod select;
mod settings;
pub mod summary;
mod suspects;
pub mod verdict;

#[cfg(test)]
mod tests;

pub use self::merge::merge;
pub use self::settings::Settings;
