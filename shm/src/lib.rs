//! Shared memory for Tidegate: regions, the buffer pool, rings, the ready set and doorbells.
//!
//! This crate moves bytes and knows nothing of records or checkpoints. It is internal to the
//! `tidegate` crate and makes no promise of a stable API.
//!
//! A [`Writer`] fills buffers of one pool and publishes them on *lanes*. Each lane is a ring with
//! one [`Reader`], in this process or another. A reader learns of data through its [`ReadySet`],
//! and either side sleeps on a [`Bell`].

mod bell;
mod claim;
mod copier;
mod cpu;
mod layout;
mod ledger;
mod pool;
mod reader;
mod ready;
mod region;
mod ring;
mod shape;
mod slab;
mod source;
mod sync;
mod tally;
mod writer;

pub use bell::Bell;
pub use claim::Claim;
pub use copier::Copier;
#[cfg(loom)]
pub use cpu::{MEMBARRIER, Membarrier};
pub use cpu::{has_membarrier, prefetch};
pub use layout::{FORMAT_VERSION, Memory};
pub use ledger::LaneState;
pub use pool::{HOME_BYTES, NoteRoom};
pub use reader::{Piece, Pin, Reader};
pub use ready::{ReadySet, Signal};
pub use region::map_file;
pub use ring::{DATA, Gauge};
pub use shape::Shape;
pub use slab::{Slab, SlabPool, View};
pub use source::{FlushMode, Loan, Source, Totals};
pub use tally::Tally;
pub use writer::{Note, Stall, Target, Writer};

/// A peer put a value into shared memory that cannot be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Corrupt(pub &'static str);

impl From<Corrupt> for std::io::Error {
    fn from(corrupt: Corrupt) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, corrupt)
    }
}
