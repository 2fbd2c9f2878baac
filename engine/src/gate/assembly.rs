//! Putting together a record that spans buffers: on the heap, or in an unlinked file.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tidegate_shm::{Slab, check_file_bytes};
use tidegate_transport::record::MAX_OVERHEAD_BYTES;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use super::spill::map_file;
use crate::node_inner::RecordRules;

/// Heap that one gate's unfinished records may take. Past it they spill, whatever their size.
const HEAP_BYTES: usize = 64 << 20;

/// What the channels of one gate share for this.
pub(super) struct AssemblyBudget {
    rules: Arc<RecordRules>,
    /// Relaxed: only the gate's thread uses it.
    heap_bytes: AtomicUsize,
}

impl AssemblyBudget {
    pub(super) fn new(rules: Arc<RecordRules>) -> Arc<Self> {
        Arc::new(Self { rules, heap_bytes: 0.into() })
    }

    fn spill_error(&self, error: &std::io::Error) -> Error {
        Error::os(
            format_args!("spill a large record to {} (see spill_dir)", self.rules.spill_dir.display()),
            error,
        )
    }
}

enum Store {
    Heap(Slab),
    File(File),
}

/// The heap that an assembly is counted with.
struct HeapUse(Arc<AssemblyBudget>, usize);

impl Drop for HeapUse {
    fn drop(&mut self) {
        self.0.heap_bytes.fetch_sub(self.1, Relaxed);
    }
}

pub(super) struct Assembly {
    store: Store,
    pub(super) missing_bytes: usize,
    used: HeapUse,
}

impl Assembly {
    /// Starts on a record of `frame_bytes`.
    pub(super) fn new(budget: &Arc<AssemblyBudget>, frame_bytes: usize) -> Result<Self> {
        let rules = &budget.rules;
        if frame_bytes > rules.max_bytes + MAX_OVERHEAD_BYTES {
            let message = format!(
                "a record of about {frame_bytes} bytes is over this node's limit of {}; raise max_record_bytes",
                rules.max_bytes
            );
            return Err(Error::new(ErrorKind::RecordTooLarge, message));
        }
        let on_heap = frame_bytes <= rules.spill_threshold_bytes.saturating_add(MAX_OVERHEAD_BYTES)
            && budget.heap_bytes.load(Relaxed) + frame_bytes <= HEAP_BYTES.max(rules.spill_threshold_bytes);
        let (store, heap_bytes) = if on_heap {
            (Store::Heap(Slab::on_heap(frame_bytes)), frame_bytes)
        } else {
            let file = check_file_bytes(frame_bytes).and_then(|()| tempfile::tempfile_in(&rules.spill_dir));
            (Store::File(file.map_err(|error| budget.spill_error(&error))?), 0)
        };
        budget.heap_bytes.fetch_add(heap_bytes, Relaxed);
        Ok(Self { store, missing_bytes: frame_bytes, used: HeapUse(budget.clone(), heap_bytes) })
    }

    /// Adds a part, which must not be more than is missing.
    pub(super) fn add(&mut self, part: &[u8]) -> Result<()> {
        self.missing_bytes -= part.len();
        match &mut self.store {
            Store::Heap(slab) => slab.append(part),
            // Written, not mapped, so that a full disk is an error and not a SIGBUS.
            Store::File(file) => file.write_all(part).map_err(|error| self.used.0.spill_error(&error))?,
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Bytes> {
        match self.store {
            Store::Heap(slab) => Ok(Bytes::from_owner(slab.view(0..slab.capacity()))),
            Store::File(file) => {
                map_file(file).map(Bytes::from_owner).map_err(|error| self.used.0.spill_error(&error))
            }
        }
    }
}
