//! Partitions on disk.

use std::path::PathBuf;

use pyo3::prelude::*;
use tidegate::Store;

use crate::error::OrRaise;
use crate::node::{Node, to_json};
use crate::settings::{Settings, apply};

/// The library's form of a `tidegate.Store`, given as a dictionary of its fields.
pub(crate) fn store(settings: &Settings<'_>) -> PyResult<Store> {
    let mut store = Store::new(settings.get::<PathBuf>("folder")?.unwrap_or_default());
    apply!(settings, store; max_bytes: u64, keep_bytes: u64, segment_bytes: u64, replace: bool);
    Ok(store)
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct StoredPartition {
    stored: tidegate::StoredPartition,
    _node: Py<Node>,
}

#[pymethods]
impl StoredPartition {
    #[new]
    fn new(node: Py<Node>, name: &str) -> PyResult<Self> {
        let stored = node
            .get()
            .0
            .stored(name)
            .ok_or_else(|| pyo3::exceptions::PyKeyError::new_err(name.to_owned()))?;
        Ok(Self { stored, _node: node })
    }

    /// The name that consumers ask for.
    #[getter]
    fn name(&self) -> &str {
        self.stored.name()
    }

    /// The number of subpartitions.
    #[getter]
    fn subpartitions(&self) -> usize {
        self.stored.subpartitions()
    }

    /// Blocks until all that the writer had flushed is durable.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.stored.sync()).or_raise(py)
    }

    /// Frees the files that end before the barrier of checkpoint `id`. Call it once that is complete.
    fn free_before_checkpoint(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        py.detach(|| self.stored.free_before_checkpoint(id)).or_raise(py)
    }

    /// Stops serving it, and leaves its files. A writer or a consumer that has not ended fails.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.stored.close()).or_raise(py)
    }

    /// Like `close`, and removes its files.
    fn delete(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.stored.delete()).or_raise(py)
    }

    fn _metrics(&self) -> String {
        to_json(&self.stored.metrics())
    }
}
