//! Ports over time, from built readings.
