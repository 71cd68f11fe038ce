//! Activity of real processes.
