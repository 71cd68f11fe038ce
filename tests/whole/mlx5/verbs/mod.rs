//! Programs that use libibverbs without UCX: NCCL, rdma-core's and perftest's tools, and our own.

mod healthy;
mod peers;
pub mod programs;
mod stalls;
