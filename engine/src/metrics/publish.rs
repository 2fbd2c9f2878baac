//! Hands a snapshot to the recorder of the `metrics` crate.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ::metrics::{Label, Unit, counter, describe_counter, describe_gauge, gauge};
use tidegate_transport::lock;

use crate::{ChannelMetrics, GateMetrics, NodeMetrics, PartitionMetrics, StoredMetrics, SubpartitionMetrics};

enum Reading<T> {
    Counter(Unit, fn(&T) -> u64),
    Gauge(Unit, fn(&T) -> f64),
}
use Reading::{Counter, Gauge};

/// A name, what it means, and how to read it.
type Series<T> = (&'static str, &'static str, Reading<T>);

#[rustfmt::skip]
const NODE: &[Series<NodeMetrics>] = &[
    ("tidegate_budget_bytes", "The node's memory budget.", Gauge(Unit::Bytes, |m| m.budget_bytes as f64)),
    ("tidegate_used_bytes", "The part of the budget that is taken.", Gauge(Unit::Bytes, |m| m.used_bytes as f64)),
    ("tidegate_registered_bytes", "Memory registered with io_uring.", Gauge(Unit::Bytes, |m| m.registered_bytes as f64)),
    ("tidegate_connections", "Open connections to other nodes.", Gauge(Unit::Count, |m| m.connections as f64)),
    ("tidegate_retransmits_total", "TCP segments that were sent again.", Counter(Unit::Count, |m| m.retransmits)),
    ("tidegate_received_bytes_total", "Bytes read from TCP.", Counter(Unit::Bytes, |m| m.received_bytes)),
    ("tidegate_fixed_read_bytes_total", "Bytes read into registered buffers.", Counter(Unit::Bytes, |m| m.fixed_read_bytes)),
    ("tidegate_copied_bytes_total", "Payload bytes copied after the write.", Counter(Unit::Bytes, |m| m.copied_bytes)),
];

// Times only grow, but are gauges: a counter of the `metrics` crate holds no fractions.
#[rustfmt::skip]
const PARTITION: &[Series<PartitionMetrics>] = &[
    ("tidegate_partition_pool_bytes", "The size of the partition's pool.", Gauge(Unit::Bytes, |m| m.pool_bytes as f64)),
    ("tidegate_partition_pool_used_bytes", "The part of the pool that is in use.", Gauge(Unit::Bytes, |m| m.pool_used_bytes as f64)),
    ("tidegate_partition_charged_bytes", "What the partition holds of the node's budget.", Gauge(Unit::Bytes, |m| m.charged_bytes as f64)),
    ("tidegate_partition_backpressured_seconds", "All the time that the writer has waited for room.", Gauge(Unit::Seconds, |m| m.backpressured.as_secs_f64())),
];

#[rustfmt::skip]
const SUBPARTITION: &[Series<SubpartitionMetrics>] = &[
    ("tidegate_subpartition_records_total", "Records written.", Counter(Unit::Count, |m| m.records)),
    ("tidegate_subpartition_bytes_total", "Bytes written, with headers and padding.", Counter(Unit::Bytes, |m| m.bytes)),
    ("tidegate_subpartition_buffers_total", "Buffers written.", Counter(Unit::Count, |m| m.buffers)),
    ("tidegate_subpartition_queued_bytes", "Bytes that wait for the consumer.", Gauge(Unit::Bytes, |m| m.queued_bytes as f64)),
    ("tidegate_subpartition_kept_buffers", "Buffers in which the consumer keeps records.", Gauge(Unit::Count, |m| m.kept_buffers as f64)),
    ("tidegate_subpartition_credit_bytes", "Bytes that the consumer has room for.", Gauge(Unit::Bytes, |m| m.credit_bytes as f64)),
    ("tidegate_subpartition_subscribers", "Those that read it now, if it is shared.", Gauge(Unit::Count, |m| m.subscribers.len() as f64)),
    ("tidegate_subpartition_backpressured_seconds", "All the time that the writer has waited for this consumer.", Gauge(Unit::Seconds, |m| m.backpressured.as_secs_f64())),
];

/// The subscribers of one subpartition that are on the same node.
#[derive(Default)]
struct Subscribers {
    lag_bytes: u64,
    hold_writer_back: bool,
}

#[rustfmt::skip]
const SUBSCRIBERS: &[Series<Subscribers>] = &[
    ("tidegate_subscriber_lag_bytes", "Bytes that it has not read, or not been sent.", Gauge(Unit::Bytes, |m| m.lag_bytes as f64)),
    ("tidegate_subscriber_holds_writer_back", "1 while the writer waits for it.", Gauge(Unit::Count, |m| f64::from(m.hold_writer_back))),
];

