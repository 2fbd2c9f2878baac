//! A gate's batches as one Arrow stream, which can be scanned once.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arrow_array::{RecordBatch, RecordBatchIterator};
use arrow_schema::{ArrowError, Schema, SchemaRef};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arrow::ArrowBatch;
use crate::capsule;
use crate::error::invalid;
use crate::gate::Gate;
use crate::reading::Object;
use crate::settings::Seconds;

const SCANNED: &str = "a gate's batches can be scanned only once, and another scan has taken them; \
                       to use them twice, collect them first, as pyarrow.table(gate.arrow()) does";

/// Counts the scans of one gate that have begun. Relaxed: it is used only under the GIL.
#[derive(Default)]
pub(crate) struct Scans(AtomicU64);

/// A gate's batches, for anything that takes `__arrow_c_stream__`. They must all have the same columns.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct ArrowStream {
    gate: Py<Gate>,
    timeout: Option<Seconds>,
    schema: OnceLock<SchemaRef>,
    /// The gate's scans that had begun when this was made. Any later one takes batches that this stands for.
    earlier_scans: u64,
}

impl ArrowStream {
    pub(crate) fn new(gate: Py<Gate>, timeout: Option<Seconds>) -> Self {
        Self { earlier_scans: gate.get().scans.0.load(Relaxed), gate, timeout, schema: OnceLock::new() }
    }

    /// Fails unless exactly `count` scans have begun since this was made.
    fn expect_scans(&self, py: Python<'_>, count: u64) -> PyResult<()> {
        let begun = self.gate.get().scans.0.load(Relaxed) - self.earlier_scans;
        if begun == count { Ok(()) } else { Err(invalid(py, SCANNED)) }
    }

    fn schema(&self, py: Python<'_>) -> PyResult<SchemaRef> {
        if let Some(schema) = self.schema.get() {
            return Ok(schema.clone());
        }
        let schema = self.gate.get().slot.lock(py)?.peek_schema(py, self.timeout)?;
        Ok(self.schema.get_or_init(|| schema).clone())
    }
}

#[pymethods]
impl ArrowStream {
    /// Waits for the first batch, which has the schema. A requested one is ignored.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        this: Bound<'py, Self>,
        requested_schema: Option<Object<'py>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let py = this.py();
        this.get().expect_scans(py, 0)?;
        let schema = this.get().schema(py)?;
        let mut scan = Scan { stream: this.unbind(), schema: schema.clone(), has_begun: false };
        let batches = std::iter::from_fn(move || {
            // The message becomes a C string.
            let failed = |message: String| ArrowError::ExternalError(message.replace('\0', "\\0").into());
            scan.next_batch().map_err(failed).transpose()
        });
        capsule::export_stream(py, RecordBatchIterator::new(batches, schema))
    }
}

/// One export of a stream. It begins only with its first batch: DuckDB takes one export for the schema, and
/// another for the data.
struct Scan {
    stream: Py<ArrowStream>,
    schema: SchemaRef,
    has_begun: bool,
}

impl Scan {
    fn read(&mut self, py: Python<'_>) -> PyResult<Option<ArrowBatch>> {
        let stream = self.stream.get();
        py.check_signals()?;
        stream.expect_scans(py, self.has_begun.into())?;
        if !std::mem::replace(&mut self.has_begun, true) {
            stream.gate.get().scans.0.fetch_add(1, Relaxed);
        }
        stream.gate.get().read_arrow(py, stream.timeout)
    }

    /// The stream's consumer calls it on any thread, with or without the GIL.
    fn next_batch(&mut self) -> Result<Option<RecordBatch>, String> {
        let read = Python::try_attach(|py| {
            self.read(py).map_err(|error| {
                // Only a message can cross the C interface, so the interrupt is raised again beyond it.
                if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                    _ = py.import("_thread").and_then(|thread| thread.call_method0("interrupt_main"));
                    return "KeyboardInterrupt".into();
                }
                error.to_string()
            })
        });
        match read.ok_or("the interpreter is exiting")?? {
            Some(ArrowBatch(batch)) if !same_columns(batch.schema_ref(), &self.schema) => {
                Err(format!("the columns changed from [{}] to [{}]", self.schema, batch.schema_ref()))
            }
            batch => Ok(batch.map(|batch| batch.0)),
        }
    }
}

/// Arrow's own comparison ignores whether a dictionary is ordered.
fn same_columns(one: &SchemaRef, other: &SchemaRef) -> bool {
    let ordered =
        |schema: &Schema| Vec::from_iter(schema.flattened_fields().iter().map(|it| it.dict_is_ordered()));
    SchemaRef::ptr_eq(one, other) || (one.fields() == other.fields() && ordered(one) == ordered(other))
}
