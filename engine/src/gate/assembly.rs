//! Putting together a record that spans buffers: on the heap, or in the node's spill file.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tidegate_transport::record::MAX_OVERHEAD_BYTES;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, Slab};

use crate::node_inner::RecordRules;
use crate::spill::SpillRange;

/// Heap that one gate's unfinished records may take. Past it they spill, whatever their size.
const HEAP_BYTES: usize = 64 << 20;

/// The limits on reassembly, and the heap that all channels of one gate use for it.
pub(super) struct AssemblyBudget {
    rules: Arc<RecordRules>,
    /// Relaxed: only the gate's thread uses it.
    heap_bytes: AtomicUsize,
}

impl AssemblyBudget {
    pub(super) fn new(rules: Arc<RecordRules>) -> Arc<Self> {
        Arc::new(Self { rules, heap_bytes: 0.into() })
    }

    fn is_large(&self, frame_bytes: usize) -> bool {
        frame_bytes > self.rules.spill_threshold_bytes.saturating_add(MAX_OVERHEAD_BYTES)
    }

    fn spill_error(&self, error: &std::io::Error) -> Error {
        Error::os(
            format_args!("spill a large record to {} (see spill_dir)", self.rules.spill_dir.display()),
            error,
        )
    }
}

enum Backing {
    Heap(Slab),
    File(SpillRange),
}

/// An assembly's share of its gate's heap budget. Dropping it gives the share back.
struct HeapUse {
    budget: Arc<AssemblyBudget>,
    size_bytes: usize,
}

impl Drop for HeapUse {
    fn drop(&mut self) {
        self.budget.heap_bytes.fetch_sub(self.size_bytes, Relaxed);
    }
}

pub(super) struct Assembly {
    backing: Backing,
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
        let on_heap = !budget.is_large(frame_bytes)
            && budget.heap_bytes.load(Relaxed) + frame_bytes <= HEAP_BYTES.max(rules.spill_threshold_bytes);
        let (backing, heap_bytes) = if on_heap {
            (Backing::Heap(Slab::on_heap(frame_bytes)), frame_bytes)
        } else {
            let range = rules.spill.reserve(&rules.spill_dir, frame_bytes);
            (Backing::File(range.map_err(|error| budget.spill_error(&error))?), 0)
        };
        budget.heap_bytes.fetch_add(heap_bytes, Relaxed);
        Ok(Self {
            backing,
            missing_bytes: frame_bytes,
            used: HeapUse { budget: budget.clone(), size_bytes: heap_bytes },
        })
    }

    /// Adds a part, which must not be more than is missing.
    pub(super) fn add(&mut self, part: &[u8]) -> Result<()> {
        self.missing_bytes -= part.len();
        match &mut self.backing {
            Backing::Heap(slab) => slab.append(part),
            Backing::File(range) => {
                range.append(part).map_err(|error| self.used.budget.spill_error(&error))?
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Bytes> {
        let (whole, budget) =
            (|slab: Slab| Bytes::from_owner(slab.view(0..slab.capacity())), &self.used.budget);
        let bytes = match self.backing {
            Backing::Heap(slab) => Ok(whole(slab)),
            Backing::File(range) if budget.is_large(range.written_bytes()) => {
                range.map().map(Bytes::from_owner)
            }
            // A small record spilled only because the heap budget was spent. Read it back: the
            // application may keep many such records, and a process has a limit on mappings.
            Backing::File(range) => {
                let mut slab = Slab::on_heap(range.written_bytes());
                range.read(slab.unfilled()).map(|()| {
                    slab.advance(slab.capacity());
                    whole(slab)
                })
            }
        };
        bytes.map_err(|error| budget.spill_error(&error))
    }
}
