//! Real UCX on the software adapter.
