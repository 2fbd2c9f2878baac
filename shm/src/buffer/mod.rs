//! The memory that holds bytes: sealed regions, a writer's pool in one of them, and receive slabs.

pub(crate) mod config;
pub(crate) mod copier;
pub(crate) mod pool;
pub(crate) mod region;
pub(crate) mod slab;
