//! The live counters behind the metrics. One thread writes each, once per buffer or wait, and any
//! thread reads. Relaxed throughout: they guard no memory.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use tidegate_transport::{ChannelGauges, ChannelHandle, NodeHandle, NodeReport, Transport, lock};

use crate::partition_probe::PartitionProbes;
use crate::stopwatch::Stopwatch;
use crate::{ChannelMetrics, GateMetrics, NodeMetrics};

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
    node: NodeHandle,
}

impl ChannelProbe {
    pub(crate) fn new(handle: Arc<ChannelHandle>, node: NodeHandle) -> Self {
        let [records, bytes, buffers] = Default::default();
        Self {
            records,
            bytes,
            buffers,
            copied_bytes: 0.into(),
            origin: ChannelOrigin::Open(handle).into(),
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

    fn snapshot(&self, index: usize) -> ChannelMetrics {
        let origin = lock(&self.origin);
        let described = origin.describe();
        ChannelMetrics {
            index,
            records: self.records.get(),
            bytes: self.bytes.get(),
            buffers: self.buffers.get(),
            copied_bytes: described.copied_bytes + self.copied_bytes.load(Relaxed),
            ..described
        }
    }
}

pub(crate) struct GateProbe {
    /// One name, or for a union those of all its members.
    names: VecDeque<String>,
    channels: Mutex<VecDeque<Arc<ChannelProbe>>>,
    pub(crate) idle: Stopwatch,
    pub(crate) alignment: Stopwatch,
}

impl GateProbe {
    pub(crate) fn new(names: VecDeque<String>, channels: VecDeque<Arc<ChannelProbe>>) -> Self {
        Self { names, channels: channels.into(), idle: Stopwatch::default(), alignment: Stopwatch::default() }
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
            Some(probe) => *lock(&probe.origin) = ChannelOrigin::Open(handle.clone()),
            None => channels.push_back(Arc::new(ChannelProbe::new(handle.clone(), node.clone()))),
        }
        channels[channel].clone()
    }

    pub(crate) fn snapshot(&self) -> GateMetrics {
        let probes = lock(&self.channels).clone();
        let channels: Vec<_> =
            probes.iter().enumerate().map(|(index, probe)| probe.snapshot(index)).collect();
        let bytes = |remote| {
            channels
                .iter()
                .filter(|channel| (channel.transport == Some(Transport::Tcp)) == remote)
                .map(|channel| channel.bytes)
                .sum()
        };
        GateMetrics {
            name: self.name(),
            idle: self.idle.elapsed(),
            alignment: self.alignment.elapsed(),
            local_bytes: bytes(false),
            remote_bytes: bytes(true),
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
    pub(crate) gates: ProbeList<GateProbe>,
}

impl NodeProbe {
    pub(crate) fn new(name: Option<String>) -> Self {
        let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Self { name, program: path.file_name().unwrap_or_default().display().to_string(), ..Self::default() }
    }

    pub(crate) fn snapshot(&self, report: NodeReport) -> NodeMetrics {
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
            stored: report.stored.iter().map(|entry| crate::StoredMetrics::of(entry)).collect(),
            membarrier: tidegate_shm::has_membarrier(),
            partitions: self.partitions.snapshot(),
            gates: self.gates.alive().iter().map(|probe| probe.snapshot()).collect(),
        }
    }
}
