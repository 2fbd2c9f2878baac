//! Converts events to and from the classes of `_events.py`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict};
use tidegate::{Barrier, Bytes, Event};
use tidegate_binding::Notice;

use crate::buffer::Payload;

pub(crate) fn classes(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("tidegate._events").map(Bound::unbind))?.bind(py))
}

pub(crate) fn from_python(event: &Bound<'_, PyAny>) -> PyResult<Event> {
    let is = |class| event.is_instance(&classes(event.py())?.getattr(class)?);
    let payload = || Payload::new(&event.getattr("payload")?).map(|it| Bytes::copy_from_slice(it.as_slice()));
    Ok(if is("Watermark")? {
        Event::Watermark(event.getattr("timestamp")?.extract()?)
    } else if is("Barrier")? {
        let barrier = Barrier::new(event.getattr("id")?.extract()?, event.getattr("timestamp")?.extract()?);
        let barrier = barrier.with_payload(payload()?);
        Event::Barrier(if event.getattr("aligned")?.is_truthy()? { barrier.aligned() } else { barrier })
    } else if is("CancelCheckpoint")? {
        Event::CancelCheckpoint(event.getattr("id")?.extract()?)
    } else if is("UserEvent")? {
        Event::User(payload()?)
    } else if is("Idle")? {
        Event::Idle
    } else if is("Active")? {
        Event::Active
    } else if is("EndOfData")? {
        Event::EndOfData
    } else if is("End")? {
        Event::End
    } else {
        return Err(PyTypeError::new_err(format!("{} cannot be emitted", event.get_type().name()?)));
    })
}

/// `None` for a kind of event that this version does not know.
pub(crate) fn to_python(
    py: Python<'_>,
    notice: Notice,
    channel: Option<usize>,
) -> PyResult<Option<Bound<'_, PyAny>>> {
    let (classes, keywords) = (classes(py)?, PyDict::new(py));
    keywords.set_item("channel", channel)?;
    let keywords = Some(&keywords);
    let plain = |class| classes.call_method(class, (), keywords);
    match notice {
        Notice::Event(Event::Barrier(barrier)) => {
            let payload = PyBytes::new(py, barrier.payload());
            let fields = (barrier.id(), barrier.timestamp(), payload, barrier.is_aligned());
            classes.call_method("Barrier", fields, keywords)
        }
        Notice::Event(Event::CancelCheckpoint(id)) => {
            classes.call_method("CancelCheckpoint", (id,), keywords)
        }
        Notice::Event(Event::Watermark(timestamp)) => {
            classes.call_method("Watermark", (timestamp,), keywords)
        }
        Notice::Event(Event::Idle) => plain("Idle"),
        Notice::Event(Event::Active) => plain("Active"),
        Notice::Event(Event::EndOfData) => plain("EndOfData"),
        Notice::Event(Event::User(payload)) => {
            classes.call_method("UserEvent", (PyBytes::new(py, &payload),), keywords)
        }
        Notice::Event(Event::End) => plain("End"),
        Notice::Event(Event::Gap(records)) => classes.call_method("Gap", (records,), keywords),
        Notice::Snapshot(barrier) => {
            classes.call_method1("Snapshot", (to_python(py, Notice::Event(Event::Barrier(barrier)), None)?,))
        }
        Notice::Completed(checkpoint) => {
            let state = checkpoint.state();
            let state = PyBytes::new(py, &crate::wait::copying(py, state.size_bytes(), || state.to_bytes()));
            let alignment = checkpoint.alignment().as_secs_f64();
            classes.call_method1("Completed", (checkpoint.id(), state, alignment, checkpoint.is_unaligned()))
        }
        Notice::Aborted(id, reason, alignment) => {
            classes.call_method1("Aborted", (id, reason.to_string(), alignment.as_secs_f64()))
        }
        Notice::Reconnecting => plain("Reconnecting"),
        Notice::Reconnected => plain("Reconnected"),
        Notice::Timer => plain("Timer"),
        Notice::Event(_) | Notice::Unknown => return Ok(None),
    }
    .map(Some)
}
