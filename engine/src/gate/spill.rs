//! Mapping the file in which a large record was put together.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

/// Maps a file that nobody else can reach, such as an unlinked temporary file.
pub(super) fn map_file(file: File) -> io::Result<impl AsRef<[u8]> + Send + Sync + 'static> {
    if nix::sys::stat::fstat(&file)?.st_nlink != 0 {
        return Err(io::Error::other("the file has a name, so it could change while mapped"));
    }
    // SAFETY: the file has no name and its handle is closed on return, so it stays as it is.
    unsafe { memmap2::Mmap::map(&file) }
}
