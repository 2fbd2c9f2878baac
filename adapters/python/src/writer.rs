//! Where a partition's writes go, and the blocking ones.

use std::os::fd::OwnedFd;
use std::sync::Weak;

use arrow_array::RecordBatch;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyMemoryView};
use tidegate::{Claim, Destination, Element, ErrorKind, Output, PartitionBuilder, Record};
use tidegate_arrow::EncodedBatch;
use tidegate_binding::Source;

use crate::buffer::{Payload, fill_claim};
use crate::error::{OrRaise, exception, guarded, invalid, raise};
use crate::event::classes;
use crate::reading::{Object, Reading};
use crate::slot::Slot;
use crate::wait::{Waiting, copying};

pub(crate) const NO_ROOM: &str = "the consumer made no room";

/// A subpartition's number, or a `tidegate.Destination`.
pub(crate) struct To(pub(crate) Destination);

impl FromPyObject<'_, '_> for To {
    type Error = PyErr;

    #[inline]
    fn extract(to: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = to.py();
        let error = match to.extract::<usize>() {
            Ok(subpartition) => return Ok(Self(subpartition.into())),
            Err(error) => error,
        };
        if error.is_instance_of::<PyOverflowError>(py) {
            Err(invalid(py, format_args!("there is no subpartition {}", *to)))
        } else if to.is(classes(py)?.getattr("ALL")?) {
            Ok(Self(Destination::All))
        } else if to.is(classes(py)?.getattr("ROUND_ROBIN")?) {
            Ok(Self(Destination::RoundRobin))
        } else {
            Err(PyTypeError::new_err(
                "expected a subpartition's number, tidegate.ALL or tidegate.ROUND_ROBIN",
            ))
        }
    }
}

#[inline]
pub(crate) fn stamped(record: Record<'_>, timestamp: Option<i64>) -> Element<'_> {
    timestamp.into_iter().fold(record, Record::with_timestamp).into()
}

/// What a write sends, and keeps alive meanwhile.
pub(crate) enum Content {
    Parts(Vec<Payload>, Option<i64>),
    Event(tidegate::Event),
    Batch(EncodedBatch),
}

impl Content {
    pub(crate) fn parts(parts: &Bound<'_, PyAny>, timestamp: Option<i64>) -> PyResult<Self> {
        Ok(Self::Parts(
            parts.try_iter()?.map(|part| Payload::new(&part?)).collect::<PyResult<_>>()?,
            timestamp,
        ))
    }

    pub(crate) fn batch(py: Python<'_>, batch: &RecordBatch) -> PyResult<Self> {
        let refusal = |cause| exception(py, "Codec", tidegate_arrow::Error::Encode(cause), None);
        guarded(py, || EncodedBatch::new(batch).map(Self::Batch).map_err(refusal))
    }

    /// Calls `send` with the element and its size.
    pub(crate) fn lend<R>(&self, send: impl FnOnce(Element<'_>, usize) -> R) -> R {
        let (parts, timestamp) = match self {
            Self::Parts(parts, timestamp) => (parts.iter().map(Payload::as_slice).collect(), *timestamp),
            Self::Batch(batch) => (batch.parts(), None),
            Self::Event(event) => return send(event.into(), 0),
        };
        send(stamped(Record::vectored(&parts), timestamp), parts.iter().map(|part| part.len()).sum())
    }
}

/// What stands behind a `tidegate.Partition`.
pub(crate) enum Sink {
    Own(Box<Writer>),
    /// A stage is to open it.
    Planned(Box<PartitionBuilder>),
    /// This output of a stage.
    Staged(Weak<Slot<Reading>>, usize),
}

pub(crate) struct Writer {
    pub(crate) partition: tidegate::Partition,
    pub(crate) descriptor: Option<OwnedFd>,
    /// The subpartition, or `None` for all, of each record that a task has sent a part of. The task holds the
    /// other end of the pointer until it is done or cancelled.
    pub(crate) partly_written: Vec<(Option<usize>, Weak<()>)>,
}

impl Sink {
    pub(crate) fn own(partition: tidegate::Partition) -> Self {
        Self::Own(Box::new(Writer { partition, descriptor: None, partly_written: Vec::new() }))
    }

    /// The partition, unless it is a stage's.
    pub(crate) fn writer(&mut self, py: Python<'_>) -> PyResult<&mut Writer> {
        match self {
            Self::Own(writer) => Ok(writer),
            _ => Err(invalid(py, "the partition belongs to a Stage, which waits for its room and ends it")),
        }
    }

    pub(crate) fn into_partition(self) -> tidegate::Partition {
        let Self::Own(writer) = self else { unreachable!("the caller has asked for the writer") };
        writer.partition
    }

    /// Calls `call` with the stage's output.
    pub(crate) fn output<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Output) -> tidegate::Result<R>,
    ) -> PyResult<R> {
        let Self::Staged(stage, index) = self else {
            return Err(invalid(py, "the partition is not open until it is given to a Stage"));
        };
        let stage = stage.upgrade().ok_or_else(|| invalid(py, "the partition's stage is gone"))?;
        stage.with(py, |reading| {
            reading
                .source
                .stage()
                .and_then(|stage| Source::output(stage.outputs(), *index))
                .and_then(call)
                .or_raise(py)
        })
    }

    /// Writes `element`, which has `bytes`.
    #[inline]
    pub(crate) fn send(
        &mut self,
        py: Python<'_>,
        to: Destination,
        element: Element<'_>,
        bytes: usize,
        waiting: &mut Waiting,
    ) -> PyResult<()> {
        let Self::Own(writer) = self else {
            return self.output(py, |output| copying(py, bytes, || output.send(to, element)));
        };
        writer.check_free(py, to)?;
        let mut sending = writer.partition.send(to, element);
        waiting.begin(bytes);
        waiting.repeat(py, NO_ROOM, |time| sending.wait_timeout(time))
    }

    #[inline]
    pub(crate) fn write(
        &mut self,
        to: Destination,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
        waiting: &mut Waiting,
    ) -> PyResult<()> {
        let payload = Payload::new(data)?;
        let bytes = payload.as_slice();
        self.send(data.py(), to, stamped(Record::new(bytes), timestamp), bytes.len(), waiting)
    }

    pub(crate) fn write_with(
        &mut self,
        subpartition: usize,
        size: usize,
        fill: &Bound<'_, PyAny>,
        waiting: &mut Waiting,
    ) -> PyResult<()> {
        let py = fill.py();
        let copy = loop {
            let Self::Own(writer) = self else { break Some(fill_on_heap(size, fill)?) };
            writer.check_free(py, subpartition.into())?;
            let partition = &mut writer.partition;
            match waiting.attempt(py, move |time| partition.reserve_timeout(subpartition, size, time)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    waiting.go_on(py, NO_ROOM, error.channel())?
                }
                claim => break fill_reserved(claim, size, fill)?,
            }
        };
        copy.map_or(Ok(()), |copy| self.write(subpartition.into(), &copy, None, waiting))
    }
}

