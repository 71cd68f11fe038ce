//! Tests: activity.
