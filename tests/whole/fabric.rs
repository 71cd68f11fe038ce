//! Tests: fabric.
