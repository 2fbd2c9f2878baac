//! The memory that holds bytes: sealed regions, and a writer's pool in one of them.

mod arena;
mod bitmap;
pub(crate) mod config;
pub(crate) mod copier;
pub(crate) mod loan;
pub(crate) mod pool;
pub(crate) mod region;
mod shares;
