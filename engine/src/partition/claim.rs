//! A record that is filled where its consumer will read it.

use std::fmt;
use std::ops::{Deref, DerefMut};

use tidegate_transport::record::stride;

/// Room for one record, in the pool. Fill it, then [`commit`](Claim::commit). Dropping it aborts.
///
/// It starts out holding whatever was in the pool before.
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
    pub(super) frame: tidegate_shm::Claim<'p>,
    pub(super) alignment: usize,
    pub(super) len: usize,
}

impl Claim<'_> {
    /// Shortens the record to `len` bytes. A larger `len` changes nothing.
    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Writes the record.
    #[inline(always)]
    pub fn commit(mut self) {
        self.frame.bytes()[..4].copy_from_slice(&(self.len as u32).to_le_bytes());
        self.frame.commit(stride(self.len, self.alignment));
    }
}

impl Deref for Claim<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.frame.as_slice()[self.alignment..][..self.len]
    }
}

impl DerefMut for Claim<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.frame.bytes()[self.alignment..][..self.len]
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("len", &self.len).finish_non_exhaustive()
    }
}
