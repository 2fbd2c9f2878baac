//! The live counters behind the metrics. One thread writes each, once per buffer or wait, and any
//! thread reads. Relaxed throughout: they guard no memory.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tidegate_transport::{ChannelGauges, ChannelHandle, NodeHandle, NodeState, Transport, lock};

use super::partition_probe::PartitionProbes;
use super::stopwatch::Stopwatch;
use crate::{ChannelMetrics, GateMetrics, NodeMetrics, StoredMetrics};

/// The id of a new gate or partition.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A channel's metrics, and how many of its bytes came over TCP.
#[derive(Clone, Default)]
struct ChannelReport {
    metrics: ChannelMetrics,
    remote_bytes: u64,
}

impl ChannelReport {
    /// Adds what the channel's producer has brought, and describes that producer.
    fn with(&self, handle: &ChannelHandle) -> Self {
        let ChannelGauges { queued_bytes, credit_bytes, borrowed_bytes, receive_buffers, copied_bytes } =
            handle.gauges();
        let (read, earlier, transport) = (handle.counts(), &self.metrics, handle.transport());
        let (reconnecting, reconnects) = handle.reconnects();
        let metrics = ChannelMetrics {
            partition: handle.partition.clone(),
            subpartition: handle.subpartition,
            address: handle.address().map(ToString::to_string),
            transport,
            ended: handle.is_closed(),
            reconnecting,
            reconnects: earlier.reconnects + reconnects,
            records: earlier.records + read.records,
            skipped_records: earlier.skipped_records + read.skipped_records,
            shared: handle.is_subscriber(),
            bytes: earlier.bytes + read.bytes,
            buffers: earlier.buffers + read.buffers,
            copied_bytes: earlier.copied_bytes + copied_bytes,
            queued_bytes,
            credit_bytes,
            borrowed_bytes,
            receive_buffers,
            ..ChannelMetrics::default()
        };
        let remote_bytes = if transport == Some(Transport::Tcp) { read.bytes } else { 0 };
        Self { metrics, remote_bytes: self.remote_bytes + remote_bytes }
    }
}

/// The metrics of one channel. They go on when its producer is replaced.
pub(crate) struct ChannelProbe {
    /// What its earlier producers have brought, and its present one.
    producers: Mutex<(ChannelReport, Option<Arc<ChannelHandle>>)>,
    /// What the gate has copied.
    copied_bytes: AtomicU64,
    /// The gate's pending checkpoint waits for it.
    is_awaited: AtomicBool,
    node: NodeHandle,
}

impl ChannelProbe {
    pub(crate) fn new(handle: Arc<ChannelHandle>, node: NodeHandle) -> Self {
        Self {
            producers: (ChannelReport::default(), Some(handle)).into(),
            copied_bytes: 0.into(),
            is_awaited: false.into(),
            node,
        }
    }

    /// Lets go of the channel's handle, which would keep the gate's descriptors open.
    pub(crate) fn end(&self) {
        let (earlier, present) = &mut *lock(&self.producers);
        let Some(handle) = present.take() else { return };
        *earlier = earlier.with(&handle);
        let last = &mut earlier.metrics;
        (last.queued_bytes, last.credit_bytes, last.borrowed_bytes, last.receive_buffers) = (0, 0, 0, 0);
        (last.ended, last.reconnecting) = (true, false);
    }

    pub(crate) fn count_copy(&self, len: usize) {
        self.copied_bytes.fetch_add(len as u64, Relaxed);
        self.node.count_copy(len);
    }

    pub(crate) fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
    }

    /// The partition and the subpartition that it reads.
    pub(crate) fn source(&self) -> (String, usize) {
        let ChannelMetrics { partition, subpartition, .. } = self.snapshot(0).metrics;
        (partition, subpartition)
    }

    /// The whole records that the channel has taken from its producers.
    pub(crate) fn records(&self) -> u64 {
        self.snapshot(0).metrics.records
    }

    fn snapshot(&self, index: usize) -> ChannelReport {
        let (earlier, present) = &*lock(&self.producers);
        let mut report = present.as_ref().map_or_else(|| earlier.clone(), |handle| earlier.with(handle));
        report.metrics.index = index;
        report.metrics.copied_bytes += self.copied_bytes.load(Relaxed);
        report
    }
}

