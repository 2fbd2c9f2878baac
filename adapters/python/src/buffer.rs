//! The buffer protocol, both ways.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, slice_from_raw_parts};
use std::sync::{Arc, OnceLock};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use tidegate::{Bytes, Claim, DetachedClaim};
use tidegate_binding::copied_on_fork;

use crate::pointers;
use crate::wait::LARGE_BYTES;

/// The bytes of any object with the buffer protocol, in C order. One that holds pointers is refused.
pub(crate) struct Payload {
    bytes: *const [u8],
    _owner: Owner,
}

enum Owner {
    Bytes { _object: Py<PyBytes> },
    Export { _export: Export },
}

/// Keeps its exporter from moving or freeing the bytes. It is boxed because it may point into itself.
struct Export(Box<ffi::Py_buffer>);

impl Export {
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(MaybeUninit::uninit());
        // SAFETY: the GIL is held, and the call fills `view` unless it fails.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Self(view.assume_init()))
        }
    }

    fn format(&self) -> &[u8] {
        // SAFETY: the format is null, which means bytes, or a C string that lasts as long as the export.
        NonNull::new(self.0.format)
            .map_or(b"B", |format| unsafe { CStr::from_ptr(format.as_ptr()) }.to_bytes())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled by `PyObject_GetBuffer`, and is released only here.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

// SAFETY: the owner keeps the bytes in place, and takes the GIL when it is dropped.
unsafe impl Send for Payload {}
// SAFETY: a shared payload is only read.
unsafe impl Sync for Payload {}

impl Payload {
    #[inline]
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        match object.cast_exact::<PyBytes>() {
            Ok(bytes) => {
                Ok(Self { bytes: bytes.as_bytes(), _owner: Owner::Bytes { _object: bytes.clone().unbind() } })
            }
            Err(_) => Self::exported_by(object),
        }
    }

    fn exported_by(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (export, holds_pointers) = match Export::new(object, ffi::PyBUF_FULL_RO) {
            Ok(export) => {
                let holds_pointers = pointers::in_format(export.format());
                (export, holds_pointers)
            }
            // NumPy exports some types only to a caller that does not ask for the format.
            Err(_) => (Export::new(object, ffi::PyBUF_INDIRECT)?, pointers::in_dtype(object)?),
        };
        if holds_pointers {
            return Err(pointers::refusal(object));
        }
        // SAFETY: the buffer is filled.
        if export.0.len == 0 || unsafe { ffi::PyBuffer_IsContiguous(&*export.0, b'C' as _) } == 0 {
            return Self::new(&PyMemoryView::from(object)?.call_method0("tobytes")?);
        }
        let bytes = slice_from_raw_parts(export.0.buf.cast_const().cast(), export.0.len.cast_unsigned());
        Ok(Self { bytes, _owner: Owner::Export { _export: export } })
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes in place. A program that changes them during the write
        // sends a torn record, as it would through a socket: they are only ever copied.
        unsafe { &*self.bytes }
    }
}

/// A copy of `record`.
#[inline]
pub(crate) fn copy_to_bytes<'py>(py: Python<'py>, record: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let is_large = record.len() >= LARGE_BYTES;
    let source = if is_large { std::ptr::null() } else { record.as_ptr() };
    // SAFETY: the GIL is held. With no source the object's bytes are left for the caller to fill, and no
    // other thread knows of the object meanwhile.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(source.cast(), record.len().cast_signed());
        let object = Bound::from_owned_ptr_or_err(py, object)?;
        if is_large {
            let start = ffi::PyBytes_AsString(object.as_ptr()).cast::<MaybeUninit<u8>>();
            let copy = std::slice::from_raw_parts_mut(start, record.len());
            py.detach(|| _ = copy.write_copy_of_slice(record));
        }
        Ok(object)
    }
}

/// What a `memoryview` of a record points into.
///
/// The memory lives as long as this object, not as long as its exports: `numpy.ndarray(buffer=...)`
/// releases its export at once, and keeps only a reference.
#[pyclass(frozen, module = "tidegate._native")]
struct RecordMemory {
    bytes: NonNull<[u8]>,
    backing: Backing,
}

enum Backing {
    Kept {
        _bytes: Bytes,
    },
    /// The claim is with [`fill_claim`], which detaches it into the cell if this object outlives the fill.
    Claimed {
        _cell: Arc<OnceLock<Bytes>>,
    },
}

// SAFETY: the backing keeps the bytes valid on any thread, and Rust never reads them through this pointer.
unsafe impl Send for RecordMemory {}
// SAFETY: as above.
unsafe impl Sync for RecordMemory {}

#[pymethods]
impl RecordMemory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { bytes, backing } = this.get();
        let (start, len) = (bytes.as_ptr().cast(), bytes.len().cast_signed());
        let read_only = matches!(backing, Backing::Kept { .. });
        // SAFETY: the interpreter passes a buffer to fill, which then holds a reference to this object.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, read_only.into(), flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl RecordMemory {
    fn into_view(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        PyMemoryView::from(Bound::new(py, self)?.as_any()).map(Bound::into_any)
    }
}

/// A read-only `memoryview` that keeps `record` alive.
pub(crate) fn view_of(py: Python<'_>, record: Bytes) -> PyResult<Bound<'_, PyAny>> {
    RecordMemory { bytes: NonNull::from(&record[..]), backing: Backing::Kept { _bytes: record } }
        .into_view(py)
}

/// Calls `fill` with a writable `memoryview` of `claim`, and commits the claim unless `fill` raises.
///
/// If anything still refers to the memory afterwards, the claim is detached instead. The result is
/// then a copy of the record, which the caller must write.
pub(crate) fn fill_claim<'py>(
    mut claim: Claim<'_>,
    fill: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    assert!(claim.can_detach(), "the memory could not be kept valid");
    let cell = Arc::new(OnceLock::new());
    let memory = RecordMemory {
        bytes: NonNull::from(&mut claim[..]),
        backing: Backing::Claimed { _cell: cell.clone() },
    };
    let filled = memory.into_view(fill.py()).and_then(|view| fill.call1((view,)).map(drop));
    if Arc::strong_count(&cell) == 1 {
        return filled.map(|()| claim.commit()).map(|()| None);
    }
    let detached = Detached(claim.detach().expect("it was checked above"));
    let detached = cell.get_or_init(|| copied_on_fork(Bytes::from_owner(detached)));
    filled.and_then(|()| copy_to_bytes(fill.py(), detached)).map(Some)
}

struct Detached(DetachedClaim);

impl AsRef<[u8]> for Detached {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
