//! Keeps a very long line, which lies in a mapped file, out of the resident set.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};
use nix::libc;

/// How much of a line to use between two calls of [`evict`].
pub const STEP_BYTES: usize = 8 * 1024 * 1024;

/// A multiple of every page size.
const ALIGNMENT_BYTES: usize = 64 * 1024;

/// At the speed of a copy, some tens of megabytes pass in this time.
const UNMAP_EVERY: Duration = Duration::from_millis(4);

/// Tells the kernel that `bytes` will not be needed soon.
pub fn evict(bytes: &[u8]) {
    let skip = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT_BYTES;
    if let Some(aligned) = bytes.get(skip..) {
        // SAFETY: the range is borrowed, and this advice changes no memory's contents. It is a
        // hint, so a kernel may refuse it.
        unsafe { libc::madvise(aligned.as_ptr().cast_mut().cast(), aligned.len(), libc::MADV_PAGEOUT) };
    }
}

/// Bytes in a temporary file that has no name.
pub struct Spill(File);

impl Spill {
    pub fn new() -> io::Result<Self> {
        tempfile::tempfile().map(Self)
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    /// Hands all bytes to `read` as one slice. There is no way to tell how far `read` has got, so a
    /// second thread keeps dropping the whole mapping from the resident set.
    pub fn lend<T>(self, read: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        // SAFETY: the file has no name, and its only descriptor is not written to again.
        let map = &unsafe { Mmap::map(&self.0) }?;
        thread::scope(|scope| {
            let (_reading, done) = mpsc::channel::<()>();
            thread::Builder::new().spawn_scoped(scope, move || {
                while done.recv_timeout(UNMAP_EVERY) == Err(RecvTimeoutError::Timeout) {
                    // SAFETY: the mapping is shared, so its pages come back from the file unchanged.
                    let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
                }
            })?;
            Ok(read(map))
        })
    }
}