/// What some channels have read in all.
#[derive(Clone, Copy, Default)]
struct GateTotals {
    bytes: u64,
    remote_bytes: u64,
    copied_bytes: u64,
}

impl GateTotals {
    fn add(&mut self, report: &ChannelReport) {
        self.bytes += report.metrics.bytes;
        self.remote_bytes += report.remote_bytes;
        self.copied_bytes += report.metrics.copied_bytes;
    }
}

pub(crate) struct GateProbe {
    id: u64,
    /// Tells it from the open gates of its name. It is chosen when the node's metrics first show the gate.
    index: OnceLock<usize>,
    /// One name, or for a union those of all its members.
    names: VecDeque<String>,
    /// With the totals of the channels whose numbers were used again.
    channels: Mutex<(VecDeque<Arc<ChannelProbe>>, GateTotals)>,
    idle: Arc<Stopwatch>,
    alignment: Stopwatch,
    /// The id of the oldest checkpoint that has no outcome, and when it began.
    checkpoint: Mutex<Option<(u64, Instant)>>,
}

impl GateProbe {
    pub(crate) fn new(
        names: VecDeque<String>,
        channels: VecDeque<Arc<ChannelProbe>>,
        idle: Arc<Stopwatch>,
    ) -> Self {
        Self {
            id: next_id(),
            index: OnceLock::new(),
            names,
            channels: (channels, GateTotals::default()).into(),
            idle,
            alignment: Stopwatch::default(),
            checkpoint: Mutex::default(),
        }
    }

    pub(crate) fn set_checkpoint(&self, checkpoint: Option<(u64, Instant)>) {
        *lock(&self.checkpoint) = checkpoint;
        if checkpoint.is_some() {
            self.alignment.start(Instant::now())
        } else {
            self.alignment.stop(Instant::now)
        }
    }

    /// What it was made of, for a union. That is copied only if somebody else still reads it.
    pub(crate) fn into_parts(self: Arc<Self>) -> (VecDeque<String>, VecDeque<Arc<ChannelProbe>>) {
        match Arc::try_unwrap(self) {
            Ok(probe) => (probe.names, std::mem::take(&mut lock(&probe.channels).0)),
            Err(probe) => (probe.names.clone(), lock(&probe.channels).0.clone()),
        }
    }

    pub(crate) fn name(&self) -> String {
        Vec::from_iter(self.names.iter().map(String::as_str)).join(" + ")
    }

    /// Shows `handle` as `channel`, which is either the next one or one that has ended. If it `replaces`
    /// that one, the counts go on.
    pub(crate) fn watch(
        &self,
        channel: usize,
        replaces: bool,
        handle: &Arc<ChannelHandle>,
        node: NodeHandle,
    ) -> Arc<ChannelProbe> {
        let (channels, forgotten) = &mut *lock(&self.channels);
        let new = || Arc::new(ChannelProbe::new(handle.clone(), node));
        match channels.get_mut(channel) {
            Some(probe) if replaces => lock(&probe.producers).1 = Some(handle.clone()),
            Some(probe) => forgotten.add(&std::mem::replace(probe, new()).snapshot(channel)),
            None => channels.push_back(new()),
        }
        channels[channel].clone()
    }

    pub(crate) fn snapshot(&self) -> GateMetrics {
        let (probes, mut totals) = lock(&self.channels).clone();
        let reports = probes.iter().enumerate().map(|(index, probe)| probe.snapshot(index));
        let mut channels =
            Vec::from_iter(reports.inspect(|report| totals.add(report)).map(|report| report.metrics));
        let checkpoint = *lock(&self.checkpoint);
        let wait = checkpoint.map_or(Duration::ZERO, |(_, began)| began.elapsed());
        for (channel, probe) in channels.iter_mut().zip(&probes) {
            channel.checkpoint_wait = wait * probe.is_awaited.load(Relaxed).into();
        }
        GateMetrics {
            id: self.id,
            index: 0,
            name: self.name(),
            idle: self.idle.elapsed(),
            alignment: self.alignment.elapsed(),
            pending_checkpoint: checkpoint.map(|(id, _)| id),
            local_bytes: totals.bytes - totals.remote_bytes,
            remote_bytes: totals.remote_bytes,
            borrowed_bytes: channels.iter().map(|channel| channel.borrowed_bytes).sum(),
            copied_bytes: totals.copied_bytes,
            channels,
        }
    }
}

