//! Turns failures into the exceptions of `_errors.py`.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;

/// The exception for `kind`: the name of an `ErrorKind`, or one that only Python has.
#[cold]
fn build(py: Python<'_>, kind: &str, message: String, channel: Option<usize>, reason: Option<&str>) -> PyErr {
    py.import("tidegate._errors")
        .and_then(|errors| errors.call_method1("of_kind", (kind, message, channel, reason)))
        .map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn exception(py: Python<'_>, kind: &str, message: impl Display, channel: Option<usize>) -> PyErr {
    build(py, kind, message.to_string(), channel, None)
}

pub(crate) fn invalid(py: Python<'_>, message: impl Display) -> PyErr {
    exception(py, "InvalidArgument", message, None)
}

#[cold]
pub(crate) fn raise(py: Python<'_>, error: &tidegate::Error) -> PyErr {
    build(py, &format!("{:?}", error.kind()), error.to_string(), error.channel(), error.reason())
}

/// Runs `call`, and turns a panic into `PanickedError`. PyO3's own exception would pass `except Exception`.
#[inline(always)]
pub(crate) fn guarded<T>(py: Python<'_>, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(raise(py, &tidegate_binding::panicked(&*panic))))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for tidegate::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, &error))
    }
}
