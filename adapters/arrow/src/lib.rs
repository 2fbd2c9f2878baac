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