#[rustfmt::skip]
const STORED: &[Series<StoredMetrics>] = &[
    ("tidegate_stored_disk_bytes", "The size of the stored partition's files.", Gauge(Unit::Bytes, |m| m.disk_bytes as f64)),
    ("tidegate_stored_files", "The number of its files.", Gauge(Unit::Count, |m| m.files as f64)),
    ("tidegate_stored_consumers", "The channels that read it.", Gauge(Unit::Count, |m| m.consumers as f64)),
    ("tidegate_stored_file_read_bytes_total", "Bytes that consumers got from its files.", Counter(Unit::Bytes, |m| m.file_read_bytes)),
    ("tidegate_stored_memory_read_bytes_total", "Bytes that consumers got from memory.", Counter(Unit::Bytes, |m| m.memory_read_bytes)),
];

#[rustfmt::skip]
const GATE: &[Series<GateMetrics>] = &[
    ("tidegate_gate_local_bytes_total", "Bytes read from local channels.", Counter(Unit::Bytes, |m| m.local_bytes)),
    ("tidegate_gate_remote_bytes_total", "Bytes read from remote channels.", Counter(Unit::Bytes, |m| m.remote_bytes)),
    ("tidegate_gate_copied_bytes_total", "Payload bytes copied for this gate.", Counter(Unit::Bytes, |m| m.copied_bytes)),
    ("tidegate_gate_borrowed_bytes", "What the gate holds of the node's floating credit.", Gauge(Unit::Bytes, |m| m.borrowed_bytes as f64)),
    ("tidegate_gate_idle_seconds", "All the time that the reader has waited for input.", Gauge(Unit::Seconds, |m| m.idle.as_secs_f64())),
    ("tidegate_gate_alignment_seconds", "All the time spent aligning barriers.", Gauge(Unit::Seconds, |m| m.alignment.as_secs_f64())),
];

#[rustfmt::skip]
const CHANNEL: &[Series<ChannelMetrics>] = &[
    ("tidegate_channel_records_total", "Records read.", Counter(Unit::Count, |m| m.records)),
    ("tidegate_channel_skipped_records_total", "Records that it has missed, as a subscriber that skips.", Counter(Unit::Count, |m| m.skipped_records)),
    ("tidegate_channel_bytes_total", "Bytes read, with headers and padding.", Counter(Unit::Bytes, |m| m.bytes)),
    ("tidegate_channel_buffers_total", "Buffers read.", Counter(Unit::Count, |m| m.buffers)),
    ("tidegate_channel_copied_bytes_total", "Payload bytes copied for this channel.", Counter(Unit::Bytes, |m| m.copied_bytes)),
    ("tidegate_channel_queued_bytes", "Bytes that have arrived and are not read yet.", Gauge(Unit::Bytes, |m| m.queued_bytes as f64)),
    ("tidegate_channel_credit_bytes", "Bytes that the producer may still send.", Gauge(Unit::Bytes, |m| m.credit_bytes as f64)),
    ("tidegate_channel_borrowed_bytes", "What the channel holds of the node's floating credit.", Gauge(Unit::Bytes, |m| m.borrowed_bytes as f64)),
    ("tidegate_channel_receive_buffers", "Receive buffers that its unread or kept records hold.", Gauge(Unit::Count, |m| m.receive_buffers as f64)),
    ("tidegate_channel_checkpoint_wait_seconds", "How long the pending checkpoint has waited for it, or 0.", Gauge(Unit::Seconds, |m| m.checkpoint_wait.as_secs_f64())),
    ("tidegate_channel_reconnecting", "1 while the channel has lost its connection and dials again.", Gauge(Unit::Count, |m| f64::from(m.reconnecting))),
    ("tidegate_channel_reconnects_total", "How often it has lost its connection and dialed again.", Counter(Unit::Count, |m| m.reconnects)),
    ("tidegate_channel_ended", "1 once the channel has ended.", Gauge(Unit::Count, |m| f64::from(m.ended))),
];

fn describe<T>(table: &[Series<T>]) {
    for &(name, help, ref reading) in table {
        match *reading {
            Counter(unit, _) => describe_counter!(name, unit, help),
            Gauge(unit, _) => describe_gauge!(name, unit, help),
        }
    }
}

/// A series that the last published snapshot had.
#[derive(Debug)]
enum Published {
    /// The id of the gate or partition that it counted for, and that one's count.
    Counter { owner: u64, count: u64 },
    /// What it is set to once its gate or partition has closed.
    Gauge { when_closed: f64 },
}

type PublishedSeries = HashMap<(&'static str, Arc<[Label]>), Published>;

/// What a node has published last. A recorder never drops a series or lowers a counter, so a name that
/// closes or is opened again needs this. It holds the series of one snapshot and no more.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    snapshot: u64,
    series: PublishedSeries,
}

/// A snapshot's link to the ledger of its node.
#[derive(Clone, Debug)]
pub(crate) struct LedgerTicket {
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    /// Its number among the node's snapshots.
    pub(crate) snapshot: u64,
}

/// One snapshot on its way to the recorder.
#[derive(Default)]
struct Recording {
    /// The series of the snapshot before, less those that this one has had so far.
    before: PublishedSeries,
    now: PublishedSeries,
    /// Whether counters are raised by what is new. Without a ledger that is unknown.
    adds: bool,
}

