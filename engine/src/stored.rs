//! Partitions on disk: the settings for storing one, and the handle of one that is served.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tidegate_transport::Result;
use tidegate_transport::store::{DiskLimits, RunningStore, StoreSettings};

use crate::StoredMetrics;

/// Where a partition is [stored](crate::PartitionBuilder::store), and how much of it is kept. A path
/// alone gives the defaults.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let node = tidegate::Node::builder().start()?;
/// let last_gigabyte = tidegate::Store::new(folder.path()).keep_bytes(1 << 30);
/// let clicks = node.partition("clicks").store(last_gigabyte).open()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Store(pub(crate) StoreSettings);

impl Store {
    /// Stores in `folder`, which is created if it is missing. Partitions of different names may share one.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self(StoreSettings { folder: folder.as_ref().into(), limits: DiskLimits::default(), replace: false })
    }

    /// The partition's disk quota. When it is reached the writer fails with
    /// [`ErrorKind::Limit`](crate::ErrorKind::Limit). By default the disk is the only limit.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.max_bytes = Some(bytes);
        self
    }

    /// Frees the oldest files while at least `bytes` would remain durable, whether or not they have been read.
    /// By default nothing is freed.
    pub fn keep_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.keep_bytes = Some(bytes);
        self
    }

    /// Starts a new file after about this much. Only whole files are freed. The default is 64 MiB, or an
    /// eighth of [`max_bytes`](Self::max_bytes) or a quarter of [`keep_bytes`](Self::keep_bytes) if that is less.
    pub fn segment_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.segment_bytes = Some(bytes);
        self
    }

    /// Removes what the folder holds under the partition's name, which is otherwise an error. A partition
    /// that is being written or served is never replaced.
    pub fn replace(mut self, replace: bool) -> Self {
        self.0.replace = replace;
        self
    }
}

impl<P: AsRef<Path>> From<P> for Store {
    fn from(folder: P) -> Self {
        Self::new(folder)
    }
}

/// A stored partition that a node serves, for any thread. The node serves it until it is closed or
/// deleted, or the node shuts down. Dropping this changes nothing.
///
/// ```
/// use tidegate::{Address, Item, Node, Position};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// let writer = Node::builder().start()?;
/// let mut words = writer.partition("words").store(folder).open()?;
/// words.write(0, b"tide")?;
/// words.write(0, b"gate")?;
/// words.finish().wait()?; // durable, though nobody has read it
/// drop(writer);
///
/// let node = Node::builder().start()?;
/// let [words] = &node.serve(folder)?[..] else { panic!("the folder holds one partition") };
/// let channel = node.gate().channel(Address::this_node(), "words", 0);
/// let mut gate = channel.starting_at(Position::after_records(1)).open()?;
/// let Some(Item::Records(mut records)) = gate.next()? else { panic!("a record is left") };
/// assert_eq!(records.next(), Some(&b"gate"[..]));
/// words.delete()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct StoredPartition(pub(crate) Arc<RunningStore>);

impl StoredPartition {
    /// The name that consumers ask for.
    pub fn name(&self) -> &str {
        &self.0.entry().name
    }

    /// The number of subpartitions.
    pub fn subpartitions(&self) -> usize {
        self.0.entry().subpartitions
    }

    /// Blocks until all that the writer had [flushed](crate::Partition::flush) before the call is durable. The
    /// writer stays open. It fails if the writer has failed to store something.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    /// Makes the barrier of checkpoint `id` durable, and then frees the files that end before it. Call it
    /// once that checkpoint is complete. It fails with [`ErrorKind::NoSuchPosition`](crate::ErrorKind::NoSuchPosition)
    /// if neither that barrier nor a later one was written. It blocks until the files are removed, while the
    /// writer and the consumers go on.
    pub fn free_before_checkpoint(&self, id: u64) -> Result<()> {
        self.0.free_before(id)
    }

    /// Stops serving it, and leaves its files. Its writer fails unless its wait is over, and so does each
    /// consumer that has not been sent its end.
    pub fn close(&self) -> Result<()> {
        self.0.close(false)
    }

    /// Like [`close`](Self::close), and removes its files so that no power cut brings them back.
    pub fn delete(&self) -> Result<()> {
        self.0.close(true)
    }

    /// A snapshot.
    pub fn metrics(&self) -> StoredMetrics {
        self.0.check_origin().map(|()| StoredMetrics::of(self.0.entry())).unwrap_or_default()
    }
}

impl fmt::Debug for StoredPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredPartition").field("name", &self.name()).finish_non_exhaustive()
    }
}
