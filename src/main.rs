//! qpwatch: a watchdog for stuck RDMA queue pairs. `docs/structure.md` is the map.

mod batch_system;
mod bridge;
mod cli;
mod config;
mod daemon;
mod doctor;
mod fabric;
mod gather;
mod hook;
mod hook_phase;
mod job;
mod metrics;
mod node;
mod pipeline;
mod probe;
mod reader;
mod recording;
mod report;
mod summary_store;
mod sys;
mod top;
mod units;
mod vfs;
mod watch;

fn main() -> std::process::ExitCode {
    cli::main()
}
