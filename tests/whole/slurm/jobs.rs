//! `job` on a real Slurm, for jobs that are more than one id.
