//! Putting together a record that spans buffers: on the heap, or in the node's spill file.

use std::sync::Arc;

use bytes::Bytes;
use tidegate_shm::{Lender, Loan};
use tidegate_transport::record::MAX_OVERHEAD_BYTES;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, Slab};

use crate::node_inner::RecordRules;
use crate::spill::SpillRange;

/// Heap that one gate's unfinished records may take. Past it they spill, whatever their size.
const HEAP_BYTES: usize = 64 << 20;

/// The limits on reassembly, and the heap that all channels of one gate use for it.
pub(super) struct AssemblyBudget {
    rules: Arc<RecordRules>,
    heap: Arc<Lender>,
}

impl AssemblyBudget {
    pub(super) fn new(rules: Arc<RecordRules>) -> Arc<Self> {
        Arc::new(Self { heap: Lender::new(HEAP_BYTES.max(rules.spill_threshold_bytes)), rules })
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
    Heap(Slab, #[expect(dead_code, reason = "it is only held")] Loan),
    File(SpillRange),
}

pub(super) struct Assembly {
    backing: Backing,
    pub(super) missing_bytes: usize,
    budget: Arc<AssemblyBudget>,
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
        let loan = (!budget.is_large(frame_bytes)).then(|| budget.heap.reserve(frame_bytes, 0));
        let backing = match loan {
            Some(Ok(loan)) => Backing::Heap(Slab::on_heap(frame_bytes), loan),
            _ => {
                let range = rules.spill.reserve(&rules.spill_dir, frame_bytes);
                Backing::File(range.map_err(|error| budget.spill_error(&error))?)
            }
        };
        Ok(Self { backing, missing_bytes: frame_bytes, budget: budget.clone() })
    }

    /// Adds a part, which must not be more than is missing.
    pub(super) fn add(&mut self, part: &[u8]) -> Result<()> {
        self.missing_bytes -= part.len();
        match &mut self.backing {
            Backing::Heap(slab, _) => slab.append(part),
            Backing::File(range) => range.append(part).map_err(|error| self.budget.spill_error(&error))?,
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Bytes> {
        let (whole, budget) = (|slab: Slab| Bytes::from_owner(slab.view(0..slab.capacity())), &self.budget);
        let bytes = match self.backing {
            Backing::Heap(slab, _) => Ok(whole(slab)),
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
