//! Partitions and gates, through the public API.

mod api;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod conversation;
mod membership;
mod metrics;
mod requests;
#[cfg(feature = "metrics")]
mod series;
mod task_events;
mod union;
