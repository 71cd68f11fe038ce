//! Tests: recording.
