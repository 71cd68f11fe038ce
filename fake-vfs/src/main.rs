//! Serves a simulated UCX node.

fn main() {}