impl Writer {
    /// Whether a task is partway through a record that a write to `to` would cut off. `None` is all.
    pub(crate) fn is_taken(&mut self, to: Option<usize>) -> bool {
        self.partly_written.retain(|(_, task)| task.strong_count() > 0);
        self.partly_written.iter().any(|(taken, _)| taken.zip(to).is_none_or(|(taken, to)| taken == to))
    }

    #[inline]
    fn check_free(&mut self, py: Python<'_>, to: Destination) -> PyResult<()> {
        let to = if let Destination::Subpartition(subpartition) = to { Some(subpartition) } else { None };
        if !self.partly_written.is_empty() && self.is_taken(to) {
            return Err(exception(
                py,
                "ConcurrentUse",
                "a task is partway through a record to that subpartition",
                to,
            ));
        }
        Ok(())
    }
}

/// Has `fill` make a record in `claim`, or else on the heap. Returns the record if it is yet to be written.
pub(crate) fn fill_reserved<'py>(
    claim: tidegate::Result<Claim<'_>>,
    size: usize,
    fill: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    match claim {
        Ok(claim) if claim.can_detach() => fill_claim(claim, fill),
        Err(error) if error.kind() != ErrorKind::RecordTooLarge => Err(raise(fill.py(), &error)),
        _ => fill_on_heap(size, fill).map(Some),
    }
}

/// Has `fill` make a record outside the pool.
pub(crate) fn fill_on_heap<'py>(size: usize, fill: &Object<'py>) -> PyResult<Object<'py>> {
    if i32::try_from(size).is_err() {
        return Err(exception(
            fill.py(),
            "RecordTooLarge",
            format_args!("a record cannot have {size} bytes"),
            None,
        ));
    }
    let record = PyByteArray::new_with(fill.py(), size, |_| Ok(()))?.into_any();
    fill.call1((PyMemoryView::from(&record)?,))?;
    Ok(record)
}
