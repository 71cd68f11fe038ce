//! UCX's tree: its layouts, and files or memory into samples.

pub mod tree;
