//! Strings that the caller frees, and the library's version.

use std::ffi::{CString, c_char};

use crate::code::{Code, Out, Outcome, give, invalid};

/// [`give`] for a string that the caller frees.
pub(crate) fn give_text(out: Out<'_, *mut c_char>, body: impl FnOnce() -> Outcome<String>) -> Code {
    give(out, std::ptr::null_mut(), || Ok(CString::new(body()?).map_err(invalid)?.into_raw()))
}

/// Frees a string that a call has given through a `char **`, such as metrics. Leave its length as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_text_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: the header asks for a string of `give_text`.
        drop(unsafe { CString::from_raw(text) });
    }
}

/// The library's version, such as "0.2.0". The string lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
