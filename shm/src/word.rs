//! One word of a control region that a hot path uses.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::buffer::region::Words;
use crate::sync::AtomicU64;

/// A word whose address is at hand, so that using it takes no bounds check and no second load.
#[derive(Clone)]
pub(crate) struct Word {
    address: NonNull<AtomicU64>,
    _words: Arc<Words>,
}

// SAFETY: it lends only a shared reference to an atomic, as `Words` does.
unsafe impl Send for Word {}
// SAFETY: as above.
unsafe impl Sync for Word {}

impl Word {
    pub(crate) fn new(words: &Arc<Words>, index: usize) -> Self {
        Self { address: NonNull::from(&words[index]), _words: words.clone() }
    }
}

impl std::ops::Deref for Word {
    type Target = AtomicU64;

    #[inline(always)]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: the word lies in memory that never moves, and that `_words` keeps alive.
        unsafe { self.address.as_ref() }
    }
}
