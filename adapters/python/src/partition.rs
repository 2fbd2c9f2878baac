//! The producer's calls.

use std::os::fd::RawFd;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use tidegate::{Compression, Destination, Flush, KeyGroups};

use crate::arrow::ArrowBatch;
use crate::error::{OrRaise, invalid};
use crate::node::{Node, to_json};
use crate::settings::{Seconds, Settings, apply};
use crate::slot::Slot;
use crate::wait::{TURNS_PER_SIGNAL_CHECK, Waiting};
use crate::writer::{To, Writer};

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Partition {
    pub(crate) slot: Slot<Box<Writer>>,
    key_groups: KeyGroups,
    pub(crate) node: Py<Node>,
}

#[pymethods]
impl Partition {
    #[new]
    fn new(py: Python<'_>, node: Py<Node>, name: String, settings: Settings<'_>) -> PyResult<Self> {
        let mut builder = node.get().0.partition(name);
        apply!(settings, builder;
            subpartitions: usize,
            alignment: usize,
            compression: [("lz4", Compression::Lz4)],
            pool_bytes: usize,
            max_reserve_bytes: usize,
            overdraft_bytes: usize,
            key_groups: usize,
            random_first_turn: bool,
        );
        if let Some(store) = settings.get::<Settings<'_>>("store")? {
            builder = builder.store(crate::stored::store(&store)?);
        }
        let flush = if settings.get::<String>("flush").is_ok() {
            settings.choice("flush", &[("every_record", Flush::EveryRecord), ("manual", Flush::Manual)])?
        } else {
            settings.get::<Seconds>("flush")?.map(|interval| Flush::Interval(interval.0))
        };
        let partition = py.detach(|| builder.flush(flush.unwrap_or_default()).open()).or_raise(py)?;
        let key_groups = partition.key_groups();
        Ok(Self { slot: Slot::new("partition", Box::new(Writer { partition })), key_groups, node })
    }

    /// The number of subpartitions.
    #[getter]
    fn subpartitions(&self) -> usize {
        self.key_groups.consumers()
    }

    /// The subpartition that owns `key`, as in Rust and Flink. An `int` counts as an `i64`.
    fn subpartition_of(&self, key: &Bound<'_, PyAny>) -> PyResult<usize> {
        let groups = self.key_groups;
        if let Ok(text) = key.cast::<PyString>() {
            return Ok(groups.subpartition(text.to_str()?));
        }
        if let Ok(bytes) = key.cast::<PyBytes>() {
            return Ok(groups.subpartition(bytes.as_bytes()));
        }
        key.extract::<i64>().map(|number| groups.subpartition(number)).map_err(|error| {
            if error.is_instance_of::<PyTypeError>(key.py()) {
                return PyTypeError::new_err("a key is an int, a str or bytes");
            }
            invalid(key.py(), "an int key must fit 64 signed bits")
        })
    }

    /// Writes the bytes of any buffer as one record. If it raises, nothing of the record arrives.
    #[pyo3(signature = (subpartition, data, *, timestamp=None, timeout=None))]
    fn write(
        &self,
        subpartition: To,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.slot.lock(data.py())?.write(subpartition.0, data, timestamp, &mut Waiting::new(timeout))
    }

    /// Writes to the subpartition that owns `key`.
    #[pyo3(signature = (key, data, *, timestamp=None, timeout=None))]
    fn write_keyed(
        &self,
        key: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.write(To(self.subpartition_of(key)?.into()), data, timestamp, timeout)
    }

    /// Writes to each subpartition in turn.
    #[pyo3(signature = (data, *, timestamp=None, timeout=None))]
    fn write_round_robin(
        &self,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.write(To(Destination::RoundRobin), data, timestamp, timeout)
    }

    /// Writes one record for every consumer.
    #[pyo3(signature = (data, *, timestamp=None, timeout=None))]
    fn broadcast(
        &self,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.write(To(Destination::All), data, timestamp, timeout)
    }

    /// Writes each buffer of `records`. If that fails, the exception's `written` counts those that went.
    #[pyo3(signature = (subpartition, records, *, timeout=None))]
    fn write_many(
        &self,
        subpartition: To,
        records: &Bound<'_, PyAny>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        let (py, mut waiting) = (records.py(), Waiting::new(timeout));
        for (written, data) in records.try_iter()?.enumerate() {
            // The slot is free while the iterator runs, so a generator may use the partition too.
            let outcome = data.and_then(|data| {
                if written % TURNS_PER_SIGNAL_CHECK == TURNS_PER_SIGNAL_CHECK - 1 {
                    py.check_signals()?;
                }
                self.slot.lock(py)?.write(subpartition.0, &data, None, &mut waiting)
            });
            // An exception that takes no attribute is still the one to raise.
            outcome.inspect_err(|error| _ = error.value(py).setattr("written", written))?;
        }
        Ok(())
    }

    /// Calls `fill` with a writable memoryview of `size` bytes in the pool, and writes it as a record.
    ///
    /// The memory holds old data, so fill all of it. If `fill` raises, nothing is written. The record is
    /// copied if it is over `max_reserve_bytes`, or if anything refers to the view after `fill`.
    #[pyo3(signature = (subpartition, size, fill, *, timeout=None))]
    fn write_with(
        &self,
        subpartition: usize,
        size: usize,
        fill: &Bound<'_, PyAny>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.slot.lock(fill.py())?.write_with(subpartition, size, fill, &mut Waiting::new(timeout))
    }

    /// Writes each batch of `data`, which has `__arrow_c_array__` or `__arrow_c_stream__`, as one record.
    ///
    /// If that fails, the exception's `written` counts the batches that went.
    #[pyo3(signature = (subpartition, data, *, timeout=None))]
    fn write_arrow(
        &self,
        subpartition: To,
        data: &Bound<'_, PyAny>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        let (py, mut waiting) = (data.py(), Waiting::new(timeout));
        let (mut source, mut written) = (crate::arrow::ArrowSource::new(data)?, 0);
        let mut write_all = || {
            while let Some(ArrowBatch(batch)) = source.__next__(py)? {
                self.slot.lock(py)?.write_batch(py, subpartition.0, &batch, &mut waiting)?;
                written += 1;
                py.check_signals()?;
            }
            Ok(())
        };
        write_all().inspect_err(|error: &PyErr| _ = error.value(py).setattr("written", written))
    }

    /// Sends `event` after the records so far, and flushes. It goes to all subpartitions, unless one is named.
    #[pyo3(signature = (event, subpartition=None, *, timeout=None))]
    fn emit(
        &self,
        event: &Bound<'_, PyAny>,
        subpartition: Option<usize>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        let (py, event) = (event.py(), crate::event::from_python(event)?);
        let to = subpartition.map_or(Destination::All, Destination::from);
        self.slot.lock(py)?.send(py, to, (&event).into(), 0, &mut Waiting::new(timeout))
    }

    /// Makes every record so far visible to its consumer. It never waits.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.lock(py)?.partition.flush();
        Ok(())
    }

    /// Whether `overdraft_bytes` can be written to `subpartition` now without waiting.
    fn has_room(&self, py: Python<'_>, subpartition: usize) -> PyResult<bool> {
        Ok(self.slot.lock(py)?.partition.has_room(subpartition))
    }

    fn _metrics(&self, py: Python<'_>) -> PyResult<String> {
        Ok(to_json(&self.slot.lock(py)?.partition.metrics()))
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
