//! Tests of the whole program. `tests/run` installs what they need.

mod activity;
mod bridge;
mod check;
mod config;
mod daemon;
mod demo;
mod doctor;
mod fabric;
mod hook;
mod job;
mod lab;
mod metrics;
mod packages;
mod ports;
mod probe;
mod real_ucx;
mod recording;
mod scale;
mod schema;
mod shared_node;
mod simulator;
mod slurm;
mod socket;
mod support;
mod systemd;
mod top;
