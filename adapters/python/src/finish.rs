//! The wait for a partition's end.

use std::os::fd::RawFd;
use std::pin::Pin;
use std::task::{Context, Poll};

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
        let ended = partition.slot.take(py, "has been finished or failed")?.partition;
        let finish = match reason {
            Some(reason) => ended.fail(reason),
            None => ended.finish(),
        };
        Ok(Self { slot: Slot::new("finish", finish), _node: partition.node.clone_ref(py) })
    }

    /// Blocks until every consumer has read the end. It raises if one has cancelled or is lost.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let finish = &mut *self.slot.lock(py)?;
        Waiting::new(timeout).repeat(py, "a consumer has not read the end", |time| finish.wait_timeout(time))
    }

    fn _poll(&self, py: Python<'_>) -> PyResult<bool> {
        let (waker, mut finish) = (self.slot.waker(py)?, self.slot.lock(py)?);
        let Poll::Ready(outcome) = Pin::new(&mut *finish).poll(&mut Context::from_waker(&waker)) else {
            finish.park();
            return Ok(false);
        };
        outcome.map(|()| true).or_raise(py)
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
