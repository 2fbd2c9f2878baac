//! The producer's calls.

use std::os::fd::{AsRawFd, RawFd};
use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use pyo3::prelude::*;
use pyo3::types::PyBool;
use tidegate::{Destination, KeyGroups};
use tidegate_binding::{settings, to_json};

use crate::arrow::ArrowBatch;
use crate::error::{OrRaise, guarded, invalid};
use crate::keys::{self, HashCode};
use crate::node::Node;
use crate::reading::Object;
use crate::settings::{Seconds, Settings};
use crate::slot::Slot;
use crate::task_events::TaskEvents;
use crate::wait::{TURNS_PER_SIGNAL_CHECK, Waiting};
use crate::writer::{Content, NO_ROOM, Sink, To, fill_on_heap, fill_reserved};

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Partition {
    pub(crate) slot: Slot<Sink>,
    /// Set once it is open.
    pub(crate) key_groups: OnceLock<KeyGroups>,
    task_events: Option<tidegate_binding::TaskEvents>,
    pub(crate) node: Py<Node>,
}

impl Partition {
    #[inline]
    fn groups(&self, py: Python<'_>) -> PyResult<KeyGroups> {
        self.key_groups
            .get()
            .copied()
            .ok_or_else(|| invalid(py, "the partition is not open until it is given to a Stage"))
    }

    fn send(
        &self,
        py: Python<'_>,
        to: Destination,
        content: &Content,
        waiting: &mut Waiting,
    ) -> PyResult<()> {
        self.slot.with(py, |sink| content.lend(|element, bytes| sink.send(py, to, element, bytes, waiting)))
    }

    /// Calls `call` with the partition, unless it is a stage's.
    fn own<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut tidegate::Partition) -> tidegate::Result<R>,
    ) -> PyResult<R> {
        self.slot.with(py, |sink| call(&mut sink.writer(py)?.partition).or_raise(py))
    }
}

#[pymethods]
impl Partition {
    #[new]
    fn new(py: Python<'_>, node: Py<Node>, name: String, settings: Settings, open: bool) -> PyResult<Self> {
        let (builder, task_events) =
            settings::partition(node.get().0.partition(name), &settings.get()).or_raise(py)?;
        node.get().1.add(task_events.as_ref());
        let (sink, key_groups) = if open {
            let partition = guarded(py, || py.detach(|| builder.open()).or_raise(py))?;
            let key_groups = partition.key_groups().into();
            (Sink::own(partition), key_groups)
        } else {
            (Sink::Planned(builder.into()), OnceLock::new())
        };
        Ok(Self { slot: Slot::new("partition", sink), key_groups, task_events, node })
    }

