//! A gate's batches as one Arrow stream, which can be scanned once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arrow::ArrowBatch;
use crate::capsule;
use crate::error::{exception, invalid};
use crate::gate::Gate;
use crate::reading::{Caller, Object, ready};
use crate::settings::Seconds;

const SCANNED: &str = "a gate's batches can be scanned only once, and another scan has taken them; \
                       to use them twice, collect them first, as pyarrow.table(gate.arrow()) does";

/// Counts the scans of one gate that have begun. Relaxed: it is used only under the GIL.
#[derive(Default)]
pub(crate) struct Scans(AtomicU64);

/// A gate's batches, for anything that takes `__arrow_c_stream__`. They must all have the same columns.
///
/// Only a message can cross Arrow's interface, so the scanning library raises an exception of its own for a
/// failure. A `with` block around the scan raises the original one in its place.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct ArrowStream {
    gate: Py<Gate>,
    timeout: Option<Seconds>,
    schema: OnceLock<SchemaRef>,
    /// The gate's scans that had begun when this was made. Any later one takes batches that this stands for.
    earlier_scans: u64,
    /// What ended a scan.
    failure: Mutex<Option<PyErr>>,
}

impl ArrowStream {
    pub(crate) fn new(gate: Py<Gate>, timeout: Option<Seconds>) -> Self {
        Self {
            earlier_scans: gate.get().scans.0.load(Relaxed),
            gate,
            timeout,
            schema: OnceLock::new(),
            failure: None.into(),
        }
    }

    fn replace_failure(&self, with: Option<PyErr>) -> Option<PyErr> {
        std::mem::replace(&mut self.failure.lock().unwrap_or_else(PoisonError::into_inner), with)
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
        // The batch stays to be read. At the end there is none, and so no column.
        let schema = self.gate.get().slot.with(py, |reading| {
            reading.peeked = ready(reading.batch(py, Caller::thread(self.timeout))?);
            Ok(reading.peeked.as_ref().map_or_else(|| Schema::empty().into(), RecordBatch::schema))
        })?;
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
        let schema = this
            .get()
            .schema(py)
            .inspect_err(|error| _ = this.get().replace_failure(Some(error.clone_ref(py))))?;
        let mut scan = Scan { stream: this.unbind(), schema: schema.clone(), has_begun: false };
        capsule::export_stream(py, schema, move || scan.next_batch())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: Object<'_>) -> PyResult<()> {
        self.replace_failure(None).map_or(Ok(()), Err)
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
    fn read(&mut self, py: Python<'_>) -> PyResult<Option<RecordBatch>> {
        let stream = self.stream.get();
        py.check_signals()?;
        stream.expect_scans(py, self.has_begun.into())?;
        if !std::mem::replace(&mut self.has_begun, true) {
            stream.gate.get().scans.0.fetch_add(1, Relaxed);
        }
        match stream.gate.get().read_arrow(py, stream.timeout)? {
            Some(ArrowBatch(batch)) if !same_columns(batch.schema_ref(), &self.schema) => {
                let message =
                    format_args!("the columns changed from [{}] to [{}]", self.schema, batch.schema_ref());
                Err(exception(py, "Codec", message, None))
            }
            batch => Ok(batch.map(|batch| batch.0)),
        }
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
                let message = error.to_string();
                self.stream.get().replace_failure(Some(error));
                message
            })
        });
        read.ok_or("the interpreter is exiting")?
    }
}

/// Arrow's own comparison ignores whether a dictionary is ordered.
fn same_columns(one: &SchemaRef, other: &SchemaRef) -> bool {
    let ordered =
        |schema: &Schema| Vec::from_iter(schema.flattened_fields().iter().map(|it| it.dict_is_ordered()));
    SchemaRef::ptr_eq(one, other) || (one.fields() == other.fields() && ordered(one) == ordered(other))
}
