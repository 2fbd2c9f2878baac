//! The consumer's calls.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::task::Poll;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_schema::{Schema, SchemaRef};
use pyo3::prelude::*;
use tidegate::{Address, Event, GateHandle, Item, Wait};
use tidegate_arrow::Decoder;
use tidegate_fork::copied_on_fork;

use crate::arrow::ArrowBatch;
use crate::buffer::{copy_to_bytes, view_of};
use crate::error::{OrRaise, exception, invalid};
use crate::event;
use crate::node::{Node, to_json};
use crate::reading::{Caller, Object, check_limit, poll_slot, ready, take_first, take_run};
use crate::settings::{Seconds, Settings, apply};
use crate::slot::Slot;
use crate::stream::{ArrowStream, Scans};
use crate::wait::copying;

/// A gate with the state of its Arrow streams.
pub(crate) struct Reader {
    pub(crate) gate: tidegate::Gate,
    decoders: HashMap<usize, Decoder>,
    /// A batch that was read for its schema, and comes next.
    peeked: Option<RecordBatch>,
}

type Read<T> = PyResult<Poll<Option<T>>>;

impl Reader {
    pub(crate) fn new(gate: tidegate::Gate) -> Self {
        Self { gate, decoders: HashMap::new(), peeked: None }
    }

    /// Fails while a batch waits here, which anything that goes straight to the gate would pass over.
    #[inline]
    pub(crate) fn check_nothing_peeked(&self, py: Python<'_>) -> PyResult<()> {
        const PEEKED: &str =
            "a batch was read for a stream's schema; scan the stream or call read_arrow first";
        if self.peeked.is_some() { Err(invalid(py, PEEKED)) } else { Ok(()) }
    }

    #[inline]
    fn bytes<'py>(&mut self, py: Python<'py>, mut caller: Caller) -> Read<Object<'py>> {
        self.check_nothing_peeked(py)?;
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => take_first(records, |_, record| copy_to_bytes(py, record)),
            _ => Ok(None),
        })
    }

    fn view<'py>(&mut self, py: Python<'py>, mut caller: Caller) -> Read<Object<'py>> {
        self.check_nothing_peeked(py)?;
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => {
                take_first(records, |records, record| view_of(py, copied_on_fork(records.keep(record))))
            }
            _ => Ok(None),
        })
    }

    fn run<'py>(
        &mut self,
        py: Python<'py>,
        mut caller: Caller,
        max_records: usize,
        events: bool,
    ) -> Read<Object<'py>> {
        check_limit(py, max_records)?;
        self.check_nothing_peeked(py)?;
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => take_run(py, records, max_records),
            Item::Event { channel, event } if events => event::to_python(py, &event, Some(channel)),
            _ => Ok(None),
        })
    }

    /// The schema of the next batch, which stays here to be read. It is empty at the end.
    pub(crate) fn peek_schema(&mut self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<SchemaRef> {
        self.peeked = ready(self.batch(py, Caller::thread(timeout))?);
        Ok(self.peeked.as_ref().map_or_else(|| Schema::empty().into(), RecordBatch::schema))
    }

    fn batch(&mut self, py: Python<'_>, mut caller: Caller) -> Read<RecordBatch> {
        if let Some(batch) = self.peeked.take() {
            return Ok(Poll::Ready(Some(batch)));
        }
        let read = caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => take_first(records, |records, record| {
                Ok((records.channel(), copied_on_fork(records.keep(record))))
            }),
            Item::Event { channel, event: Event::End } => {
                self.decoders.remove(&channel);
                Ok(None)
            }
            _ => Ok(None),
        })?;
        let Poll::Ready(Some((channel, record))) = read else { return Ok(read.map(|_| None)) };
        let decoder = self.decoders.entry(channel).or_default();
        match copying(py, record.len(), || decoder.decode(&Buffer::from(record))) {
            Ok(batch) => Ok(Poll::Ready(Some(batch))),
            Err(cause) => {
                self.decoders.remove(&channel);
                self.gate.cancel(channel).or_raise(py)?;
                let error = tidegate_arrow::Error::Decode { channel, cause };
                Err(exception(py, "Codec", error, Some(channel)))
            }
        }
    }
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Gate {
    pub(crate) slot: Slot<Reader>,
    handle: GateHandle,
    pub(crate) scans: Scans,
    pub(crate) node: Py<Node>,
}

