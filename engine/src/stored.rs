//! Partitions on disk: the settings for storing one, and the handle of one that is served.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tidegate_transport::Result;
use tidegate_transport::store::{DiskLimits, OlderLog, RunningStore, StoreSettings};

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
        Self(StoreSettings {
            folder: folder.as_ref().into(),
            limits: DiskLimits::default(),
            older_log: OlderLog::Refuse,
        })
    }

    /// The partition's disk quota. When it is reached, writes fail with
    /// [`ErrorKind::Limit`](crate::ErrorKind::Limit) until files are freed. By default the disk is the only limit.
    ///
    /// A writer at the quota waits for files that are about to be freed. If it ends at the quota, its wait
    /// fails, and consumers get the cause after the stored records.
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

    /// Frees the files whose last record is older than `age`, whether or not they have been read. A record is
    /// kept for up to a quarter longer. It applies while the writer's node serves the partition. It never frees
    /// the last file of a writer that has ended.
    pub fn keep_for(mut self, age: Duration) -> Self {
        self.0.limits.keep_for = Some(age);
        self
    }

    /// Starts a new file after about this much. Only whole files are freed. The default is 64 MiB, or an
    /// eighth of [`max_bytes`](Self::max_bytes) or a quarter of [`keep_bytes`](Self::keep_bytes) if that is less.
    pub fn segment_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.segment_bytes = Some(bytes);
        self
    }

    /// Removes what the folder holds under the partition's name, which is otherwise an error. A partition that
    /// is being written or served is never replaced. If the new log cannot be begun, the old one stays, unless
    /// the disk is full.
    pub fn replace(self, replace: bool) -> Self {
        self.choose(OlderLog::Replace, replace)
    }

    /// Goes on with what the folder holds under the partition's name, or starts that. Each subpartition goes on
    /// after its last whole record or event, even if it had ended, and
    /// [`Partition::append_point`](crate::Partition::append_point) says where that is. The subpartitions and the
    /// alignment must be as before. Opening waits for the disk.
    ///
    /// A node that still serves the partition must [`close`](StoredPartition::close) it first. A barrier is
    /// refused unless its id is above those in the log. What is taken back keeps its disk space until its file
    /// is freed.
    ///
    /// ```
    /// use tidegate::{Node, Store};
    ///
    /// let folder = tempfile::tempdir()?;
    /// for _restart in 0..2 {
    ///     let node = Node::builder().start()?;
    ///     let mut ticks = node.partition("ticks").store(Store::new(folder.path()).append(true)).open()?;
    ///     let next = ticks.append_point(0).map_or(0, |point| point.records);
    ///     (next..next + 10).try_for_each(|tick| ticks.write(0, &tick.to_le_bytes()))?;
    ///     ticks.finish().wait()?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append(self, append: bool) -> Self {
        self.choose(OlderLog::Append(None), append)
    }

    /// Like [`append`](Self::append), but takes back all that follows the barrier of checkpoint `id`. Opening
    /// fails with [`ErrorKind::NoSuchPosition`](crate::ErrorKind::NoSuchPosition), and changes nothing, unless
    /// every subpartition has that barrier or was finished before it.
    pub fn append_after_barrier(self, id: u64) -> Self {
        self.choose(OlderLog::Append(Some(id)), true)
    }

    /// The last choice that is switched on stands.
    fn choose(mut self, choice: OlderLog, is_on: bool) -> Self {
        if is_on || self.0.older_log == choice {
            self.0.older_log = if is_on { choice } else { OlderLog::Refuse };
        }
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
    ///
    /// A sync covers the names of the files and of the folders above them. Like `finish` and freeing, it fails
    /// and names the file if a write-back has failed, or if a file was removed, replaced or shortened.
    ///
    /// Without this call, a log is synced at each barrier and every second. The writer waits for that only once
    /// it is 16 files ahead of the disk. At an input, only `Completed` and the next `Snapshot` wait.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    /// Makes the barrier of checkpoint `id` durable, and then frees the files that end before it, except
    /// those that an input had not read at its snapshot, and so needs for a restore. Call it
    /// once that checkpoint is complete. It fails with [`ErrorKind::NoSuchPosition`](crate::ErrorKind::NoSuchPosition)
    /// if neither that barrier nor a later one was written. It blocks until the files are removed, while the
    /// writer and the consumers go on.
    ///
    /// If inputs have left such unread records, a node that opens the log later frees nothing for the
    /// checkpoints that were taken before. If retention has freed the barrier already, it succeeds and frees nothing.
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
