//! Tests: top.
