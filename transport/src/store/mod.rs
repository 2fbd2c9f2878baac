//! Stored partitions. A *store* is the reader of all its writer's rings, and keeps what it reads in a *log*.
//! A consumer that keeps up reads the same rings in place. For one that is behind, the store fills a ring.
//!
//! ```text
//! writer's rings ─► intake ─► staging ─► log ─► files
//!    │                           │        │ cursor
//!    └─► live consumers          └─► replay ◄┘ ─► a ring of the serving pools
//! ```
//!
//! To read the files in order: `mark`, `format`, `files`, `folder`, `disk`, `segments`, `durable`, `log`, `sparse`,
//! `history`, `opening`, `staging`, `cursor`, `seek`, `freeing`, `holds`, `announcer`, `append`, `replace`, `pools`, `live`,
//! `replay`, `intake`, `consumers`, `charges`, `pump`, `thread`, `list`.

mod announcer;
mod append;
pub(crate) mod charges;
mod consumers;
mod cursor;
mod disk;
mod durable;
mod files;
mod folder;
mod format;
mod freeing;
mod history;
mod holds;
mod intake;
mod list;
mod live;
mod log;
mod mark;
mod opening;
mod pools;
mod pump;
mod replace;
mod replay;
mod seek;
mod segments;
mod sparse;
mod staging;
mod thread;

pub use append::{AppendPoint, append_to_log};
pub use consumers::AnswerSender;
pub use files::{Segment, SegmentFiles, SyncWork};
pub use format::{LogHeader, STORE_VERSION};
pub(crate) use list::StoreList;
pub use log::{DiskLimits, Log};
pub use opening::open_log;
pub use pump::{BATCH_TIME, Pump, WriterSide};
pub use replace::replace_log;
pub use segments::{SyncJob, UNSYNCED_SEGMENTS};
pub use thread::{OlderLog, RunningStore, StoreSettings};

pub use crate::node::stored::{ReplayRequest, StoreCommand, StoreEntry, StoreReport, Ticket, WakeOnDrop};
