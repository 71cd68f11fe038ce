//! The core with a reader's session, on a tree in memory and a clock that only the test moves.

mod calls;
mod captures;
mod jobs;
mod plan;
mod retries;
mod rig;
mod rounds;
mod simulated;
mod stalls;
mod world;
