//! A partition's settings.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tidegate_transport::record::{DEFAULT_ALIGNMENT, TIMESTAMP_BYTES, stride};
use tidegate_transport::{
    Compression, Error, ErrorExt, PoolRequest, Publication, PublishOptions, Result, Routing, limits,
};

use super::round_robin::RoundRobin;
use super::waiting::Waiter;
use super::writer::PartitionWriter;
use crate::node_inner::{NodeInner, check_name};
use crate::wait::deadline_after;
use crate::{KeyGroups, Partition, Store};

const MAX_RESERVE_BYTES: usize = 32 << 20;
const MAX_POOL_BYTES: usize = 2 << 30;
/// An overdraft must fit the slots of the shortest ring, even in buffers of the smallest size.
const MAX_OVERDRAFT_BYTES: usize = 192 << 10;

/// When written records become visible to the consumer, short of a full buffer or a call to
/// [`Partition::flush`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// Within this time, even if the writer never calls again. The default is 1 ms.
    Interval(Duration),
    /// After each record. Each write then pays for a fence.
    EveryRecord,
    /// Only on a full buffer, an event or a call to [`Partition::flush`].
    Manual,
}

impl Default for Flush {
    fn default() -> Self {
        Self::Interval(Duration::from_millis(1))
    }
}

/// The settings of a [`Partition`]. They are checked by [`open`](PartitionBuilder::open).
///
/// ```
/// # let node = tidegate::Node::builder().start()?;
/// let batches = node
///     .partition("batches")
///     .subpartitions(8)
///     .alignment(64)
///     .max_reserve_bytes(1 << 20)
///     .flush(tidegate::Flush::EveryRecord)
///     .open()?;
/// assert_eq!(batches.subpartitions(), 8);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use]
pub struct PartitionBuilder {
    node: Arc<NodeInner>,
    name: String,
    pool: PoolRequest,
    flush: Flush,
    key_groups: Option<usize>,
    random_first_turn: bool,
    consumer_timeout: Duration,
    options: PublishOptions,
    store: Option<Store>,
}

impl PartitionBuilder {
    pub(crate) fn new(node: Arc<NodeInner>, name: String) -> Self {
        let pool = PoolRequest {
            subpartitions: 1,
            shared: false,
            stored: false,
            alignment: DEFAULT_ALIGNMENT,
            pool_bytes: None,
            max_claim_bytes: 64 << 10,
            overdraft_bytes: 0,
        };
        Self {
            node,
            name,
            pool,
            flush: Flush::default(),
            key_groups: None,
            random_first_turn: false,
            consumer_timeout: Duration::MAX,
            options: PublishOptions::default(),
            store: None,
        }
    }

    /// The number of consumers: 1 by default, and up to 10,000.
    pub fn subpartitions(mut self, count: usize) -> Self {
        self.pool.subpartitions = count;
        self
    }