/// A node's open gates by their ids, and so oldest first.
#[derive(Clone, Default)]
pub(crate) struct GateProbes(Arc<Mutex<BTreeMap<u64, Arc<GateProbe>>>>);

impl GateProbes {
    pub(crate) fn add(&self, probe: GateProbe) -> ListedGate {
        let probe = Arc::new(probe);
        lock(&self.0).insert(probe.id, probe.clone());
        ListedGate { probe, list: self.clone() }
    }

    /// A gate that is shown for the first time gets the lowest index that no open gate of its name has.
    fn snapshot(&self) -> Vec<GateMetrics> {
        let probes = Vec::from_iter(lock(&self.0).values().cloned());
        let mut gates = Vec::from_iter(probes.iter().map(|probe| probe.snapshot()));
        let taken = probes.iter().zip(&gates);
        let taken = taken.filter_map(|(probe, gate)| Some((gate.name.clone(), *probe.index.get()?)));
        let (taken, mut untried) = (HashSet::<_>::from_iter(taken), HashMap::new());
        for (probe, gate) in probes.iter().zip(&mut gates) {
            gate.index = *probe.index.get_or_init(|| {
                let indices = untried.entry(gate.name.clone()).or_insert(0..);
                indices.find(|&index| !taken.contains(&(gate.name.clone(), index))).expect("they have no end")
            });
        }
        gates
    }
}

/// A gate's probe, which the node's metrics show until this is dropped.
pub(crate) struct ListedGate {
    pub(crate) probe: Arc<GateProbe>,
    pub(crate) list: GateProbes,
}

impl std::ops::Deref for ListedGate {
    type Target = GateProbe;

    fn deref(&self) -> &GateProbe {
        &self.probe
    }
}

impl Drop for ListedGate {
    fn drop(&mut self) {
        lock(&self.list.0).remove(&self.probe.id);
    }
}

#[derive(Default)]
pub(crate) struct NodeProbe {
    name: Option<String>,
    program: String,
    pub(crate) addresses: OnceLock<Vec<String>>,
    pub(crate) partitions: PartitionProbes,
    pub(crate) gates: GateProbes,
    /// The number of snapshots so far. They are taken under this lock, as each decides which gate or
    /// partition has a series, and a later one must never show an earlier state.
    snapshots: Mutex<u64>,
    #[cfg(feature = "metrics")]
    ledger: Arc<Mutex<super::publish::Ledger>>,
}

impl NodeProbe {
    pub(crate) fn new(name: Option<String>) -> Self {
        let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Self { name, program: path.file_name().unwrap_or_default().display().to_string(), ..Self::default() }
    }

    pub(crate) fn snapshot(&self, node: &NodeState) -> NodeMetrics {
        let mut snapshots = lock(&self.snapshots);
        *snapshots += 1;
        let (driver, counters) = (node.driver.get(), &node.counters);
        let (retransmits, congestion_control) = {
            let tcp = node.tcp_stats();
            (tcp.retransmits(), tcp.congestion_control())
        };
        NodeMetrics {
            name: self.name.clone(),
            program: self.program.clone(),
            pid: std::process::id(),
            addresses: self.addresses.get().cloned().unwrap_or_default(),
            budget_bytes: node.lender.total_bytes() as u64,
            used_bytes: node.lender.used_bytes() as u64,
            driver: driver.map(|(driver, _)| *driver),
            driver_note: driver.and_then(|(_, note)| note.clone()),
            registered_bytes: counters.registered_bytes.load(Relaxed),
            fixed_read_bytes: counters.fixed_read_bytes.load(Relaxed),
            received_bytes: counters.received_bytes.load(Relaxed),
            copied_bytes: counters.copied_bytes.load(Relaxed),
            zero_copy_bytes: counters.zero_copy_bytes.load(Relaxed),
            encrypted: node.is_encrypted(),
            connections: counters.connections.load(Relaxed),
            retransmits,
            congestion_control,
            stored: node.stored().iter().map(|entry| StoredMetrics::of(entry)).collect(),
            membarrier: tidegate_shm::has_membarrier(),
            partitions: self.partitions.snapshot(),
            gates: self.gates.snapshot(),
            #[cfg(feature = "metrics")]
            ledger: Some(super::publish::LedgerTicket { ledger: self.ledger.clone(), snapshot: *snapshots }),
        }
    }
}
