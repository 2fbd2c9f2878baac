//! A record that is filled where its consumer will read it.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;

use tidegate_transport::record::{DEFAULT_ALIGNMENT, stride};

use super::record::start_frame;

/// Room for one record, in the pool. Fill it, then [`commit`](Claim::commit). Dropping it aborts.
///
/// It starts out holding zeros or earlier bytes of the same subpartition, never those of another.
///
/// ```
/// # let node = tidegate::Node::builder().start()?;
/// # let mut partition = node.partition("numbers").open()?;
/// let mut claim = partition.reserve(0, 8)?;
/// claim.copy_from_slice(&42u64.to_le_bytes());
/// claim.commit();
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "a claim that is not committed is aborted"]
pub struct Claim<'p> {
    frame: tidegate_shm::Claim<'p>,
    alignment: usize,
}

// A shared reference only reads, so a panic cannot leave the claim or its writer half changed.
impl<'p> RefUnwindSafe for Claim<'p> {}

impl<'p> Claim<'p> {
    /// Frames `len` bytes of payload in `frame`, which is their stride long at the default alignment.
    #[inline(always)]
    pub(super) fn new(mut frame: tidegate_shm::Claim<'p>, len: usize) -> Self {
        let (bytes, header) = (frame.bytes(), (len as u32).to_le_bytes());
        match len % DEFAULT_ALIGNMENT {
            0 => bytes[..4].copy_from_slice(&header),
            _ => start_frame(bytes, header, DEFAULT_ALIGNMENT),
        }
        frame.show(DEFAULT_ALIGNMENT..DEFAULT_ALIGNMENT + len);
        Self { frame, alignment: DEFAULT_ALIGNMENT }
    }

    /// The same at any alignment.
    #[inline]
    pub(super) fn aligned(mut frame: tidegate_shm::Claim<'p>, alignment: usize, len: usize) -> Self {
        start_frame(frame.bytes(), (len as u32).to_le_bytes(), alignment);
        frame.show(alignment..alignment + len);
        Self { frame, alignment }
    }

    /// Shortens the record to `len` bytes. A larger `len` changes nothing.
    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        if len < self.len() {
            self.frame.shorten(stride(len, self.alignment));
            let (frame, end) = (self.frame.bytes(), self.alignment + len);
            frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
            frame[end..].fill(0);
            self.frame.show(self.alignment..end);
        }
    }

    /// Writes the record.
    #[inline(always)]
    pub fn commit(self) {
        self.frame.commit();
    }

    /// Whether [`detach`](Self::detach) would succeed. It does not while an earlier claim of the
    /// partition is detached, or if this one lies in the memory that guarantees the partition's progress.
    pub fn can_detach(&self) -> bool {
        self.frame.can_detach()
    }

    /// Aborts the record, but keeps its bytes where they are and out of the partition's use.
    ///
    /// It serves bindings that lend a claim to code from which they cannot take it back. Ask
    /// [`can_detach`](Self::can_detach) before lending: if that says no, this only aborts.
    pub fn detach(self) -> Option<DetachedClaim> {
        self.frame.detach().map(DetachedClaim)
    }
}

/// The bytes of a [detached](Claim::detach) claim, which no consumer gets.
///
/// It holds one buffer of the pool, may be dropped on any thread, and outlives the partition and the node.
pub struct DetachedClaim(tidegate_shm::DetachedClaim);

impl Deref for DetachedClaim {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_slice()
    }
}

impl fmt::Debug for DetachedClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachedClaim").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Deref for Claim<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.frame.as_slice()
    }
}

impl DerefMut for Claim<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.frame.bytes()
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("len", &self.len()).finish_non_exhaustive()
    }
}
