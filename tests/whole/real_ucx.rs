//! Tests: real_ucx.
