//! Whether this node can be watched, and what must change if not.
