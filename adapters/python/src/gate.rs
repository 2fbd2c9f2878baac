//! The consumer's calls.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::task::Poll;

use arrow_array::{RecordBatch, RecordBatchIterator};
use arrow_buffer::Buffer;
use arrow_schema::{ArrowError, Schema, SchemaRef};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tidegate::{Address, Event, GateHandle, Item, Wait};
use tidegate_arrow::Decoder;

use crate::arrow::ArrowBatch;
use crate::buffer::{copy_to_bytes, view_of};
use crate::error::{OrRaise, exception, invalid};
use crate::node::{Node, to_json};
use crate::reading::{Caller, Object, check_limit, poll_slot, ready, take_first, take_run};
use crate::settings::{Seconds, Settings, apply};
use crate::slot::Slot;
use crate::wait::copying;
use crate::{capsule, event};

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

    #[inline]
    fn bytes<'py>(&mut self, py: Python<'py>, mut caller: Caller) -> Read<Object<'py>> {
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => take_first(records, |_, record| copy_to_bytes(py, record)),
            _ => Ok(None),
        })
    }

    fn view<'py>(&mut self, py: Python<'py>, mut caller: Caller) -> Read<Object<'py>> {
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => {
                take_first(records, |records, record| view_of(py, records.keep(record)))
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
        caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => take_run(py, records, max_records),
            Item::Event { channel, event } if events => event::to_python(py, &event, Some(channel)),
            _ => Ok(None),
        })
    }

    fn batch(&mut self, py: Python<'_>, mut caller: Caller) -> Read<RecordBatch> {
        if let Some(batch) = self.peeked.take() {
            return Ok(Poll::Ready(Some(batch)));
        }
        let read = caller.read(py, &mut self.gate, |item| match item {
            Item::Records(records) => {
                take_first(records, |records, record| Ok((records.channel(), records.keep(record))))
            }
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
        Ok(Self { handle: gate.handle(), slot: Slot::new("gate", Reader::new(gate)), node })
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
    fn read_arrow(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Option<ArrowBatch>> {
        Ok(ready(self.slot.lock(py)?.batch(py, Caller::thread(timeout))?).map(ArrowBatch))
    }

    /// The gate's batches as one stream, for pyarrow, Polars or DuckDB. `timeout` is for each batch.
    #[pyo3(signature = (timeout=None))]
    fn arrow(this: Py<Self>, timeout: Option<Seconds>) -> ArrowStream {
        ArrowStream { gate: this, timeout, schema: OnceLock::new() }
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
        if reader.peeked.is_some() {
            return Err(invalid(
                py,
                "a batch was read for the stream's schema, and the position lies beyond it",
            ));
        }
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

/// A gate's batches, for anything that takes `__arrow_c_stream__`. They must all have the same columns.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct ArrowStream {
    gate: Py<Gate>,
    timeout: Option<Seconds>,
    schema: OnceLock<SchemaRef>,
}

impl ArrowStream {
    /// Waits for the first batch, and leaves it with the gate: DuckDB exports one stream for the schema,
    /// and another for the data.
    fn schema(&self, py: Python<'_>) -> PyResult<SchemaRef> {
        if let Some(schema) = self.schema.get() {
            return Ok(schema.clone());
        }
        let mut reader = self.gate.get().slot.lock(py)?;
        reader.peeked = ready(reader.batch(py, Caller::thread(self.timeout))?);
        let schema = reader.peeked.as_ref().map_or_else(|| Schema::empty().into(), RecordBatch::schema);
        Ok(self.schema.get_or_init(|| schema).clone())
    }

    /// The stream's consumer calls it on any thread, with or without the GIL.
    fn next_batch(&self, schema: &SchemaRef) -> Result<Option<RecordBatch>, String> {
        let read = Python::try_attach(|py| {
            let read = py.check_signals().and_then(|()| self.gate.get().read_arrow(py, self.timeout));
            read.map_err(|error| {
                // Only a message can cross the C interface, so the interrupt is raised again beyond it.
                if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                    _ = py.import("_thread").and_then(|thread| thread.call_method0("interrupt_main"));
                    return "KeyboardInterrupt".into();
                }
                error.to_string()
            })
        });
        match read.ok_or("the interpreter is exiting")?? {
            Some(ArrowBatch(batch)) if batch.schema_ref().fields() != schema.fields() => {
                Err(format!("the columns changed from [{schema}] to [{}]", batch.schema_ref()))
            }
            batch => Ok(batch.map(|batch| batch.0)),
        }
    }
}

#[pymethods]
impl ArrowStream {
    /// Waits for the first batch, which has the schema. A requested one is ignored.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        this: Bound<'py, Self>,
        requested_schema: Option<Object<'py>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let (py, schema) = (this.py(), this.get().schema(this.py())?);
        let (stream, expected) = (this.unbind(), schema.clone());
        let batches = std::iter::from_fn(move || {
            // The message becomes a C string.
            let failed = |message: String| ArrowError::ExternalError(message.replace('\0', "\\0").into());
            stream.get().next_batch(&expected).map_err(failed).transpose()
        });
        capsule::export_stream(py, RecordBatchIterator::new(batches, schema))
    }
}
