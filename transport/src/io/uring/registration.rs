//! Which receive slabs are registered with the kernel.
//!
//! Registering commits and locks a slab's pages. So it starts with the few slabs that one connection
//! needs, and more follow once reads go to them, as far as the locked-memory limit allows.
#![allow(unsafe_code)]

use std::io;

use nix::sys::resource::{Resource, getrlimit};
use tokio_uring::buf::fixed::FixedBufRegistry;
use tokio_uring::buf::{IoBuf, IoBufMut};

use crate::SlabPool;

/// What is registered at first, and added at a time. It leaves room for the rings under the common limit of 8 MiB.
const STEP_BYTES: usize = 6 << 20;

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

#[derive(Default)]
pub(super) struct Registration {
    registry: Option<FixedBufRegistry<Registered>>,
    /// The slabs with a lower index than this are registered.
    count: usize,
    /// The highest index that a read has gone to.
    highest_index: usize,
    /// The locked-memory limit allows no more, or no more slabs keep their pages.
    is_at_limit: bool,
}

impl Registration {
    /// Whether a read into this slab may be a fixed one. None is while the registration waits to grow.
    pub(super) fn admits(&mut self, index: usize) -> bool {
        self.highest_index = self.highest_index.max(index);
        index < self.count && !self.wants_to_grow()
    }

    pub(super) fn wants_to_grow(&self) -> bool {
        self.highest_index >= self.count && !self.is_at_limit
    }

    /// Registers anew, and returns the bytes. No fixed read may be in flight, as some kernels would wait for it.
    pub(super) fn grow(&mut self, slabs: &mut SlabPool) -> io::Result<usize> {
        self.clear()?;
        let step = STEP_BYTES / slabs.slab_bytes();
        let wanted = slabs.make_lasting((self.highest_index + 1).next_multiple_of(step));
        let limit =
            getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(bytes, _)| bytes) as usize / slabs.slab_bytes();
        // All of a user's processes share the limit, so half stays. Only one that is exempt gets beyond it.
        let beyond = (wanted > limit).then_some(wanted);
        for count in beyond.into_iter().chain((1..=wanted.min(step.max(limit / 2))).rev()) {
            let addresses = (0..count).map(|index| Registered(slabs.address(index), slabs.slab_bytes()));
            let registry = FixedBufRegistry::new(addresses);
            if registry.register().is_ok() {
                (self.registry, self.count) = (Some(registry), count);
                break;
            }
        }
        self.is_at_limit = self.count < wanted || self.count <= self.highest_index;
        if self.count < wanted.min(step) {
            log!(INFO, "the locked-memory limit allows {} of {wanted} registered buffers", self.count);
        }
        Ok(self.count * slabs.slab_bytes())
    }

    /// Gives the locked memory back. The kernel would do so only some time after the ring has closed.
    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.count = 0;
        self.registry.take().map_or(Ok(()), |registry| registry.unregister())
    }
}
