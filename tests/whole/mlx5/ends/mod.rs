//! Why a real job died, asked after it has gone.

mod cluster;
mod fates;
mod scheduled;
mod watched;
