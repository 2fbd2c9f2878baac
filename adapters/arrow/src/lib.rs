//! Arrow record batches over Tidegate channels.
//!
//! A batch travels as one record, which is a whole Arrow IPC stream. The writer copies each of its
//! buffers once, into the partition's pool. The reader builds arrays that point at those bytes.
//!
//! ```
//! use arrow::array::{ArrayRef, Int32Array, RecordBatch};
//! use tidegate::{Address, Node};
//! use tidegate_arrow::{ALIGNMENT_BYTES, BatchReader, BatchWriter, Received};
//!
//! let node = Node::builder().start()?;
//! let partition = node.partition("tides").alignment(ALIGNMENT_BYTES).open()?;
//! let gate = node.gate().channel(Address::this_node(), "tides", 0).open()?;
//!
//! let heights: ArrayRef = std::sync::Arc::new(Int32Array::from(vec![412, 388, 431]));
//! let sent = RecordBatch::try_from_iter([("height_cm", heights)])?;
//! let mut writer = BatchWriter::new(partition);
//! writer.write(0, &sent)?;
//! let finish = writer.finish();
//!
//! for received in BatchReader::new(gate) {
//!     if let Received::Batch { batch, .. } = received? {
//!         assert_eq!(batch, sent);
//!     }
//! }
//! finish.wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Dictionaries
//!
//! | Dictionary | What each record carries |
//! | --- | --- |
//! | Ordered, or in a column that has an ordered one | All values, in their order, and the same codes |
//! | Up to 4 KiB, or of nested values | The same |
//! | Any other | The values that the batch uses, under new codes |
//!
//! # Copies and limits
//!
//! A slice, nested or not, travels without the rows before and after it. There is more than one copy when:
//!
//! - A third or more of a view array's string bytes is unused, as after a slice or a filter. It is compacted first.
//! - A column has a dictionary, whose values are copied while they are encoded.
//! - A batch does not fit the pool in one piece, so that the gate puts it together again.
//! - The reader already holds its channel's allowance of kept records.
//!
//! The writer refuses the two types that IPC cannot carry: a dictionary whose values are directly a dictionary,
//! and a type nested more than about 60 levels deep. The reader validates every batch, including its UTF-8. An
//! invalid record gives [`Error::Decode`], and cancels that channel alone.

mod decode;
mod encode;
mod keyed;
mod reader;
mod trim;
mod views;
mod writer;

pub use decode::Decoder;
pub use encode::EncodedBatch;
pub use keyed::split_by_key;
pub use reader::{BatchReader, Received};
pub use writer::BatchWriter;

/// The alignment to open a partition with. Below 16 bytes, Arrow copies some arrays on receipt.
pub const ALIGNMENT_BYTES: usize = 64;

/// Why a batch was not written or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The channel failed, or refused the record.
    #[error(transparent)]
    Channel(#[from] tidegate::Error),
    /// Arrow's IPC format cannot hold the batch.
    #[error("cannot encode the batch: {0}")]
    Encode(arrow_schema::ArrowError),
    /// The columns of a key are missing, or of a type that is no key.
    #[error("cannot key the batch: {0}")]
    Key(String),
    /// A record is not valid Arrow data. The reader has cancelled its channel.
    #[error("channel {channel} does not carry valid Arrow batches: {cause}")]
    Decode {
        /// The channel's index in its gate.
        channel: usize,
        /// What is wrong with the record.
        cause: arrow_schema::ArrowError,
    },
}
