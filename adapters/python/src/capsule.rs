//! Arrow's C data interface, in the capsules of its PyCapsule interface.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{Array, ArrayRef, RecordBatch, StructArray, make_array};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, SchemaRef, UnionMode};
use nix::errno::Errno;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{exception, guarded};
use crate::schema;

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
    guarded(py, || {
        let schema = schema::export(batch.schema_ref()).map_err(|error| codec_error(py, &error))?;
        Ok((
            PyCapsule::new_with_value(py, schema, SCHEMA)?,
            PyCapsule::new_with_value(py, to_ffi(batch), ARRAY)?,
        ))
    })
}

fn to_ffi(batch: &RecordBatch) -> FFI_ArrowArray {
    FFI_ArrowArray::new(&StructArray::from(batch.clone()).into_data())
}

/// The private data of a stream. Arrow's own stream would not export its schema through [`schema::export`].
struct ExportedStream {
    schema: SchemaRef,
    next: Box<dyn FnMut() -> Result<Option<RecordBatch>, String> + Send>,
    last_error: CString,
}

impl ExportedStream {
    /// Puts what `make` gives at `out`, or notes its failure.
    ///
    /// # Safety
    /// `stream` must come from [`export_stream`] and not be released, and `out` must be writable.
    unsafe fn answer<T>(
        stream: *mut FFI_ArrowArrayStream,
        out: *mut T,
        make: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> c_int {
        // SAFETY: the private data is this type, and a stream takes one call at a time.
        let this = unsafe { &mut *(*stream).private_data.cast::<Self>() };
        let made = catch_unwind(AssertUnwindSafe(|| make(this)))
            .unwrap_or_else(|panic| Err(tidegate_binding::panicked(&*panic).to_string()));
        match made {
            // SAFETY: the caller vouches for `out`.
            Ok(value) => unsafe { out.write(value) },
            Err(message) => {
                this.last_error = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
                return Errno::EIO as c_int;
            }
        }
        0
    }

    unsafe extern "C" fn get_schema(stream: *mut FFI_ArrowArrayStream, out: *mut FFI_ArrowSchema) -> c_int {
        // SAFETY: Arrow's interface binds the caller to the same.
        unsafe {
            Self::answer(stream, out, |this| schema::export(&this.schema).map_err(|error| error.to_string()))
        }
    }

    unsafe extern "C" fn get_next(stream: *mut FFI_ArrowArrayStream, out: *mut FFI_ArrowArray) -> c_int {
        // SAFETY: as above.
        unsafe {
            Self::answer(stream, out, |this| {
                Ok((this.next)()?.as_ref().map_or_else(FFI_ArrowArray::empty, to_ffi))
            })
        }
    }

    unsafe extern "C" fn get_last_error(stream: *mut FFI_ArrowArrayStream) -> *const c_char {
        // SAFETY: the stream is not released, so its private data is this type.
        unsafe { (*(*stream).private_data.cast::<Self>()).last_error.as_ptr() }
    }

    unsafe extern "C" fn release(stream: *mut FFI_ArrowArrayStream) {
        // SAFETY: the private data is a box of this type, and the stream is marked so that it is released once.
        unsafe {
            (*stream).release = None;
            drop(Box::from_raw((*stream).private_data.cast::<Self>()));
        }
    }
}

/// A stream of what `next` gives. Its consumer calls that on any thread.
pub(crate) fn export_stream(
    py: Python<'_>,
    schema: SchemaRef,
    next: impl FnMut() -> Result<Option<RecordBatch>, String> + Send + 'static,
) -> PyResult<Capsule<'_>> {
    let private = ExportedStream { schema, next: Box::new(next), last_error: CString::default() };
    let stream = FFI_ArrowArrayStream {
        get_schema: Some(ExportedStream::get_schema),
        get_next: Some(ExportedStream::get_next),
        get_last_error: Some(ExportedStream::get_last_error),
        release: Some(ExportedStream::release),
        private_data: Box::into_raw(Box::new(private)).cast(),
    };
    PyCapsule::new_with_value(py, stream, STREAM)
}

/// Rows `skip..skip + len` of `data`, with no offset left on an array whose children follow its rows. Arrow
/// would apply such an offset twice to a struct inside another.
fn rebased(data: &ArrayData, skip: usize, len: usize) -> ArrayData {
    assert!(skip + len <= data.len(), "a child is shorter than its parent needs");
    if len == 0 && data.child_data().is_empty() {
        // Arrow imports an empty slice of strings with its old offset, and none of its bytes.
        return ArrayData::new_empty(data.data_type());
    }
    let start = data.offset() + skip;
    let children = |per_row| {
        data.child_data().iter().map(|child| rebased(child, start * per_row, len * per_row)).collect()
    };
    let builder =
        data.clone().into_builder().len(len).offset(0).nulls(data.nulls().map(|it| it.slice(skip, len)));
    let builder = match data.data_type() {
        DataType::Struct(_) => builder.child_data(children(1)),
        DataType::FixedSizeList(_, size) => builder.child_data(children(*size as usize)),
        DataType::Union(_, UnionMode::Sparse) => {
            builder.buffers(vec![data.buffers()[0].slice(start)]).child_data(children(1))
        }
        _ => builder
            .offset(start)
            .child_data(data.child_data().iter().map(|it| rebased(it, 0, it.len())).collect()),
    };
    // SAFETY: these are rows of a valid array.
    unsafe { builder.build_unchecked() }
}

/// # Safety
/// The exporter must have given `field` for `array`.
unsafe fn from_ffi(array: FFI_ArrowArray, field: &Field) -> Result<ArrayRef, ArrowError> {
    // SAFETY: the caller vouches for the type.
    let data = unsafe { from_ffi_and_data_type(array, field.data_type().clone()) }?;
    Ok(make_array(rebased(&data, 0, data.len())))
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
        let field = schema::import(schema)?;
        // SAFETY: the exporter gave this schema for this array.
        unsafe { from_ffi(array, &field) }.map(|array| (field, array))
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
        Ok(self.field.insert(schema::import(&schema)?).clone())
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
        unsafe { from_ffi(array, &field) }.map(Some)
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
