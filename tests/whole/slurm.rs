//! Tests: slurm.
