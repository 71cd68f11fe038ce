//! What the tests on the software adapter share.

pub mod adapter;
pub mod job;
pub mod mpi;
pub mod watcher;
