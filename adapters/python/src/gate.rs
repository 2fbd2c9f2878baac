//! The calls that only a gate has.

use std::sync::Arc;

use pyo3::prelude::*;
use tidegate_binding::settings;

use crate::arrow::ArrowBatch;
use crate::error::{OrRaise, guarded};
use crate::node::Node;
use crate::reader::{Reader, poll};
use crate::reading::{Caller, Form, Object, Reading, and_then, ready};
use crate::settings::{ChannelTuple, Seconds, Settings};
use crate::slot::Slot;
use crate::stream::{ArrowStream, Scans};

#[pyclass(frozen, subclass, extends = Reader, module = "tidegate._native")]
pub(crate) struct Gate {
    pub(crate) slot: Arc<Slot<Reading>>,
    pub(crate) scans: Scans,
}

#[pymethods]
impl Gate {
    #[new]
    fn new(
        py: Python<'_>,
        node: Py<Node>,
        channels: Vec<ChannelTuple>,
        settings: Settings,
    ) -> PyResult<PyClassInitializer<Self>> {
        let channels = Vec::from_iter(channels.iter().map(ChannelTuple::get));
        let gate = guarded(py, || {
            settings::gate(&node.get().0, &channels, &settings.get())
                .and_then(|gate| gate.open())
                .or_raise(py)
        })?;
        let reader = Reader::new("gate", gate.handle(), gate.into(), node);
        let gate = Self { slot: reader.slot.clone(), scans: Scans::default() };
        Ok(PyClassInitializer::from(reader).add_subclass(gate))
    }

    /// The next record, or None once every channel has ended. Events are skipped.
    #[pyo3(signature = (timeout=None))]
    fn read<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Option<Object<'py>>> {
        self.slot.with(py, |reading| reading.bytes(py, Caller::thread(timeout)).map(ready))
    }

    /// Like `read`, but a read-only memoryview in place, valid for as long as anything refers to it.
    #[pyo3(signature = (timeout=None))]
    fn read_view<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Option<Object<'py>>> {
        self.slot.with(py, |reading| reading.view(py, Caller::thread(timeout)).map(ready))
    }

    /// Like `read`, but from 1 to `max_records` records of one channel, as `Records`.
    #[pyo3(signature = (max_records=1024, timeout=None))]
    fn read_many<'py>(
        &self,
        py: Python<'py>,
        max_records: usize,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        let form = Form::new(py, "bytes", max_records)?;
        self.slot.with(py, |reading| reading.item(py, Caller::thread(timeout), form, false).map(ready))
    }

    /// Like `read`, but the record is an Arrow batch, whose arrays point into it.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn read_arrow(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<ArrowBatch>> {
        self.slot.with(py, |reading| Ok(ready(reading.batch(py, Caller::thread(timeout))?).map(ArrowBatch)))
    }

    /// The gate's batches as one stream, for pyarrow, Polars or DuckDB. `timeout` is for each batch.
    ///
    /// It can be scanned once. A second scan raises, because the first has taken the batches.
    ///
    /// When a channel fails during a scan, the scanning library raises an exception of its own. A `with` block
    /// on the stream puts Tidegate's in its place.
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

    /// Where `channel` stands in its stored or shared partition, as text to save. None for any other.
    ///
    /// A channel that starts at this position gives exactly what has not been read yet.
    fn position(&self, py: Python<'_>, channel: usize) -> PyResult<Option<String>> {
        self.slot.with(py, |reading| {
            reading.check_nothing_peeked(py)?;
            Ok(reading.source.gate().or_raise(py)?.position(channel).map(|position| position.to_string()))
        })
    }

    /// Keeps about `size` bytes of `channel` in flight at most, or with None as much as its buffers hold.
    fn limit_in_flight(&self, py: Python<'_>, channel: usize, size: Option<usize>) -> PyResult<()> {
        self.slot
            .with(py, |it| it.source.gate().and_then(|gate| gate.limit_in_flight(channel, size)).or_raise(py))
    }

    fn _poll_bytes<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll(py, &self.slot, |reading, caller| reading.bytes(py, caller))
    }

    fn _poll_view<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll(py, &self.slot, |reading, caller| reading.view(py, caller))
    }

    fn _poll_arrow<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        poll(py, &self.slot, |reading, caller| {
            and_then(reading.batch(py, caller), |batch| Ok(Bound::new(py, ArrowBatch(batch))?.into_any()))
        })
    }
}
