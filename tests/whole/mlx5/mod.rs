//! Real UCX and its mlx5 transports on the software adapter, which `docs/development/adapter.md` describes.

mod demo;
mod ends;
mod harm;
mod legacy;
mod mpi;
mod nodes;
mod processes;
mod stalls;
pub mod support;
mod verbs;
mod waits;
