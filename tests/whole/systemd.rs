//! Tests: systemd.