    /// The number of subpartitions.
    #[getter]
    fn subpartitions(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.groups(py)?.consumers())
    }

    /// How it spreads keys.
    #[getter]
    fn key_groups(&self, py: Python<'_>) -> PyResult<keys::KeyGroups> {
        self.groups(py).map(keys::KeyGroups)
    }

    /// The subpartition that owns `key`, as `KeyGroups.subpartition` says.
    fn subpartition_of(&self, py: Python<'_>, key: HashCode) -> PyResult<usize> {
        Ok(self.groups(py)?.subpartition(key.0))
    }

    /// Writes the bytes of any buffer as one record. If it raises, nothing of the record arrives.
    ///
    /// A buffer of pointers, such as a NumPy array of `object` or `StringDType`, raises TypeError.
    #[pyo3(signature = (subpartition, data, *, timestamp=None, timeout=None))]
    fn write(
        &self,
        subpartition: To,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.slot
            .with(data.py(), |sink| sink.write(subpartition.0, data, timestamp, &mut Waiting::new(timeout)))
    }

    /// Writes the buffers of `parts` end to end as one record, and copies each once.
    #[pyo3(signature = (subpartition, parts, *, timestamp=None, timeout=None))]
    fn write_gather(
        &self,
        subpartition: To,
        parts: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.send(parts.py(), subpartition.0, &Content::parts(parts, timestamp)?, &mut Waiting::new(timeout))
    }

    /// Writes to the subpartition that owns `key`. A key is an int, a str, bytes, None or a tuple of those.
    #[pyo3(signature = (key, data, *, timestamp=None, timeout=None))]
    fn write_keyed(
        &self,
        key: HashCode,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.write(To(self.subpartition_of(data.py(), key)?.into()), data, timestamp, timeout)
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
                self.slot.with(py, |sink| sink.write(subpartition.0, &data, None, &mut waiting))
            });
            // An exception that takes no attribute is still the one to raise.
            outcome.inspect_err(|error| _ = error.value(py).setattr("written", written))?;
        }
        Ok(())
    }

    /// Calls `fill` with a writable memoryview of `size` bytes in the pool, and writes it as a record.
    ///
    /// The memory holds old data, so fill all of it. If `fill` raises, nothing is written. The record is copied
    /// if it is over `max_reserve_bytes`, or if anything refers to the view after `fill`. That memory then
    /// stays the caller's until it is dropped.
    #[pyo3(signature = (subpartition, size, fill, *, timeout=None))]
    fn write_with(
        &self,
        subpartition: usize,
        size: usize,
        fill: &Bound<'_, PyAny>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        self.slot
            .with(fill.py(), |sink| sink.write_with(subpartition, size, fill, &mut Waiting::new(timeout)))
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
                self.send(py, subpartition.0, &Content::batch(py, &batch)?, &mut waiting)?;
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
        self.send(py, to, &Content::Event(event), &mut Waiting::new(timeout))
    }

    /// Makes every record so far visible to its consumer. It never waits.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.with(py, |sink| {
            if let Sink::Own(writer) = &mut **sink {
                writer.partition.flush();
                return Ok(());
            }
            sink.output(py, |output| {
                output.flush();
                Ok(())
            })
        })
    }

    /// Whether `overdraft_bytes` can be written to `subpartition` now without waiting.
    fn has_room(&self, py: Python<'_>, subpartition: usize) -> PyResult<bool> {
        self.own(py, |partition| Ok(partition.has_room(subpartition)))
    }

    /// Blocks until `has_room`.
    #[pyo3(signature = (subpartition, timeout=None))]
    fn wait_for_room(&self, py: Python<'_>, subpartition: usize, timeout: Option<Seconds>) -> PyResult<()> {
        self.slot.with(py, |sink| {
            let partition = &mut sink.writer(py)?.partition;
            Waiting::new(timeout).repeat(py, NO_ROOM, |time| partition.room_timeout(subpartition, time))
        })
    }

    /// Ends one channel after its last record. It never waits, and broadcasts skip that channel from now on.
    fn finish_subpartition(&self, py: Python<'_>, subpartition: usize) -> PyResult<()> {
        self.own(py, |partition| partition.finish_subpartition(subpartition))
    }

    /// Like `finish_subpartition`, but its consumer gets `reason` as a failure.
    fn fail_subpartition(&self, py: Python<'_>, subpartition: usize, reason: &str) -> PyResult<()> {
        self.own(py, |partition| partition.fail_subpartition(subpartition, reason))
    }

    /// A descriptor for `select`. It becomes readable when a write with `timeout=0` that timed out may find room.
    ///
    /// Then call `clear_readiness`, and write again. Do not mix it with the calls for tasks.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.with(py, |sink| {
            let writer = sink.writer(py)?;
            let descriptor = writer.descriptor.take().map_or_else(|| writer.partition.readiness_fd(), Ok);
            Ok(writer.descriptor.insert(descriptor.or_raise(py)?).as_raw_fd())
        })
    }

    /// Makes `fileno` unreadable. The next write that finds no room arms it.
    fn clear_readiness(&self, py: Python<'_>) -> PyResult<()> {
        self.own(py, |partition| {
            partition.clear_readiness();
            Ok(())
        })
    }

    fn _append_point(
        &self,
        py: Python<'_>,
        subpartition: usize,
    ) -> PyResult<Option<(String, u64, Option<u64>)>> {
        let point = self.own(py, |partition| Ok(partition.append_point(subpartition)))?;
        Ok(point.map(|point| (point.position.to_string(), point.records, point.barrier)))
    }

    fn _belongs_to_stage(&self, py: Python<'_>) -> PyResult<bool> {
        self.slot.with(py, |sink| Ok(!matches!(**sink, Sink::Own(_))))
    }

    fn _task_events(&self, py: Python<'_>) -> PyResult<TaskEvents> {
        let events = self.task_events.clone().map(TaskEvents::new);
        events.ok_or_else(|| invalid(py, "the partition was opened without task_events=True"))
    }

    fn _poll_room(&self, py: Python<'_>, subpartition: usize) -> PyResult<bool> {
        let polled = self.slot.poll(py, |sink, waker| {
            Ok(pin!(sink.writer(py)?.partition.room_async(subpartition))
                .poll(&mut Context::from_waker(waker)))
        })?;
        polled.map_or(Ok(false), |outcome| outcome.map(|()| true).or_raise(py))
    }

    /// `False` if there is no room, `None` if the record is written, and otherwise the record to write.
    fn _poll_with<'py>(
        &self,
        subpartition: usize,
        size: usize,
        fill: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let polled = self.slot.poll(fill.py(), |sink, waker| {
            let Sink::Own(writer) = sink else { return Ok(Poll::Ready(Some(fill_on_heap(size, fill)?))) };
            if writer.is_taken(Some(subpartition)) {
                return Ok(Poll::Pending);
            }
            let claim = pin!(writer.partition.reserve_async(subpartition, size))
                .poll(&mut Context::from_waker(waker));
            let Poll::Ready(claim) = claim else { return Ok(Poll::Pending) };
            fill_reserved(claim, size, fill).map(Poll::Ready)
        })?;
        Ok(polled.unwrap_or_else(|| Some(PyBool::new(fill.py(), false).to_owned().into_any())))
    }

    fn _metrics(&self, py: Python<'_>) -> PyResult<String> {
        self.slot.with(py, |sink| match &**sink {
            Sink::Own(writer) => Ok(to_json(&writer.partition.metrics())),
            staged => staged.output(py, |output| Ok(to_json(&output.metrics()))),
        })
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
