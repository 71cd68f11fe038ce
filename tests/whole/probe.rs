//! Tests: probe.
