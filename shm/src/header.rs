//! The first two words of every control region: a magic number that names its kind, and the version.

use std::sync::atomic::Ordering::Relaxed;

use crate::Corrupt;
use crate::buffer::region::Words;

/// The version of every layout in shared memory.
pub const FORMAT_VERSION: u64 = 2;

pub(crate) fn write_header(words: &Words, magic: &[u8; 8]) {
    // Relaxed: passing the region to another thread or process publishes it.
    words[0].store(u64::from_le_bytes(*magic), Relaxed);
    words[1].store(FORMAT_VERSION, Relaxed);
}

pub(crate) fn check_header(words: &Words, magic: &[u8; 8], min_words: usize) -> Result<(), Corrupt> {
    if words.len() < min_words || words[0].load(Relaxed) != u64::from_le_bytes(*magic) {
        return Err(Corrupt("a shared region has no Tidegate header"));
    }
    if words[1].load(Relaxed) != FORMAT_VERSION {
        return Err(Corrupt("a shared region has another format version"));
    }
    Ok(())
}
