//! Tests: shared_node.
