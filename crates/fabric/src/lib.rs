//! The fabric around the node: port errors, silent nodes, routing.

pub mod errors;
pub mod ids;
mod input;
mod names;
#[cfg(test)]
mod properties;
mod rate;
pub mod routing;
mod topology;
pub mod verdict;