    /// Starts every payload at a multiple of `bytes`, on every transport: a power of two up to 64.
    /// The default and least is 4. A record's header takes as many bytes.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.pool.alignment = bytes;
        self
    }

    /// When records become visible.
    pub fn flush(mut self, flush: Flush) -> Self {
        self.flush = flush;
        self
    }

    /// Compresses the records on TCP. It stops by itself
    /// while they do not shrink, or while the link is faster than the compressor. A stored partition
    /// is compressed on disk too. Off by default.
    ///
    /// On TCP it costs time on both I/O threads, and a copy at each end.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.options.compression = compression;
        self
    }

    /// Lets any number of *subscribers* join and leave each subpartition while it is written. With none, the
    /// writer runs on. The [pool](Self::pool_bytes) keeps the newest records for those who come late, and each
    /// subscriber [chooses](crate::GateBuilder::when_behind) whether it holds the writer back. Off by
    /// default. A [stored](Self::store) partition has any number of consumers anyway, and ignores this.
    pub fn shared(mut self, shared: bool) -> Self {
        self.pool.shared = shared;
        self
    }

    /// Keeps the partition on disk, in a folder or as a [`Store`] says. Writes then wait only for the
    /// disk. Any number of consumers may read a subpartition, each [from its own position](crate::GateBuilder::starting_at),
    /// also after the writer has ended. [`Node::stored`](crate::Node::stored) gives its handle.
    ///
    /// Consumers that are behind share pools, so an event of more than 4 KiB may wait for one that has stalled.
    pub fn store(mut self, store: impl Into<Store>) -> Self {
        self.store = Some(store.into());
        self
    }

    /// The floating memory to reserve, beyond the minimum of each subpartition: up to 2 GiB. What the budget
    /// cannot give at once follows as it frees up. By default the partition takes what it needs of its share:
    /// up to 4 MiB, and more for many subpartitions. Only then does the pool also grow for records of up to an
    /// eighth of the budget, so that they are read in place. That is up to three such records for each
    /// subpartition, of under 64 MiB each.
    ///
    /// A pool gets at most half of the budget that is free, and `finish` gives back what it did not use. A
    /// subpartition may queue twice its even share. Broadcasts, and a consumer that reads more than the others,
    /// may queue 512 KiB even if that share is less.
    pub fn pool_bytes(mut self, bytes: usize) -> Self {
        self.pool.pool_bytes = Some(bytes);
        self
    }

    /// The largest record that [`Partition::reserve`] takes and that [`Partition::try_write`] is
    /// sure to: 64 KiB by default, and up to 32 MiB. It is set aside once, when the partition opens.
    /// So for records over 4 KiB these two calls can depend on the consumer of another
    /// subpartition, which [`Partition::write`] never does for more than 20 ms.
    pub fn max_reserve_bytes(mut self, bytes: usize) -> Self {
        self.pool.max_claim_bytes = bytes;
        self
    }

    /// What can be written without waiting once [`Partition::has_room`] has said yes: up to 192 KiB of framed
    /// records. It lets a task finish a burst and stay free for a checkpoint. The default is 0. Twice this is
    /// added to the partition's minimum, and 4.3 KiB for each subpartition.
    pub fn overdraft_bytes(mut self, bytes: usize) -> Self {
        self.pool.overdraft_bytes = bytes;
        self
    }

    /// The number of key groups for [`Partition::write_keyed`], in place of Flink's default. It also
    /// marks the partition as keyed, so that consumers [learn](crate::Gate::key_groups) how it spreads keys.
    pub fn key_groups(mut self, groups: usize) -> Self {
        self.key_groups = Some(groups);
        self
    }

    /// Starts [`Partition::write_round_robin`] at a random subpartition, as Flink does, and not at
    /// the first. Many short-lived producers then load their consumers evenly.
    pub fn random_first_turn(mut self, random: bool) -> Self {
        self.random_first_turn = random;
        self
    }

    /// How long after [`open`](Self::open) a consumer may still come. Past that, a write or a
    /// [`Finish`](crate::Finish) that would wait for a subpartition without one gives
    /// [`Unreachable`](crate::ErrorKind::Unreachable). By default they wait for ever. A stored or a shared
    /// partition waits for no absent consumer anyway.
    pub fn consumer_timeout(mut self, timeout: Duration) -> Self {
        self.consumer_timeout = timeout;
        self
    }

    /// Subscribes to the consumers' task events, which are dropped otherwise. `handler` gets the
    /// subpartition and the payload. It runs on the node's control thread, so it must not block.
    /// If it panics, the partition fails.
    pub fn on_task_event(mut self, handler: impl Fn(usize, &[u8]) + Send + Sync + 'static) -> Self {
        self.options.on_task_event = Some(Box::new(handler));
        self
    }

    pub(crate) fn subpartition_count(&self) -> usize {
        self.pool.subpartitions
    }

    /// If it is stored, it goes on after the barrier of checkpoint `id`.
    pub(crate) fn append_after_barrier(mut self, id: u64) -> Self {
        self.store = self.store.map(|store| store.append_after_barrier(id));
        self
    }

    /// Reserves the partition's memory and offers it to consumers. It does not wait for any.
    pub fn open(self) -> Result<Partition> {
        let Self {
            node,
            name,
            mut pool,
            flush,
            key_groups,
            random_first_turn,
            consumer_timeout,
            mut options,
            store,
        } = self;
        check_name(&name)?;
        for (setting, value, range) in [
            ("subpartitions", pool.subpartitions, 1..=limits::SUBPARTITIONS),
            ("pool_bytes", pool.pool_bytes.unwrap_or(0), 0..=MAX_POOL_BYTES),
            ("max_reserve_bytes", pool.max_claim_bytes, 0..=MAX_RESERVE_BYTES),
            ("overdraft_bytes", pool.overdraft_bytes, 0..=MAX_OVERDRAFT_BYTES),
        ] {
            if !range.contains(&value) {
                return Err(Error::invalid(format!(
                    "{setting} must be from {} to {}, not {value}",
                    range.start(),
                    range.end()
                )));
            }
        }
        if !pool.alignment.is_power_of_two() || pool.alignment > 64 {
            return Err(Error::invalid(format!(
                "alignment must be a power of two up to 64, not {}",
                pool.alignment
            )));
        }
        options.routing = key_groups
            .map(|groups| Routing { subpartitions: pool.subpartitions as u32, key_groups: groups as u32 });
        let key_groups = key_groups.map_or(KeyGroups::new(pool.subpartitions), |groups| {
            KeyGroups::with_groups(pool.subpartitions, groups)
        })?;
        let interval = match flush {
            Flush::Interval(interval) => Some(interval.min(Duration::from_secs(86_400))),
            Flush::EveryRecord => Some(Duration::ZERO),
            Flush::Manual => None,
        };
        let max_reserve_bytes = pool.max_claim_bytes.min(node.rules.max_bytes);
        pool.alignment = pool.alignment.max(DEFAULT_ALIGNMENT);
        pool.max_claim_bytes = stride(max_reserve_bytes + TIMESTAMP_BYTES, pool.alignment);

        let store = store.map(|store| store.0);
        let Publication { writer, partition: published, store } =
            node.runtime.publish(&name, pool, interval, options, store)?;
        let probe = node.probe.partitions.add(&published);
        let mut writer = PartitionWriter::new(
            writer,
            published,
            probe,
            node.runtime.handle().clone(),
            pool.alignment,
            node.rules.max_bytes,
            max_reserve_bytes,
        );
        if store.is_none() && !pool.shared {
            writer.consumer_deadline = deadline_after(consumer_timeout).map(|at| (at, consumer_timeout));
        }
        writer.store = store;
        let turn = if random_first_turn { RandomState::new().hash_one(&name) as usize } else { 0 };
        let round_robin = RoundRobin { next: turn % pool.subpartitions, subpartitions: pool.subpartitions };
        Ok(Partition { waiter: Waiter::new(writer), key_groups, round_robin })
    }
}

impl fmt::Debug for PartitionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartitionBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
