//! TPC-H on three DataFusion worker processes, over Tidegate or over Arrow Flight.

pub mod bench;
pub mod cluster;
pub mod data;
mod layout;
pub mod queries;
mod secret;
pub mod shuffle;
pub mod transport;
pub mod usage;
pub mod worker;
