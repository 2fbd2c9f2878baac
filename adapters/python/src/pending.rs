//! A write that a task polls.
//!
//! A poll that finds no room leaves the partition free, so a stalled subpartition holds up no other
//! task. Only a record that has begun to go in parts keeps the partition between polls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use pyo3::prelude::*;
use tidegate::{Destination, Event, Record, Sending};
use tidegate_arrow::EncodedBatch;

use crate::arrow::ArrowBatch;
use crate::buffer::Payload;
use crate::error::OrRaise;
use crate::partition::Partition;
use crate::wait::copying;
use crate::writer::{To, Writer, encode, record};

enum Content {
    Record(Payload, Option<i64>),
    Event(Event),
    Batch(EncodedBatch),
}

struct Job {
    to: Destination,
    content: Content,
    /// Relaxed: it is set and read by whoever has borrowed the [`PendingWrite`].
    cancelled: AtomicBool,
}

/// The result of the write. `None` if there was no room, or if it was cancelled.
type Outcome = Option<tidegate::Result<()>>;
type Attempt = Pin<Box<dyn Future<Output = (Box<Writer>, Outcome)> + Send>>;

impl Job {
    fn size_bytes(&self) -> usize {
        match &self.content {
            Content::Record(payload, _) => payload.as_slice().len(),
            Content::Event(_) => 0,
            Content::Batch(batch) => batch.parts().iter().map(|part| part.len()).sum(),
        }
    }

    async fn attempt(&self, writer: &mut Writer) -> Outcome {
        let parts;
        let element = match &self.content {
            Content::Record(payload, timestamp) => record(payload.as_slice(), *timestamp).into(),
            Content::Event(event) => tidegate::Element::from(event),
            Content::Batch(batch) => {
                parts = batch.parts();
                Record::vectored(&parts).into()
            }
        };
        self.drive(writer.partition.send(self.to, element)).await
    }

    async fn drive(&self, mut sending: Sending<'_>) -> Outcome {
        poll_fn(|cx| {
            if self.cancelled.load(Relaxed) {
                return Poll::Ready(None);
            }
            match Pin::new(&mut sending).poll(cx) {
                Poll::Pending if !sending.is_partly_written() => Poll::Ready(None),
                polled => polled.map(Some),
            }
        })
        .await
    }
}

#[pyclass(module = "tidegate._native")]
pub(crate) struct PendingWrite {
    partition: Py<Partition>,
    job: Arc<Job>,
    /// It owns the partition's writer. The mutex only makes it `Sync`.
    attempt: Mutex<Option<Attempt>>,
}

impl PendingWrite {
    fn new(partition: Py<Partition>, to: Destination, content: Content) -> Self {
        Self { partition, job: Arc::new(Job { to, content, cancelled: false.into() }), attempt: None.into() }
    }

    fn attempt(&mut self) -> &mut Option<Attempt> {
        self.attempt.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl PendingWrite {
    #[staticmethod]
    fn record(
        partition: Py<Partition>,
        to: To,
        data: &Bound<'_, PyAny>,
        timestamp: Option<i64>,
    ) -> PyResult<Self> {
        Ok(Self::new(partition, to.0, Content::Record(Payload::new(data)?, timestamp)))
    }

    #[staticmethod]
    fn event(partition: Py<Partition>, to: To, event: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::new(partition, to.0, Content::Event(crate::event::from_python(event)?)))
    }

    #[staticmethod]
    fn batch(py: Python<'_>, partition: Py<Partition>, to: To, batch: &ArrowBatch) -> PyResult<Self> {
        Ok(Self::new(partition, to.0, Content::Batch(encode(py, &batch.0)?)))
    }

    /// Whether it is written. If not, the partition's wake-up descriptor says when to poll again.
    fn poll(&mut self, py: Python<'_>) -> PyResult<bool> {
        let partition = self.partition.clone_ref(py);
        let (slot, job) = (&partition.get().slot, self.job.clone());
        let waker = slot.waker(py)?;
        let mut attempt = match self.attempt().take() {
            Some(attempt) => attempt,
            None => {
                let Some(mut writer) = slot.lend(py)? else {
                    slot.park();
                    return Ok(false);
                };
                Box::pin(async move {
                    let outcome = job.attempt(&mut writer).await;
                    (writer, outcome)
                })
            }
        };
        let polled =
            copying(py, self.job.size_bytes(), || attempt.as_mut().poll(&mut Context::from_waker(&waker)));
        let Poll::Ready((writer, outcome)) = polled else {
            *self.attempt() = Some(attempt);
            return Ok(false);
        };
        let mut guard = slot.put_back(writer);
        let Some(written) = outcome else {
            guard.park();
            return Ok(false);
        };
        written.map(|()| true).or_raise(py)
    }

    /// Gives the partition back, if a record has begun to go in parts. Its consumer discards them.
    fn cancel(&mut self) {
        self.job.cancelled.store(true, Relaxed);
        if let Some(mut attempt) = self.attempt().take()
            && let Poll::Ready((writer, _)) = attempt.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            self.partition.get().slot.put_back(writer);
        }
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.cancel();
    }
}
