//! Real UCX.
