//! The source of partitions' metrics. A partition stays listed after its writer is gone, for as long as
//! its consumers hold any of its memory.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tidegate_transport::{PublishedPartition, SubpartitionStatus, lock};

use super::probe::next_id;
use super::stopwatch::Stopwatch;
use crate::{Compression, PartitionMetrics, SubpartitionMetrics, SubscriberMetrics, WhenBehind};

/// One partition's live counters. Its atomics are relaxed, as they guard no memory.
pub(crate) struct PartitionProbe {
    id: u64,
    published: Weak<PublishedPartition>,
    /// Its series have ended for good: a snapshot has left it out, or shown a newer partition of its name.
    retired: AtomicBool,
    /// One for each subpartition, and then one that runs while any of those does.
    pub(crate) backpressured: Box<[Stopwatch]>,
    /// Its `Partition` or its `Finish` is alive.
    pub(crate) has_writer: AtomicBool,
}

impl PartitionProbe {
    fn is_listed(&self, published: &PublishedPartition) -> bool {
        let is_awaited = |(index, status): (usize, &Arc<SubpartitionStatus>)| {
            published.writer.is_unread(index) && (status.consumer.get().is_some() || !published.has_failed())
        };
        if published.writer.is_shared() {
            return self.has_writer.load(Relaxed) || published.awaited_subscriber().is_some();
        }
        self.has_writer.load(Relaxed)
            || published.writer.is_pinned()
            || published.subpartitions.iter().enumerate().any(is_awaited)
    }

    pub(crate) fn snapshot(&self, published: &PublishedPartition) -> PartitionMetrics {
        let PublishedPartition { name, writer, subpartitions, .. } = published;
        let subpartition = |index: usize| {
            let (totals, consumer) = (writer.totals(index), subpartitions[index].consumer.get());
            SubpartitionMetrics {
                index,
                transport: consumer.map(|peer| peer.transport),
                peer: consumer.map(|peer| peer.name.clone()),
                compression: match subpartitions[index].may_pack.load(Relaxed) {
                    true => Compression::Lz4,
                    false => Compression::None,
                },
                records: totals.records,
                bytes: totals.bytes,
                buffers: totals.buffers,
                queued_bytes: if writer.is_shared() { 0 } else { writer.gauge(index).queued_bytes() },
                kept_buffers: writer.pinned_buffers(index).into(),
                credit_bytes: subpartitions[index].credit_bytes.load(Relaxed),
                backpressured: self.backpressured[index].elapsed(),
                subscribers: Vec::new(),
            }
        };
        let mut all = Vec::from_iter((0..subpartitions.len()).map(subpartition));
        for status in published.subscribers().into_iter().filter(|_| writer.is_shared()) {
            let (lag_bytes, lapped) = (status.gauge.queued_bytes(), status.gauge.is_lapped());
            let (peer, transport, when_behind) =
                (status.peer.name.clone(), status.peer.transport, status.when_behind);
            let metrics = &mut all[status.subpartition];
            metrics.queued_bytes = metrics.queued_bytes.max(if lapped { 0 } else { lag_bytes });
            let holds_writer_back = false;
            metrics.subscribers.push(SubscriberMetrics {
                peer,
                transport,
                when_behind,
                lag_bytes,
                lapped,
                holds_writer_back,
            });
        }
        for metrics in all.iter_mut().filter(|metrics| self.backpressured[metrics.index].is_running()) {
            let awaited = metrics.subscribers.iter_mut().filter(|it| it.when_behind == WhenBehind::Wait);
            if let Some(laggard) = awaited.max_by_key(|it| it.lag_bytes) {
                laggard.holds_writer_back = laggard.lag_bytes > 0;
            }
        }
        PartitionMetrics {
            id: self.id,
            retired: self.retired.load(Relaxed),
            name: name.clone(),
            shared: writer.is_shared(),
            finished: writer.is_finished(),
            pool_bytes: writer.capacity_bytes() as u64,
            pool_used_bytes: writer.used_bytes(),
            charged_bytes: writer.charged_bytes() as u64,
            backpressured: self.backpressured[subpartitions.len()].elapsed(),
            subpartitions: all,
        }
    }
}

/// A node's partitions, oldest first.
#[derive(Default)]
pub(crate) struct PartitionProbes(Mutex<Vec<Arc<PartitionProbe>>>);

impl PartitionProbes {
    pub(crate) fn add(&self, published: &Arc<PublishedPartition>) -> Arc<PartitionProbe> {
        let probe = Arc::new(PartitionProbe {
            id: next_id(),
            published: Arc::downgrade(published),
            retired: false.into(),
            backpressured: (0..=published.subpartitions.len()).map(|_| Stopwatch::default()).collect(),
            has_writer: true.into(),
        });
        let mut probes = lock(&self.0);
        if probes.len() == probes.capacity() {
            probes.retain(|probe| probe.published.strong_count() > 0);
        }
        probes.push(probe.clone());
        probe
    }

    pub(crate) fn snapshot(&self) -> Vec<PartitionMetrics> {
        let (probes, mut names, mut partitions) = (lock(&self.0).clone(), HashSet::new(), Vec::new());
        for probe in probes.iter().rev() {
            let listed = probe.published.upgrade().filter(|published| probe.is_listed(published));
            // A failed partition may still be listed when its name is opened again.
            if !listed.as_ref().is_some_and(|published| names.insert(published.name.clone())) {
                probe.retired.store(true, Relaxed);
            }
            partitions.extend(listed.map(|published| probe.snapshot(&published)));
        }
        partitions.reverse();
        partitions
    }
}
