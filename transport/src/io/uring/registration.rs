//! Which receive slabs are registered with the kernel.
//!
//! Registering commits and locks a slab's pages. So a slab is registered once a stream is read into it, as
//! far as the locked-memory limit allows.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{Resource, getrlimit};
use tokio_uring::buf::fixed::FixedBufRegistry;
use tokio_uring::buf::{IoBuf, IoBufMut};

use crate::{NodeState, SlabPool};

/// After the first slab, at most this fraction of what streams have brought is registered. Committing a page
/// costs many times as much as reading into it, and many connections reach many slabs at once.
const STREAMED_DIVISOR: usize = 32;

/// A slab's address, for the registry alone, which never reads or writes it.
struct Registered(*mut u8, usize);

// SAFETY: the slab does not move, and the I/O loop, which maps it, outlives the registry.
unsafe impl IoBuf for Registered {
    fn stable_ptr(&self) -> *const u8 {
        self.0
    }

    fn bytes_init(&self) -> usize {
        0
    }

    fn bytes_total(&self) -> usize {
        self.1
    }
}

// SAFETY: as above.
unsafe impl IoBufMut for Registered {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.0
    }

    unsafe fn set_init(&mut self, _: usize) {}
}

/// Its methods must run inside the runtime, with no read in flight.
pub(super) struct Registration {
    node: Arc<NodeState>,
    /// The registry and its size.
    registered: Option<(FixedBufRegistry<Registered>, u64)>,
    /// The slabs with a lower index than this are registered.
    count: usize,
    /// The locked-memory limit allows no more, or no more slabs keep their pages.
    is_at_limit: bool,
    /// What has been read through the ring.
    pub(super) streamed_bytes: usize,
}

impl Registration {
    pub(super) fn new(node: Arc<NodeState>) -> Self {
        Self { node, registered: None, count: 0, is_at_limit: false, streamed_bytes: 0 }
    }

    pub(super) fn covers(&self, index: usize) -> bool {
        index < self.count
    }

    /// Registers the slabs up to `index`, if it may. tokio-uring can only replace them all.
    pub(super) fn extend_to(&mut self, index: usize, slabs: &mut SlabPool) -> io::Result<()> {
        let index = index.min(self.streamed_bytes / STREAMED_DIVISOR / slabs.slab_bytes());
        if self.covers(index) || self.is_at_limit {
            return Ok(());
        }
        self.clear()?;
        let limit =
            getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(bytes, _)| bytes) as usize / slabs.slab_bytes();
        // A user's rings share the limit, so a quarter stays. Only a process that is exempt gets beyond it.
        let share = limit - limit / 4;
        let wanted = slabs.make_lasting(if index < share { index } else { index.max(limit) } + 1);
        for count in (wanted > limit).then_some(wanted).into_iter().chain((1..=wanted.min(share)).rev()) {
            let addresses = (0..count).map(|index| Registered(slabs.address(index), slabs.slab_bytes()));
            let (registry, bytes) = (FixedBufRegistry::new(addresses), (count * slabs.slab_bytes()) as u64);
            if registry.register().is_ok() {
                self.node.counters.registered_bytes.fetch_add(bytes, Relaxed);
                (self.registered, self.count) = (Some((registry, bytes)), count);
                break;
            }
        }
        self.is_at_limit = !self.covers(index);
        if self.count < wanted {
            log!(INFO, "the locked-memory limit allows {} registered buffers", self.count);
        }
        Ok(())
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.count = 0;
        let Some((registry, bytes)) = self.registered.take() else { return Ok(()) };
        self.node.counters.registered_bytes.fetch_sub(bytes, Relaxed);
        registry.unregister()
    }
}
