//! qpwatch: a watchdog for stuck RDMA queue pairs. `docs/structure.md` is the map.

mod bridge;
mod cli;
mod config;
mod daemon;
mod doctor;
mod fabric;
mod hook;
mod job;
mod metrics;
mod node;
mod pipeline;
mod probe;
mod reader;
mod recording;
mod report;
mod sys;
mod top;
mod units;
mod vfs;
mod watch;

fn main() -> std::process::ExitCode {
    cli::main()
}
