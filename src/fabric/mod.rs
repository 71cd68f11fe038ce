//! The fabric around the node: port errors, silent nodes, routing.
