//! The send queues that libibverbs keeps in a process's memory, for its mlx5 and rxe providers. `docs/verbs.md` has
//! the method.

// The half that blocks.
mod completions;
mod contexts;
mod fork;
mod known_qp;
mod mlx5;
mod mlx5_completions;
mod mlx5_table;
mod public;
mod rxe;
mod search;
mod session;

// What passes between the halves.
pub mod raw;

// The pure half.
mod decoder;

pub use self::decoder::Decoder;
pub use self::raw::{Gap, VerbsRead};
pub use self::session::Session;
