//! Where a real parallel job hangs: which rank, in which call, at which line.

mod event;
mod healthy;
mod hung;
mod languages;
pub mod launch;
mod limits;
mod warnings;
mod watched;

use serde_json::Value;

use self::launch::{Launch, Mpi, Transport};
use crate::mlx5::support::adapter::{SHIM, with_adapter};
use crate::support::node::isolated;

const ADAPTER: Transport = Transport::Adapter(SHIM);

/// Runs the calling test on a node of its own. Make this the test's only statement.
fn on(mpi: Mpi, transport: Transport, ranks: u32, body: impl FnOnce(Launch)) {
    let body = || body(Launch::new(mpi, transport, ranks));
    if transport == ADAPTER { with_adapter(body) } else { isolated(body) }
}

#[track_caller]
fn group_of(verdict: &Value, rank: u32) -> &Value {
    let has_rank = |group: &&Value| group["members"].as_array().unwrap().contains(&rank.into());
    verdict["groups"].as_array().unwrap().iter().find(has_rank).unwrap_or_else(|| panic!("no rank {rank} in {verdict}"))
}

/// "MPI_Recv at cases.c:27".
#[track_caller]
fn place_of(verdict: &Value, rank: u32) -> String {
    let text = |field: &str| group_of(verdict, rank)[field].as_str().unwrap_or("-");
    format!("{} at {}", text("call"), text("site"))
}

fn in_cases(call: &str, comment: &str) -> String {
    format!("{call} at {}", launch::line("cases.c", comment))
}

fn printed(command: &mut std::process::Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}