impl Recording {
    /// `closed` is what `source` would show once it has closed.
    fn record<T>(&mut self, table: &[Series<T>], source: &T, closed: &T, owner: u64, labels: &[Label]) {
        let shared = Arc::<[Label]>::from(labels);
        for &(name, _, ref reading) in table {
            let key = (name, shared.clone());
            let before = self.before.remove(&key);
            match reading {
                Counter(_, read) => {
                    let (counter, count) = (counter!(name, labels.iter()), read(source));
                    let counted = match before {
                        Some(Published::Counter { owner: last, count }) if last == owner => count,
                        _ => 0,
                    };
                    if self.adds {
                        counter.increment(count.saturating_sub(counted));
                    }
                    // This only ever raises it, for a recorder that has missed earlier snapshots.
                    counter.absolute(count);
                    self.now.insert(key, Published::Counter { owner, count: count.max(counted) });
                }
                Gauge(unit, read) => {
                    gauge!(name, labels.iter()).set(read(source));
                    let last = if *unit == Unit::Seconds { source } else { closed };
                    self.now.insert(key, Published::Gauge { when_closed: read(last) });
                }
            }
        }
    }

    fn record_subscribers(&mut self, subpartition: &SubpartitionMetrics, owner: u64, labels: &[Label]) {
        let mut by_peer = HashMap::<&str, Subscribers>::new();
        for subscriber in &subpartition.subscribers {
            let all = by_peer.entry(&subscriber.peer).or_default();
            all.lag_bytes = all.lag_bytes.max(subscriber.lag_bytes);
            all.hold_writer_back |= subscriber.holds_writer_back;
        }
        for (peer, all) in by_peer {
            let labels = [labels, &[Label::new("subscriber", peer.to_owned())]].concat();
            self.record(SUBSCRIBERS, &all, &Default::default(), owner, &labels);
        }
    }

    fn record_node(&mut self, node: &NodeMetrics) {
        self.record(NODE, node, &Default::default(), 0, &[]);
        for partition in node.partitions.iter().filter(|partition| !partition.retired) {
            let name = Label::new("partition", partition.name.clone());
            self.record(PARTITION, partition, &Default::default(), partition.id, std::slice::from_ref(&name));
            for subpartition in &partition.subpartitions {
                let labels = [name.clone(), Label::new("subpartition", subpartition.index.to_string())];
                self.record(SUBPARTITION, subpartition, &Default::default(), partition.id, &labels);
                self.record_subscribers(subpartition, partition.id, &labels);
            }
        }
        for stored in &node.stored {
            let name = Label::new("partition", stored.name.clone());
            self.record(STORED, stored, &Default::default(), stored.id, &[name]);
        }
        let ended = ChannelMetrics { ended: true, ..Default::default() };
        for gate in &node.gates {
            let own =
                [Label::new("gate", gate.name.clone()), Label::new("gate_index", gate.index.to_string())];
            self.record(GATE, gate, &Default::default(), gate.id, &own);
            for channel in &gate.channels {
                let mut labels = own.to_vec();
                labels.extend([
                    Label::new("channel", channel.index.to_string()),
                    Label::new("partition", channel.partition.clone()),
                    Label::new("subpartition", channel.subpartition.to_string()),
                ]);
                self.record(CHANNEL, channel, &ended, gate.id, &labels);
            }
        }
    }

    /// Gives the gauges of what has closed their last values, and returns this snapshot's series.
    fn finish(self) -> PublishedSeries {
        for ((name, labels), series) in self.before {
            if let Published::Gauge { when_closed } = series {
                gauge!(name, labels.iter()).set(when_closed);
            }
        }
        self.now
    }
}

impl NodeMetrics {
    /// Hands this snapshot to the current recorder of the [`metrics`] crate.
    ///
    /// Call it before each scrape, or on a timer of your own: the library keeps none for this, so
    /// that an idle node sleeps. Needs the `metrics` feature.
    ///
    /// For a snapshot from [`Node::metrics`](crate::Node::metrics), the counters of a name that is opened
    /// again go on from their totals, and the gauges of what has closed fall to zero. One that is older
    /// than the last that was published is ignored. A recorder keeps every series, so where many
    /// subscribers come and go, have it drop idle ones.
    ///
    /// ```
    /// let node = tidegate::Node::builder().start()?;
    /// node.metrics().publish();
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn publish(&self) {
        describe(NODE);
        describe(PARTITION);
        describe(SUBPARTITION);
        describe(SUBSCRIBERS);
        describe(STORED);
        describe(GATE);
        describe(CHANNEL);
        let Some(LedgerTicket { ledger, snapshot }) = &self.ledger else {
            return Recording::default().record_node(self);
        };
        let mut ledger = lock(ledger);
        if *snapshot >= ledger.snapshot {
            let before = std::mem::take(&mut ledger.series);
            let mut recording = Recording { before, adds: true, ..Default::default() };
            recording.record_node(self);
            *ledger = Ledger { snapshot: *snapshot, series: recording.finish() };
        }
    }
}
