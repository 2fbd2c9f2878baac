//! Arrow data on its way in from other libraries, and a batch on its way out.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, new_empty_array};
use arrow_schema::{ArrowError, Field, Schema};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::capsule::{Capsule, ImportedStream, codec_error, export_batch, import_array};
use crate::error::{guarded, invalid};
use crate::keys::KeyGroups;

/// One record batch, for anything that takes `__arrow_c_array__`. Its length is its number of rows.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct ArrowBatch(pub(crate) RecordBatch);

#[pymethods]
impl ArrowBatch {
    /// A requested schema is ignored.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
        drop(requested_schema);
        export_batch(py, &self.0)
    }

    fn __len__(&self) -> usize {
        self.0.num_rows()
    }
}

/// A struct's fields become the columns. Any other array becomes the only column.
fn to_batch(field: Field, array: ArrayRef) -> Result<RecordBatch, ArrowError> {
    let Some(rows) = array.as_struct_opt() else {
        return RecordBatch::try_new(
            Arc::new(Schema::new([Arc::new(field.with_nullable(true))])),
            vec![array],
        );
    };
    if rows.null_count() > 0 {
        return Err(ArrowError::InvalidArgumentError(
            "a batch has no null rows; make the struct a column".into(),
        ));
    }
    let schema = Schema::new_with_metadata(rows.fields().clone(), field.metadata().clone());
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    RecordBatch::try_new_with_options(Arc::new(schema), rows.columns().to_vec(), &options)
}

/// The batches of an object with `__arrow_c_array__` or `__arrow_c_stream__`.
#[pyclass(module = "tidegate._native")]
pub(crate) struct ArrowSource {
    only_batch: Option<RecordBatch>,
    stream: Option<ImportedStream>,
    has_yielded: bool,
}

impl ArrowSource {
    fn next_of_stream(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        let Some(mut stream) = self.stream.take() else { return Ok(None) };
        let field = stream.field()?;
        let array = stream.next()?;
        self.stream = array.is_some().then_some(stream);
        // A stream with no batch gives an empty one, so that its schema arrives.
        let is_first = !std::mem::replace(&mut self.has_yielded, true);
        let array = array.or_else(|| is_first.then(|| new_empty_array(field.data_type())));
        array.map(|array| to_batch(field, array)).transpose()
    }
}

#[pymethods]
impl ArrowSource {
    #[new]
    pub(crate) fn new(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, mut source) = (data.py(), Self { only_batch: None, stream: None, has_yielded: false });
        if let Ok(batch) = data.cast::<ArrowBatch>() {
            source.only_batch = Some(batch.get().0.clone());
        } else if let Some(export) = data.getattr_opt(intern!(py, "__arrow_c_array__"))? {
            let (schema, array) = export.call0()?.extract()?;
            source.only_batch = Some(guarded(py, || {
                let (field, array) = import_array(&schema, &array)?;
                to_batch(field, array).map_err(|error| codec_error(py, &error))
            })?);
        } else if let Some(export) = data.getattr_opt(intern!(py, "__arrow_c_stream__"))? {
            source.stream = Some(ImportedStream::new(&export.call0()?.cast_into()?)?);
        } else {
            let name = data.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "{name} has no __arrow_c_array__ or __arrow_c_stream__"
            )));
        }
        Ok(source)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    pub(crate) fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<ArrowBatch>> {
        if self.stream.is_none() {
            return Ok(self.only_batch.take().map(ArrowBatch));
        }
        // A stream may run a whole query, on threads that need the GIL.
        let batch =
            guarded(py, || py.detach(|| self.next_of_stream()).map_err(|error| codec_error(py, &error)))?;
        Ok(batch.map(ArrowBatch))
    }
}

/// The rows of `batch` for each subpartition.
#[pyfunction]
pub(crate) fn split_by_key(
    py: Python<'_>,
    batch: &ArrowBatch,
    columns: Vec<String>,
    groups: &KeyGroups,
) -> PyResult<Vec<ArrowBatch>> {
    let columns = Vec::from_iter(columns.iter().map(String::as_str));
    let split = || tidegate_arrow::split_by_key(&batch.0, &columns, groups.0);
    let shares = guarded(py, || {
        crate::wait::copying(py, batch.0.get_array_memory_size(), split).map_err(|error| match error {
            tidegate_arrow::Error::Encode(cause) => codec_error(py, &cause),
            error => invalid(py, error),
        })
    })?;
    Ok(shares.into_iter().map(ArrowBatch).collect())
}
