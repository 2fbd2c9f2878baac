//! A write that a task polls.
//!
//! The partition is free between polls, so a stalled subpartition holds up no other task. A record that has
//! begun to go in parts keeps only its own subpartition.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use pyo3::prelude::*;
use tidegate::Destination;

use crate::arrow::ArrowBatch;
use crate::error::OrRaise;
use crate::partition::Partition;
use crate::wait::{Waiting, copying};
use crate::writer::{Content, Sink, To, Writer};

#[pyclass(module = "tidegate._native")]
pub(crate) struct PendingWrite {
    partition: Py<Partition>,
    to: Destination,
    content: Content,
    /// Set while the record is partly written: its hold on the subpartition, and how many bytes have gone.
    begun: Option<(Arc<()>, usize)>,
}

impl PendingWrite {
    fn new(partition: Py<Partition>, to: To, content: Content) -> Self {
        Self { partition, to: to.0, content, begun: None }
    }

    fn poll_writer(
        &mut self,
        py: Python<'_>,
        writer: &mut Writer,
        waker: &Waker,
    ) -> Poll<tidegate::Result<()>> {
        let to = writer.partition.resolve(self.to);
        self.to = to.map_or(Destination::All, Destination::from);
        let mut written_bytes = self.begun.take().map_or(0, |(_, written_bytes)| written_bytes);
        if writer.is_taken(to) {
            return Poll::Pending;
        }
        let polled = self.content.lend(|element, bytes| {
            let partition = &mut writer.partition;
            copying(py, bytes, || {
                partition.poll_element(&mut Context::from_waker(waker), to, element, &mut written_bytes)
            })
        });
        if polled.is_pending() && written_bytes > 0 {
            let (hold, _) = self.begun.insert((Arc::new(()), written_bytes));
            writer.partly_written.push((to, Arc::downgrade(hold)));
        }
        polled
    }
}

#[pymethods]
impl PendingWrite {
    #[staticmethod]
    fn record(
        partition: Py<Partition>,
        to: To,
        parts: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
    ) -> PyResult<Self> {
        Ok(Self::new(partition, to, Content::parts(parts, timestamp)?))
    }

    #[staticmethod]
    fn event(partition: Py<Partition>, to: To, event: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::new(partition, to, Content::Event(crate::event::from_python(event)?)))
    }

    #[staticmethod]
    fn batch(py: Python<'_>, partition: Py<Partition>, to: To, batch: &ArrowBatch) -> PyResult<Self> {
        Ok(Self::new(partition, to, Content::batch(py, &batch.0)?))
    }

    /// Whether it is written. If not, the partition's wake-up descriptor says when to poll again.
    fn poll(&mut self, py: Python<'_>) -> PyResult<bool> {
        let partition = self.partition.clone_ref(py);
        let polled = partition.get().slot.poll(py, |sink, waker| match sink {
            Sink::Own(writer) => Ok(self.poll_writer(py, writer, waker).map(|outcome| outcome.or_raise(py))),
            // A stage's output never waits.
            staged => {
                Ok(Poll::Ready(self.content.lend(|element, bytes| {
                    staged.send(py, self.to, element, bytes, &mut Waiting::new(None))
                })))
            }
        })?;
        polled.map_or(Ok(false), |outcome| outcome.map(|()| true))
    }

    /// Frees the subpartition, if a record has begun to go in parts. Its consumer discards them.
    fn cancel(&mut self) {
        if self.begun.take().is_some() {
            self.partition.get().slot.wake();
        }
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.cancel();
    }
}
