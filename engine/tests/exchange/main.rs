//! Partitions and gates, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod metrics;
mod requests;
mod task_events;
mod union;
