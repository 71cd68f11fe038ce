//! qpwatch: a watchdog for stuck RDMA queue pairs. `docs/structure.md` is the map.

mod batch_system;
mod bridge;
mod cli;
mod client;
mod config;
mod daemon;
mod doctor;
#[cfg(test)]
mod example;
mod gather;
mod hook;
mod hook_phase;
mod metrics;
mod past;
mod pipeline;
mod probe;
mod reader;
mod recording;
mod stats;
mod summary_store;
mod top;
mod watch;

fn main() -> std::process::ExitCode {
    cli::main()
}
