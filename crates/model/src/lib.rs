//! The values that the other crates pass between them: ids, evidence, observations of queues, reports and events.

pub mod evidence;
pub mod need;
pub mod observation;
pub mod port_counters;
pub mod readings;
pub mod report;
pub mod units;
