//! Processor-level helpers: prefetching, streaming stores, and a fence whose whole cost falls on one side.
#![allow(unsafe_code)]

/// Asks for the cache line at `address`. Any address will do: a prefetch never faults.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing that the program can observe, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for the cache line at `offset` past `address`, in a state that can be written.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8, offset: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`. The few x86-64 processors without PREFETCHW treat it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{} + {}]", in(reg) address, in(reg) offset, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, offset);
}

/// Like `copy_from_slice`, but whole cache lines go to memory without being fetched first.
pub(crate) fn copy_streaming(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        assert_eq!(to.len(), from.len());
        let start = (to.as_ptr().addr().wrapping_neg() % 64).min(to.len());
        let end = start + (to.len() - start) / 64 * 64;
        // The partial lines at both ends are fetched while the rest streams.
        prefetch_for_write(to.as_ptr(), 0);
        prefetch_for_write(to.as_ptr(), end);
        let lines =
            to[start..end].as_chunks_mut::<64>().0.iter_mut().zip(from[start..end].as_chunks::<64>().0);
        // SAFETY: each access is 16 bytes inside a line of its slice, the stores are aligned, and
        // SSE2 is part of x86-64. The fence orders them before anything else touches those lines.
        unsafe {
            for (to, from) in lines {
                for at in [0, 16, 32, 48] {
                    _mm_stream_si128(
                        to[at..].as_mut_ptr().cast(),
                        _mm_loadu_si128(from[at..].as_ptr().cast()),
                    );
                }
            }
            _mm_sfence();
        }
        to[..start].copy_from_slice(&from[..start]);
        to[end..].copy_from_slice(&from[end..]);
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}

#[cfg(not(loom))]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes three integers and touches no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether this process may use `membarrier`. Without it a writer pays a fence per commit.
#[cfg(not(loom))]
pub fn has_membarrier() -> bool {
    static REGISTERED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *REGISTERED.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
}

/// One half of an asymmetric fence, for the hot path: it restrains only the compiler. It orders memory
/// against a thread that runs [`heavy_fence`].
#[cfg(not(loom))]
#[inline(always)]
pub(crate) fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// Turns every [`light_fence`] in this process into a full fence. False if the kernel refused.
#[cfg(not(loom))]
pub(crate) fn heavy_fence() -> bool {
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    !has_membarrier() || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

#[cfg(loom)]
pub use model::*;

#[cfg(loom)]
mod model {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::SeqCst;

    use crate::sync::fence;

    /// How `membarrier` behaves in a loom model.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Membarrier {
        /// Both halves are full fences.
        Works,
        /// It was forbidden from the start.
        Absent,
        /// It was forbidden after this process had registered for it.
        Refused,
    }

    thread_local! {
        /// A model sets this. It holds for all of the model's threads, as loom runs them on one real thread.
        pub static MEMBARRIER: Cell<Membarrier> = const { Cell::new(Membarrier::Works) };
    }

    /// Whether the modelled process could register.
    pub fn has_membarrier() -> bool {
        MEMBARRIER.get() != Membarrier::Absent
    }

    pub(crate) fn light_fence() {
        if MEMBARRIER.get() == Membarrier::Works {
            fence(SeqCst);
        }
    }

    pub(crate) fn heavy_fence() -> bool {
        fence(SeqCst);
        MEMBARRIER.get() != Membarrier::Refused
    }
}
