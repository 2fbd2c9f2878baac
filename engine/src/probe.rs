//! The live counters behind the metrics. One thread writes each, once per buffer or wait, and any
//! thread reads. Relaxed throughout: they guard no memory.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use tidegate_transport::{ChannelGauges, ChannelHandle, NodeHandle, NodeReport, Transport, lock};

use crate::partition_probe::{PartitionProbes, StoredIds};
use crate::stopwatch::Stopwatch;
use crate::{ChannelMetrics, GateMetrics, NodeMetrics};

/// The id of a new gate or partition.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// For its one writer.
    #[inline]
    pub(crate) fn add(&self, more: u64) {
        self.0.store(self.get() + more, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Where a channel's description and gauges come from.
enum ChannelOrigin {
    Open(Arc<ChannelHandle>),
    /// Its last values. The handle would keep the gate's descriptors open.
    Ended(Box<ChannelMetrics>),
}

impl ChannelOrigin {
    fn describe(&self) -> ChannelMetrics {
        let handle = match self {
            Self::Open(handle) => handle,
            Self::Ended(metrics) => return (**metrics).clone(),
        };
        let ChannelGauges { queued_bytes, credit_bytes, borrowed_bytes, receive_buffers, copied_bytes } =
            handle.gauges();
        ChannelMetrics {
            partition: handle.partition.clone(),
            subpartition: handle.subpartition,
            address: handle.address().map(ToString::to_string),
            transport: handle.transport(),
            ended: handle.is_closed(),
            queued_bytes,
            credit_bytes,
            borrowed_bytes,
            receive_buffers,
            copied_bytes,
            ..ChannelMetrics::default()
        }
    }
}

/// The counters of one channel. They go on when its producer is replaced.
pub(crate) struct ChannelProbe {
    pub(crate) records: Counter,
    pub(crate) bytes: Counter,
    pub(crate) buffers: Counter,
    copied_bytes: AtomicU64,
    origin: Mutex<ChannelOrigin>,
    /// The parts of `bytes` that came from earlier producers. They change under the lock of `origin`.
    earlier_local_bytes: Counter,
    earlier_remote_bytes: Counter,
    node: NodeHandle,
}

impl ChannelProbe {
    pub(crate) fn new(handle: Arc<ChannelHandle>, node: NodeHandle) -> Self {
        let [records, bytes, buffers, earlier_local_bytes, earlier_remote_bytes] = Default::default();
        Self {
            records,
            bytes,
            buffers,
            copied_bytes: 0.into(),
            origin: ChannelOrigin::Open(handle).into(),
            earlier_local_bytes,
            earlier_remote_bytes,
            node,
        }
    }

    /// Lets go of the channel's handle.
    pub(crate) fn end(&self) {
        let mut origin = lock(&self.origin);
        let last = origin.describe();
        self.copied_bytes.fetch_add(last.copied_bytes, Relaxed);
        let last = ChannelMetrics {
            ended: true,
            queued_bytes: 0,
            credit_bytes: 0,
            borrowed_bytes: 0,
            receive_buffers: 0,
            copied_bytes: 0,
            ..last
        };
        *origin = ChannelOrigin::Ended(last.into());
    }

    #[inline(always)]
    pub(crate) fn count_buffer(&self, len: usize) {
        self.buffers.add(1);
        self.bytes.add(len as u64);
    }

    pub(crate) fn count_copy(&self, len: usize) {
        self.copied_bytes.fetch_add(len as u64, Relaxed);
        self.node.count_copy(len);
    }

    /// Goes on with a new producer, which may use another transport.
    fn replace(&self, handle: Arc<ChannelHandle>) {
        let mut origin = lock(&self.origin);
        let (local, remote) = (&self.earlier_local_bytes, &self.earlier_remote_bytes);
        let earlier = if origin.describe().transport == Some(Transport::Tcp) { remote } else { local };
        earlier.add(self.bytes.get() - local.get() - remote.get());
        *origin = ChannelOrigin::Open(handle);
    }

    /// Its metrics, and how many of its bytes came over TCP.
    fn snapshot(&self, index: usize) -> (ChannelMetrics, u64) {
        let origin = lock(&self.origin);
        let (bytes, described) = (self.bytes.get(), origin.describe());
        let remote_bytes = match described.transport {
            Some(Transport::Tcp) => bytes - self.earlier_local_bytes.get(),
            _ => self.earlier_remote_bytes.get(),
        };
        let metrics = ChannelMetrics {
            index,
            records: self.records.get(),
            bytes,
            buffers: self.buffers.get(),
            copied_bytes: described.copied_bytes + self.copied_bytes.load(Relaxed),
            ..described
        };
        (metrics, remote_bytes)
    }
}

pub(crate) struct GateProbe {
    id: u64,
    /// Tells it from the open gates of its name. It is chosen when the node's metrics first show the gate.
    index: OnceLock<usize>,
    /// One name, or for a union those of all its members.
    names: VecDeque<String>,
    channels: Mutex<VecDeque<Arc<ChannelProbe>>>,
    pub(crate) idle: Stopwatch,
    pub(crate) alignment: Stopwatch,
}

impl GateProbe {
    pub(crate) fn new(names: VecDeque<String>, channels: VecDeque<Arc<ChannelProbe>>) -> Self {
        Self {
            id: next_id(),
            index: OnceLock::new(),
            names,
            channels: channels.into(),
            idle: Stopwatch::default(),
            alignment: Stopwatch::default(),
        }
    }

    /// What it was made of, for a union. That is copied only if somebody else still reads it.
    pub(crate) fn into_parts(self: Arc<Self>) -> (VecDeque<String>, VecDeque<Arc<ChannelProbe>>) {
        match Arc::try_unwrap(self) {
            Ok(probe) => (probe.names, std::mem::take(&mut lock(&probe.channels))),
            Err(probe) => (probe.names.clone(), lock(&probe.channels).clone()),
        }
    }

    pub(crate) fn name(&self) -> String {
        Vec::from_iter(self.names.iter().map(String::as_str)).join(" + ")
    }

    /// Shows `handle` as `channel`, which is either the next one or one that has ended.
    pub(crate) fn watch(
        &self,
        channel: usize,
        handle: &Arc<ChannelHandle>,
        node: &NodeHandle,
    ) -> Arc<ChannelProbe> {
        let mut channels = lock(&self.channels);
        match channels.get(channel) {
            Some(probe) => probe.replace(handle.clone()),
            None => channels.push_back(Arc::new(ChannelProbe::new(handle.clone(), node.clone()))),
        }
        channels[channel].clone()
    }

    pub(crate) fn snapshot(&self) -> GateMetrics {
        let probes = lock(&self.channels).clone();
        let (channels, remote_bytes): (Vec<_>, Vec<_>) =
            probes.iter().enumerate().map(|(index, probe)| probe.snapshot(index)).unzip();
        let remote_bytes = remote_bytes.iter().sum();
        GateMetrics {
            id: self.id,
            index: 0,
            name: self.name(),
            idle: self.idle.elapsed(),
            alignment: self.alignment.elapsed(),
            local_bytes: channels.iter().map(|channel| channel.bytes).sum::<u64>() - remote_bytes,
            remote_bytes,
            borrowed_bytes: channels.iter().map(|channel| channel.borrowed_bytes).sum(),
            copied_bytes: channels.iter().map(|channel| channel.copied_bytes).sum(),
            channels,
        }
    }
}

/// The probes of one kind whose owners are alive, oldest first.
pub(crate) struct ProbeList<T>(Arc<Mutex<BTreeMap<u64, Arc<T>>>>);

impl<T> Default for ProbeList<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for ProbeList<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> ProbeList<T> {
    pub(crate) fn add(&self, probe: T) -> Listed<T> {
        let (probe, mut probes) = (Arc::new(probe), lock(&self.0));
        let place = probes.last_key_value().map_or(0, |(place, _)| place + 1);
        probes.insert(place, probe.clone());
        Listed { probe, list: self.clone(), place }
    }

    fn alive(&self) -> Vec<Arc<T>> {
        lock(&self.0).values().cloned().collect()
    }
}

impl ProbeList<GateProbe> {
    /// A gate that is shown for the first time gets the lowest index that no open gate of its name has.
    fn snapshot(&self) -> Vec<GateMetrics> {
        let probes = self.alive();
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

/// A probe that the node's metrics show until this is dropped.
pub(crate) struct Listed<T> {
    probe: Arc<T>,
    list: ProbeList<T>,
    place: u64,
}

impl<T> Listed<T> {
    /// Takes it off its list, and returns both.
    pub(crate) fn unlist(self) -> (ProbeList<T>, Arc<T>) {
        (self.list.clone(), self.probe.clone())
    }

    pub(crate) fn share(&self) -> Arc<T> {
        self.probe.clone()
    }
}

impl<T> std::ops::Deref for Listed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.probe
    }
}

impl<T> Drop for Listed<T> {
    fn drop(&mut self) {
        lock(&self.list.0).remove(&self.place);
    }
}

#[derive(Default)]
pub(crate) struct NodeProbe {
    name: Option<String>,
    program: String,
    pub(crate) addresses: OnceLock<Vec<String>>,
    pub(crate) partitions: PartitionProbes,
    stored: StoredIds,
    pub(crate) gates: ProbeList<GateProbe>,
    /// The number of snapshots so far. They are taken under this lock, as each decides which gate or
    /// partition has a series, and a later one must never show an earlier state.
    snapshots: Mutex<u64>,
    #[cfg(feature = "metrics")]
    ledger: Arc<Mutex<crate::publish::Ledger>>,
}

impl NodeProbe {
    pub(crate) fn new(name: Option<String>) -> Self {
        let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Self { name, program: path.file_name().unwrap_or_default().display().to_string(), ..Self::default() }
    }

    pub(crate) fn snapshot(&self, report: NodeReport) -> NodeMetrics {
        let mut snapshots = lock(&self.snapshots);
        *snapshots += 1;
        NodeMetrics {
            name: self.name.clone(),
            program: self.program.clone(),
            pid: std::process::id(),
            addresses: self.addresses.get().cloned().unwrap_or_default(),
            budget_bytes: report.budget_bytes,
            used_bytes: report.used_bytes,
            driver: report.driver,
            driver_note: report.driver_note,
            registered_bytes: report.registered_bytes,
            fixed_read_bytes: report.fixed_read_bytes,
            received_bytes: report.received_bytes,
            copied_bytes: report.copied_bytes,
            zero_copy_bytes: report.zero_copy_bytes,
            encrypted: report.encrypted,
            connections: report.connections,
            retransmits: report.retransmits,
            congestion_control: report.congestion_control,
            stored: self.stored.snapshot(&report.stored),
            membarrier: tidegate_shm::has_membarrier(),
            partitions: self.partitions.snapshot(),
            gates: self.gates.snapshot(),
            #[cfg(feature = "metrics")]
            ledger: Some(crate::publish::LedgerTicket { ledger: self.ledger.clone(), snapshot: *snapshots }),
        }
    }
}
