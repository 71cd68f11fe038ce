//! A running daemon.
