//! The speed of `qpwatch fabric` on generated inputs.

fn main() {}
