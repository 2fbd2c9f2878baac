//! The wait for a partition's end.

use std::os::fd::RawFd;
use std::pin::Pin;
use std::task::Context;

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::node::Node;
use crate::partition::Partition;
use crate::settings::Seconds;
use crate::slot::Slot;
use crate::wait::Waiting;

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Finish {
    slot: Slot<tidegate::Finish>,
    _node: Py<Node>,
}

#[pymethods]
impl Finish {
    /// Finishes `partition`, or with a `reason` fails it.
    #[new]
    fn new(py: Python<'_>, partition: &Partition, reason: Option<&str>) -> PyResult<Self> {
        let ended = partition.slot.with(py, |sink| {
            sink.writer(py)?;
            Ok(sink.take("has been finished or failed").into_partition())
        })?;
        let finish = match reason {
            Some(reason) => ended.fail(reason),
            None => ended.finish(),
        };
        Ok(Self { slot: Slot::new("finish", finish), _node: partition.node.clone_ref(py) })
    }

    /// Blocks until every consumer has read the end. It raises if one has cancelled or is lost.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.slot.with(py, |finish| {
            let finish = &mut **finish;
            Waiting::new(timeout)
                .repeat(py, "a consumer has not read the end", |time| finish.wait_timeout(time))
        })
    }

    /// Stops waiting for the consumers that have not come. They get `reason` as the producer's failure.
    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.slot.with(py, |finish| {
            finish.take("has been aborted").abort(reason);
            Ok(())
        })
    }

    fn _poll(&self, py: Python<'_>) -> PyResult<bool> {
        let polled =
            self.slot.poll(py, |finish, waker| Ok(Pin::new(finish).poll(&mut Context::from_waker(waker))))?;
        polled.map_or(Ok(false), |outcome| outcome.map(|()| true).or_raise(py))
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
