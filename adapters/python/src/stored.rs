//! Partitions on disk.

use pyo3::prelude::*;
use tidegate_binding::to_json;

use crate::error::{OrRaise, guarded};
use crate::node::Node;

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
        guarded(py, || py.detach(|| self.stored.sync()).or_raise(py))
    }

    /// Frees the files that end before the barrier of checkpoint `id`. Call it once that is complete.
    fn free_before_checkpoint(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        guarded(py, || py.detach(|| self.stored.free_before_checkpoint(id)).or_raise(py))
    }

    /// Stops serving it, and leaves its files. A writer or a consumer that has not ended fails.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        guarded(py, || py.detach(|| self.stored.close()).or_raise(py))
    }

    /// Like `close`, and removes its files.
    fn delete(&self, py: Python<'_>) -> PyResult<()> {
        guarded(py, || py.detach(|| self.stored.delete()).or_raise(py))
    }

    fn _metrics(&self) -> String {
        to_json(&self.stored.metrics())
    }
}
