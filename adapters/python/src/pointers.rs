//! Tells buffers whose items are addresses in this process, which mean nothing to a consumer.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

/// Whether a format of the buffer protocol has a pointer in it.
pub(crate) fn in_format(format: &[u8]) -> bool {
    // The names of fields stand between colons.
    format.split(|&byte| byte == b':').step_by(2).any(|codes| {
        codes.iter().enumerate().any(|(index, code)| match code {
            // An object, `void *`, `char *`, a typed pointer and a function.
            b'O' | b'P' | b'z' | b'&' | b'X' => true,
            // Before a float it means a complex number. Alone it is `wchar_t *`.
            b'Z' => !matches!(codes.get(index + 1), Some(b'e' | b'f' | b'd' | b'g')),
            _ => false,
        })
    })
}

/// Asks a NumPy array that has no format, as those of dates and of `StringDType` do not.
pub(crate) fn in_dtype(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    let Some(dtype) = object.getattr_opt(intern!(py, "dtype"))? else { return Ok(false) };
    dtype.getattr_opt(intern!(py, "hasobject"))?.map_or(Ok(false), |answer| answer.is_truthy())
}

#[cold]
pub(crate) fn refusal(object: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!(
        "this {} holds pointers, which mean nothing in another process; \
         convert it to a type of fixed size, or use write_arrow",
        object.get_type()
    ))
}
