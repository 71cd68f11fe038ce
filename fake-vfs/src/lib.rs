//! A model of UCX's send queues that knows the truth, and what UCX's VFS shows of one.
//!
//! ```
//! use fake_vfs::{Counter, SendQueue, Transport};
//!
//! let mut queue = SendQueue::new(Transport::RcMlx5, 0);
//! queue.post(2, false);
//! assert!(!queue.owed());
//! queue.post(1, true);
//! assert!(queue.owed());
//! assert_eq!(queue.counter(Counter::PrevSwPi), 2);
//! ```

mod files;
mod queue;

pub use files::{Content, UD_CLOSED, UD_OPEN, Ucx};
pub use queue::{Counter, SendQueue, Transport};
