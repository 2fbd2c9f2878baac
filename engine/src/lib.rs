//! Tidegate moves records between the threads, processes and hosts of a streaming pipeline.
//!
//! A [`Node`] is one process's endpoint. A producer opens a [`Partition`] on it, with one
//! subpartition for each consumer. A consumer opens a [`Gate`] over the subpartitions that it
//! wants, wherever they are. Only the [`Address`] differs between threads, processes and hosts.
//!
//! ```
//! use tidegate::{Item, Node};
//!
//! let node = Node::builder().listen("127.0.0.1:0").start()?;
//! let address = &node.addresses()[0];
//!
//! let mut words = node.partition("words").subpartitions(1).open()?;
//! words.write(0, b"tide")?;
//! words.write(0, b"gate")?;
//! let finish = words.finish();
//!
//! let mut gate = node.gate().channel(address, "words", 0).open()?;
//! let mut text = Vec::new();
//! while let Some(item) = gate.next()? {
//!     if let Item::Records(records) = item {
//!         records.for_each(|record| text.extend_from_slice(record));
//!     }
//! }
//! finish.wait()?; // Every consumer has everything.
//! assert_eq!(text, b"tidegate");
//! # Ok::<(), tidegate::Error>(())
//! ```

mod codec;
mod event;
mod gate;
mod input;
mod keys;
mod metrics;
mod node;
mod node_inner;
mod partition;
mod spill;
mod stage;
mod stored;
mod wait;

pub use bytes::Bytes;
#[cfg(feature = "serde")]
pub use codec::SerdeCodec;
pub use codec::{Codec, CodecError, PodCodec};
pub use event::{Barrier, Event};
pub use gate::{
    ChannelSource, Gate, GateBuilder, GateHandle, GateStream, Item, Message, ProducerState, RecordIter,
    Records, Resume,
};
pub use input::{
    AbortReason, Checkpoint, CheckpointMode, InFlightRecord, Input, InputBuilder, InputEvent, InputItem,
    InputState, Place, RefusedInput, SavedChannel,
};
pub use keys::{Key, KeyGroups};
pub use metrics::{
    ChannelMetrics, GateMetrics, NodeMetrics, PartitionMetrics, StoredMetrics, SubpartitionMetrics,
    SubscriberMetrics,
};
pub use node::{Node, NodeBuilder};
pub use partition::{
    Claim, Destination, DetachedClaim, Element, Finish, Flush, Partition, PartitionBuilder, PartitionSink,
    Record, Sending,
};
pub use stage::{Output, Stage, StageItem};
pub use stored::{Store, StoredPartition};
#[cfg(feature = "tls")]
pub use tidegate_transport::Certificates;
pub use tidegate_transport::store::AppendPoint;
pub use tidegate_transport::{
    Address, Compression, Driver, Error, ErrorKind, Escaped, Position, Result, ToAddress, Transport,
    WhenBehind,
};
pub use wait::Wait;

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct EmbeddingManual;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "tls"))]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/stored.md")]
struct StoredManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/shared.md")]
struct SharedManual;
