//! A simulated UCX node.
