//! What a partition's consumers send back.

use std::os::fd::RawFd;
use std::task::Poll;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::error::OrRaise;
use crate::reading::Object;
use crate::settings::Seconds;
use crate::slot::Slot;
use crate::wait::Waiting;

#[pyclass(frozen, module = "tidegate._native")]
pub(crate) struct TaskEvents {
    events: tidegate_binding::TaskEvents,
    /// It only wakes the tasks, as any number of threads may read.
    tasks: Slot<()>,
}

impl TaskEvents {
    pub(crate) fn new(events: tidegate_binding::TaskEvents) -> Self {
        Self { events, tasks: Slot::new("queue of task events", ()) }
    }
}

#[pymethods]
impl TaskEvents {
    fn read(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Option<(usize, Vec<u8>)>> {
        let mut waiting = Waiting::new(timeout);
        loop {
            match waiting.attempt(py, |time| self.events.next_within(time, None)) {
                Poll::Ready(event) => return event.or_raise(py),
                Poll::Pending => waiting.go_on(py, "no task event came", None)?,
            }
        }
    }

    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        match self.tasks.poll(py, |(), waker| Ok(self.events.next_within(Duration::ZERO, Some(waker))))? {
            Some(event) => event.or_raise(py)?.into_bound_py_any(py),
            None => PyBool::new(py, false).into_bound_py_any(py),
        }
    }

    fn wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.tasks.wakeup_fd(py)
    }
}
