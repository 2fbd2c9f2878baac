//! The caller's memory. Only C can put an arbitrary pointer into these types, and the header binds it
//! to keep that valid during the call.

use std::ffi::{CStr, c_char, c_void};

use crate::code::{Outcome, invalid, required};

/// # Safety
///
/// `start` must be null, or point to `count` values that stay as they are for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if start.is_null() || count > isize::MAX.cast_unsigned() / size_of::<T>() {
        let message =
            std::fmt::from_fn(move |f| write!(f, "{name} is NULL, or its size of {count} is impossible"));
        return Err(invalid(message));
    }
    // SAFETY: it is not null, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// A string that ends with a zero byte.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: C passed null or a string that lasts for the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn optional(&self, name: &str) -> Outcome<Option<&str>> {
        let text = self.bytes().map(str::from_utf8).transpose();
        text.map_err(|_| invalid(format_args!("{name} is not UTF-8")))
    }

    pub(crate) fn get(&self, name: &str) -> Outcome<&str> {
        required(self.optional(name)?, name)
    }
}

/// Strings of the form "name=value", with NULL after the last. NULL itself means no options.
/// Sizes are in bytes, times in seconds, switches "true" or "false", and lists have commas.
/// An unknown name is refused.
#[repr(transparent)]
pub struct Options(*const Text);

impl Options {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: C passed null or a list that ends with null, and nothing is read beyond that.
        (0..).map_while(|index| unsafe { self.0.as_ref().and_then(|_| (*self.0.add(index)).bytes()) })
    }
}

/// Some bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Bytes {
    data: *const c_void,
    size: usize,
}

impl Bytes {
    /// For C to read. Whoever lends them keeps `bytes` in place for as long as the result is used.
    #[inline]
    pub(crate) fn lend(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), size: bytes.len() }
    }

    #[inline]
    pub(crate) fn get(&self) -> Outcome<&[u8]> {
        // SAFETY: C passed these bytes for the call, or their lender keeps them in place.
        unsafe { slice(self.data.cast(), self.size, "data") }
    }
}

/// A record, and its timestamp if it has one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Record {
    data: *const c_void,
    size: usize,
    timestamp: i64,
    has_timestamp: bool,
}

impl Record {
    /// As [`Bytes::lend`].
    #[inline]
    pub(crate) fn lend(timestamp: Option<i64>, bytes: &[u8]) -> Self {
        let Bytes { data, size } = Bytes::lend(bytes);
        Self { data, size, timestamp: timestamp.unwrap_or(0), has_timestamp: timestamp.is_some() }
    }

    pub(crate) fn bytes(&self) -> Bytes {
        Bytes { data: self.data, size: self.size }
    }

    #[inline]
    pub(crate) fn get(&self) -> Outcome<tidegate::Record<'_>> {
        // SAFETY: C passed these bytes for the call.
        let record = tidegate::Record::new(unsafe { slice(self.data.cast(), self.size, "data") }?);
        Ok(if self.has_timestamp { record.with_timestamp(self.timestamp) } else { record })
    }
}
