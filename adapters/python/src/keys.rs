//! Keys, and their owners.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use tidegate::Key;

use crate::error::{OrRaise, invalid};

/// The hash code of a key, which stands for that key.
pub(crate) struct HashCode(pub(crate) i32);

#[inline]
fn of_field(key: &Bound<'_, PyAny>) -> PyResult<i32> {
    if let Ok(text) = key.cast::<PyString>() {
        return Ok(text.to_str()?.hash_code());
    }
    if let Ok(bytes) = key.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().hash_code());
    }
    key.extract::<Option<i64>>().map(|number| number.hash_code()).map_err(|error| {
        if error.is_instance_of::<PyTypeError>(key.py()) {
            return PyTypeError::new_err("a key is an int, a str, bytes, None or a tuple of those");
        }
        invalid(key.py(), "an int key must fit 64 signed bits")
    })
}

impl FromPyObject<'_, '_> for HashCode {
    type Error = PyErr;

    #[inline]
    fn extract(key: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Ok(fields) = key.cast::<PyTuple>() else { return of_field(&key).map(Self) };
        fields.iter().try_fold(0, |code, field| Ok((code, of_field(&field)?).hash_code())).map(Self)
    }
}

/// Maps keys to key groups, and ranges of groups to consumers, as Rust and Flink do.
///
/// A key is an int, which counts as an `i64`, a str, bytes, None or a tuple of those. A key keeps its group
/// while the number of `groups` stays, which by default depends on the number of `consumers`.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct KeyGroups(pub(crate) tidegate::KeyGroups);

#[pymethods]
impl KeyGroups {
    #[new]
    #[pyo3(signature = (consumers, groups=None))]
    fn new(py: Python<'_>, consumers: usize, groups: Option<usize>) -> PyResult<Self> {
        tidegate_binding::key_groups(consumers, groups).map(Self).or_raise(py)
    }

    /// The number of consumers.
    #[getter]
    fn consumers(&self) -> usize {
        self.0.consumers()
    }

    /// The number of groups.
    #[getter]
    fn groups(&self) -> usize {
        self.0.groups()
    }

    /// The group of `key`.
    fn group(&self, key: HashCode) -> usize {
        self.0.group(key.0)
    }

    /// The consumer that owns `key`.
    fn subpartition(&self, key: HashCode) -> usize {
        self.0.subpartition(key.0)
    }

    /// The consumer that owns `group`, or None if there is no such group.
    fn owner(&self, group: usize) -> Option<usize> {
        self.0.owner(group)
    }

    /// The groups that `consumer` owns.
    fn owned_by(&self, consumer: usize) -> Vec<usize> {
        self.0.owned_by(consumer).collect()
    }
}
