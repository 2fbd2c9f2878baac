//! The size of a cluster, which also decides how many files each large table is split into.

/// How many worker processes a cluster has.
pub const WORKERS: usize = 3;
/// How many partitions each task has.
pub const PARTITIONS: usize = 2;
