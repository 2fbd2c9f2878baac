//! Partitions and gates, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod conformance;
