//! A partition's blocking writes.

use arrow_array::RecordBatch;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyMemoryView};
use tidegate::{Destination, Element, ErrorKind, Record};
use tidegate_arrow::EncodedBatch;

use crate::buffer::{Payload, fill_claim};
use crate::error::{exception, invalid};
use crate::event::classes;
use crate::wait::Waiting;

const NO_ROOM: &str = "the consumer made no room";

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
pub(crate) fn record(bytes: &[u8], timestamp: Option<i64>) -> Record<'_> {
    timestamp.into_iter().fold(Record::new(bytes), Record::with_timestamp)
}

pub(crate) fn encode(py: Python<'_>, batch: &RecordBatch) -> PyResult<EncodedBatch> {
    EncodedBatch::new(batch)
        .map_err(|cause| exception(py, "Codec", tidegate_arrow::Error::Encode(cause), None))
}

pub(crate) struct Writer {
    pub(crate) partition: tidegate::Partition,
}

impl Writer {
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
        let mut sending = self.partition.send(to, element);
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
        self.send(data.py(), to, record(bytes, timestamp).into(), bytes.len(), waiting)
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
            let partition = &mut self.partition;
            match waiting.attempt(py, move |time| partition.reserve_timeout(subpartition, size, time)) {
                Ok(claim) if claim.can_detach() => break fill_claim(claim, fill)?,
                Ok(_) => break Some(fill_on_heap(size, fill)?),
                Err(error) if error.kind() == ErrorKind::RecordTooLarge && i32::try_from(size).is_ok() => {
                    break Some(fill_on_heap(size, fill)?);
                }
                Err(error) => waiting.go_on_after(py, NO_ROOM, &error)?,
            }
        };
        copy.map_or(Ok(()), |copy| self.write(subpartition.into(), &copy, None, waiting))
    }

    pub(crate) fn write_batch(
        &mut self,
        py: Python<'_>,
        to: Destination,
        batch: &RecordBatch,
        waiting: &mut Waiting,
    ) -> PyResult<()> {
        let encoded = encode(py, batch)?;
        let parts = encoded.parts();
        let bytes = parts.iter().map(|part| part.len()).sum();
        self.send(py, to, Record::vectored(&parts).into(), bytes, waiting)
    }
}

/// Has `fill` make a record outside the pool.
fn fill_on_heap<'py>(size: usize, fill: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let record = PyByteArray::new_with(fill.py(), size, |_| Ok(()))?.into_any();
    fill.call1((PyMemoryView::from(&record)?,))?;
    Ok(record)
}
