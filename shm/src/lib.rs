//! Shared memory for Tidegate: regions, the buffer pool, rings, the ready set and doorbells.
//!
//! This crate moves bytes and knows nothing of records or checkpoints. It is internal to the
//! `tidegate` crate and makes no promise of a stable API.
//!
//! A [`Writer`] fills buffers of one pool and publishes them on *subpartitions*. Each has a ring with
//! one [`Reader`], in this process or another. A reader learns of data through its [`ReadySet`],
//! and either side sleeps on a [`Doorbell`].
//!
//! The ring of a *shared* subpartition has any number of readers, its *subscribers*, and keeps its
//! [`History`] until the writer needs the room.
//!
//! A comment of the form "Release: `f`" beside an atomic operation names the function or the operation
//! that it synchronizes with.

mod buffer;
mod chunk;
mod cpu;
mod fork;
mod header;
mod lender;
mod reader;
mod ring;
mod signal;
mod sync;
mod word;
mod writer;

pub use buffer::config::{BUSY_BUFFERS, LARGEST_BUFFER_BYTES, MIN_PART_BYTES, PoolConfig, UNIT_BYTES};
pub use buffer::copier::Copier;
pub use buffer::loan::{PoolLoan, PoolTerms};
pub use buffer::pool::{EXCLUSIVE_BYTES, EventRoom};
pub use buffer::region::{HUGE_PAGE_BYTES, PAGE_BYTES, check_file_bytes, max_file_bytes};
pub use chunk::{Chunk, DATA};
#[cfg(loom)]
pub use cpu::{MEMBARRIER, Membarrier};
pub use cpu::{has_membarrier, prefetch};
pub use fork::{CloseOnFork, Origin, ProcessBound};
pub use header::FORMAT_VERSION;
pub use lender::{Lender, Loan};
pub use reader::{Extent, Glance, Pin, Reader};
pub use ring::Gauge;
pub use ring::memory::{MAX_SLOTS, Memory, ReaderId};
pub use signal::doorbell::Doorbell;
pub use signal::ready::{ReadySet, Signal};
pub use signal::spin::{Awaited, SPIN, Spin, Spun};
pub use writer::backlog::SLOT_BYTES;
pub use writer::claim::{Claim, DetachedClaim};
pub use writer::clearing::Clear;
pub use writer::history::{History, LogPoint, PassedEvents};
pub use writer::shared::{ReadLease, ReaderStand, SharedWriter, Totals};
pub use writer::subscribers::{JoinError, JoinTerms};
pub use writer::timer::FlushMode;
pub use writer::{RawEvent, Stall, Target, Writer};

/// A peer put a value into shared memory that cannot be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Corrupt(pub &'static str);

impl From<Corrupt> for std::io::Error {
    fn from(corrupt: Corrupt) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, corrupt)
    }
}
