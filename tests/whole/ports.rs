//! Tests: ports.
