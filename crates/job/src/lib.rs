//! The rule that says whether a job hangs: its nodes' reports go in, and one verdict comes out.
//! Nothing here does I/O or reads a clock.

mod addresses;
mod array;
pub mod end;
pub mod evidence;
mod groups;
pub mod hostlist;
mod judge;
mod merge;
mod missing;
pub mod node_report;
pub mod one_node;
mod part;
pub mod print;
mod print_end;
mod ranks;
pub mod record;
mod rule;
mod runs;
mod select;
mod settings;
pub mod stacks;
pub mod summary;
mod suspects;
mod unreachable;
pub mod verdict;
mod waits;

#[cfg(test)]
mod tests;

pub use self::merge::merge;
pub use self::settings::Settings;
