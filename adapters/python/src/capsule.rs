//! Arrow's C data interface, in the capsules of its PyCapsule interface.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchReader, StructArray, make_array};
use arrow_schema::{ArrowError, Field};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::exception;

const SCHEMA: &CStr = c"arrow_schema";
const ARRAY: &CStr = c"arrow_array";
const STREAM: &CStr = c"arrow_array_stream";

pub(crate) type Capsule<'py> = Bound<'py, PyCapsule>;

pub(crate) fn codec_error(py: Python<'_>, error: &ArrowError) -> PyErr {
    exception(py, "Codec", error, None)
}

pub(crate) fn export_batch<'py>(
    py: Python<'py>,
    batch: &RecordBatch,
) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
    let schema = FFI_ArrowSchema::try_from(&**batch.schema_ref()).map_err(|error| codec_error(py, &error))?;
    let array = FFI_ArrowArray::new(&StructArray::from(batch.clone()).into_data());
    Ok((PyCapsule::new_with_value(py, schema, SCHEMA)?, PyCapsule::new_with_value(py, array, ARRAY)?))
}

pub(crate) fn export_stream(
    py: Python<'_>,
    batches: impl RecordBatchReader + Send + 'static,
) -> PyResult<Capsule<'_>> {
    PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(batches)), STREAM)
}

fn released() -> ArrowError {
    ArrowError::CDataInterface("the capsule has been consumed already".into())
}

/// Takes what `__arrow_c_array__` returned.
pub(crate) fn import_array(schema: &Capsule<'_>, array: &Capsule<'_>) -> PyResult<(Field, ArrayRef)> {
    let py = schema.py();
    let (schema, array) = (schema.pointer_checked(Some(SCHEMA))?, array.pointer_checked(Some(ARRAY))?);
    // SAFETY: capsules of these names hold these structures. The array is moved out, as the interface asks.
    let (schema, array) = unsafe {
        (schema.cast::<FFI_ArrowSchema>().as_ref(), FFI_ArrowArray::from_raw(array.cast().as_ptr()))
    };
    let import = || {
        if array.is_released() {
            return Err(released());
        }
        let field = Field::try_from(schema)?;
        // SAFETY: the exporter gave this schema for this array.
        let data = unsafe { from_ffi_and_data_type(array, field.data_type().clone()) }?;
        Ok((field, make_array(data)))
    };
    import().map_err(|error| codec_error(py, &error))
}

/// What `__arrow_c_stream__` returned. Unlike Arrow's own reader, it takes arrays of any type.
pub(crate) struct ImportedStream {
    stream: FFI_ArrowArrayStream,
    field: Option<Field>,
}

// SAFETY: the stream is called only through `&mut`.
unsafe impl Sync for ImportedStream {}

impl ImportedStream {
    pub(crate) fn new(capsule: &Capsule<'_>) -> PyResult<Self> {
        // SAFETY: a capsule of this name holds this structure, which is moved out, as the interface asks.
        let stream =
            unsafe { FFI_ArrowArrayStream::from_raw(capsule.pointer_checked(Some(STREAM))?.cast().as_ptr()) };
        Ok(Self { stream, field: None })
    }

    /// The type of its arrays. Like [`next`](Self::next) it may block, and may need the GIL on other threads.
    pub(crate) fn field(&mut self) -> Result<Field, ArrowError> {
        if let Some(field) = &self.field {
            return Ok(field.clone());
        }
        let get_schema = self.stream.release.and(self.stream.get_schema).ok_or_else(released)?;
        let mut schema = FFI_ArrowSchema::empty();
        // SAFETY: the stream is not released, and the schema is there to be filled.
        let code = unsafe { get_schema(&mut self.stream, &mut schema) };
        self.check(code)?;
        Ok(self.field.insert(Field::try_from(&schema)?).clone())
    }

    pub(crate) fn next(&mut self) -> Result<Option<ArrayRef>, ArrowError> {
        let (field, get_next) = (self.field()?, self.stream.get_next.ok_or_else(released)?);
        let mut array = FFI_ArrowArray::empty();
        // SAFETY: the stream is not released, and the array is there to be filled.
        let code = unsafe { get_next(&mut self.stream, &mut array) };
        self.check(code)?;
        if array.is_released() {
            return Ok(None);
        }
        // SAFETY: each array of a stream has the stream's schema.
        unsafe { from_ffi_and_data_type(array, field.data_type().clone()) }.map(|data| Some(make_array(data)))
    }

    fn check(&mut self, code: c_int) -> Result<(), ArrowError> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the last call failed, and its message is null or a C string that lasts until the next.
        let message = unsafe {
            let text =
                self.stream.get_last_error.map(|get| get(&mut self.stream)).filter(|text| !text.is_null());
            text.map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let message = message.unwrap_or_else(|| std::io::Error::from_raw_os_error(code).to_string());
        Err(ArrowError::CDataInterface(format!("the stream failed: {message}")))
    }
}