#[pymethods]
impl Gate {
    #[new]
    fn new(
        py: Python<'_>,
        node: Py<Node>,
        channels: Vec<(Option<String>, String, usize, Option<String>)>,
        settings: Settings<'_>,
    ) -> PyResult<Self> {
        let mut builder = node.get().0.gate();
        for (address, partition, subpartition, position) in channels {
            let address = address.map_or(Ok(Address::this_node()), |text| text.parse()).or_raise(py)?;
            builder = builder.channel(address, partition, subpartition);
            if let Some(position) = position {
                builder = builder.starting_at(position.parse().or_raise(py)?);
            }
        }
        apply!(settings, builder;
            name: String,
            wait: [("default", Wait::Default), ("spin", Wait::Spin)],
            request_timeout: Duration,
            reconnect: bool,
        );
        if let Some((initial, max)) = settings.get::<(Seconds, Seconds)>("backoff")? {
            builder = builder.backoff(initial.0, max.0);
        }
        let gate = builder.open().or_raise(py)?;
        Ok(Self {
            handle: gate.handle(),
            slot: Slot::new("gate", Reader::new(gate)),
            scans: Scans::default(),
            node,
        })
    }

    /// The next record, or None once every channel has ended. Events are skipped.
    #[pyo3(signature = (timeout=None))]
    fn read<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Option<Object<'py>>> {
        self.slot.lock(py)?.bytes(py, Caller::thread(timeout)).map(ready)
    }

    /// Like `read`, but a read-only memoryview in place, valid for as long as anything refers to it.
    #[pyo3(signature = (timeout=None))]
    fn read_view<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Option<Object<'py>>> {
        self.slot.lock(py)?.view(py, Caller::thread(timeout)).map(ready)
    }

    /// Like `read`, but from 1 to `max_records` records of one channel, as `Records`.
    #[pyo3(signature = (max_records=1024, timeout=None))]
    fn read_many<'py>(
        &self,
        py: Python<'py>,
        max_records: usize,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        self.slot.lock(py)?.run(py, Caller::thread(timeout), max_records, false).map(ready)
    }

    /// Like `read_many`, but an event is returned in its place among the records.
    #[pyo3(signature = (max_records=1024, timeout=None))]
    fn read_item<'py>(
        &self,
        py: Python<'py>,
        max_records: usize,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        self.slot.lock(py)?.run(py, Caller::thread(timeout), max_records, true).map(ready)
    }

    /// Like `read`, but the record is an Arrow batch, whose arrays point into it.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn read_arrow(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<ArrowBatch>> {
        Ok(ready(self.slot.lock(py)?.batch(py, Caller::thread(timeout))?).map(ArrowBatch))
    }

    /// The gate's batches as one stream, for pyarrow, Polars or DuckDB. `timeout` is for each batch.
    ///
    /// It can be scanned once. A second scan raises, because the first has taken the batches.
    #[pyo3(signature = (timeout=None))]
    fn arrow(this: Py<Self>, timeout: Option<Seconds>) -> ArrowStream {
        ArrowStream::new(this, timeout)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        // `list(gate)` runs no bytecode, so nothing else would handle a signal.
        py.check_signals()?;
        self.read(py, None)
    }

    /// Where `channel` stands in its stored partition, as text to save. None if it is not stored.
    ///
    /// A channel that starts at this position gives exactly what has not been read yet.
    fn position(&self, py: Python<'_>, channel: usize) -> PyResult<Option<String>> {
        let reader = self.slot.lock(py)?;
        reader.check_nothing_peeked(py)?;
        Ok(reader.gate.position(channel).map(|position| position.to_string()))
    }

    /// Stops reading `channel`. Its producer is held back, and no other channel is.
    fn pause(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.gate.pause(channel).or_raise(py)
    }

    /// Undoes `pause`.
    fn resume(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.gate.resume(channel).or_raise(py)
    }

    /// Ends `channel` now. Its producer is told.
    fn cancel(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.gate.cancel(channel).or_raise(py)
    }

    /// Cancels the channels that are still open. Views stay valid.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.close(py)
    }

    fn _poll_bytes<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll_slot(py, &self.slot, |reader, caller| reader.bytes(py, caller))
    }

    fn _poll_view<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll_slot(py, &self.slot, |reader, caller| reader.view(py, caller))
    }

    fn _poll_run<'py>(
        &self,
        py: Python<'py>,
        max_records: usize,
        events: bool,
    ) -> PyResult<Option<Object<'py>>> {
        poll_slot(py, &self.slot, |reader, caller| reader.run(py, caller, max_records, events))
    }

    fn _poll_arrow<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll_slot(py, &self.slot, |reader, caller| match reader.batch(py, caller)? {
            Poll::Ready(Some(batch)) => Ok(Poll::Ready(Some(Bound::new(py, ArrowBatch(batch))?.into_any()))),
            other => Ok(other.map(|_| None)),
        })
    }

    fn _metrics(&self) -> String {
        to_json(&self.handle.metrics())
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
