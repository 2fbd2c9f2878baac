//! Stored partitions. A *store* is the consumer of all its writer's rings, keeps what it reads in a *log*,
//! and writes to a new ring for each consumer. So neither the writer nor the consumers know of the files.
//!
//! ```text
//! writer's rings ─► intake ─► staging ─► log ─► files
//!                                │        │ cursor
//!                                └─► replay ◄┘ ─► a ring of the serving pools
//! ```
//!
//! Each file uses only those before it: `mark`, `format`, `files`, `folder`, `disk`, `segments`, `log`,
//! `staging`, `cursor`, `seek`, `freeing`, `pools`, `replay`, `intake`, `consumers`, `pump`, `thread`, `list`.

mod consumers;
mod cursor;
mod disk;
mod files;
mod folder;
mod format;
mod freeing;
mod intake;
mod list;
mod log;
mod mark;
mod pools;
mod pump;
mod replay;
mod seek;
mod segments;
mod staging;
mod thread;

pub use consumers::AnswerSender;
pub use files::{Segment, SegmentFiles, SyncWork};
pub use format::{LogHeader, STORE_VERSION};
pub(crate) use list::StoreList;
pub use log::{DiskLimits, Log};
pub use pump::{BATCH_TIME, Pump, WriterSide};
pub use segments::{SyncJob, UNSYNCED_SEGMENTS};
pub use thread::{RunningStore, StoreSettings};

pub use crate::node::stored::{ReplayRequest, StoreCommand, StoreEntry, StoreReport, Ticket};
