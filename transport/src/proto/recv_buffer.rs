//! Where a connection's bytes land: one large read after another, into slabs.
//!
//! A frame must lie whole in one slab. Reads stop a margin short of the slab's end and then
//! finish the frame in progress, so frames up to the margin are never copied. A byte's offset in
//! its slab equals its offset in the stream, modulo 64, so the sender's padding aligns it here.

use std::ops::Range;

use tidegate_shm::{Slab, SlabPool};

use super::Fault;
use super::frame::{HEADER_BYTES, Header};

/// The buffer of a connection that receives no channel, or finds no free slab.
const PRIVATE_BYTES: usize = 32 << 10;
/// Covers a frame with the largest buffer of a pool.
const MARGIN_BYTES: usize = 130 << 10;

/// A connection's receive buffer. It stays with the driver, which may lend it to the kernel.
pub struct RecvBuffer {
    slab: Slab,
    /// Where the next frame starts.
    parsed: usize,
    /// That frame's header, once it is in and admitted.
    header: Option<Header>,
    /// The bytes of that frame's body that had to move to another slab.
    moved_bytes: usize,
}

impl Default for RecvBuffer {
    fn default() -> Self {
        Self { slab: Slab::on_heap(PRIVATE_BYTES), parsed: 0, header: None, moved_bytes: 0 }
    }
}

impl RecvBuffer {
    /// Where the next read goes, never empty, and the index of its slab if that is from `pool`.
    pub fn space(&mut self, mut pool: Option<&mut SlabPool>) -> (&mut [u8], Option<usize>) {
        let needed = self.header.map_or(HEADER_BYTES, |header| header.frame_bytes());
        let pending = self.slab.filled().len() - self.parsed;
        let phase = self.parsed % 64;
        if pending == 0
            && (self.slab.index().is_some() || self.slab.capacity() == PRIVATE_BYTES)
            && self.slab.rewind()
        {
            self.slab.advance(phase);
            self.parsed = phase;
        }
        pool = pool.filter(|pool| pool.free_slabs() > 0 && phase + needed <= pool.slab_bytes());
        let cheap_to_move = pending <= HEADER_BYTES;
        let misplaced = self.parsed >= self.soft_end()
            || (self.slab.index().is_none() && pool.is_some() && needed < PRIVATE_BYTES);
        if self.parsed + needed > self.slab.capacity() || (cheap_to_move && misplaced) {
            let mut next = pool
                .and_then(SlabPool::take)
                .unwrap_or_else(|| Slab::on_heap(PRIVATE_BYTES.max(phase + needed)));
            next.advance(phase);
            next.append(&self.slab.filled()[self.parsed..]);
            self.moved_bytes += pending.saturating_sub(HEADER_BYTES);
            (self.slab, self.parsed) = (next, phase);
        }
        let end = self.soft_end().max(self.parsed + needed + HEADER_BYTES).min(self.slab.capacity());
        let (len, index) = (end - self.slab.filled().len(), self.slab.index());
        (&mut self.slab.unfilled()[..len], index)
    }

    /// Counts `len` bytes that were read into [`RecvBuffer::space`].
    pub fn filled(&mut self, len: usize) {
        self.slab.advance(len);
    }

    fn soft_end(&self) -> usize {
        self.slab.capacity() - MARGIN_BYTES.min(self.slab.capacity() / 4)
    }

    /// The next whole frame, the place of its body in [`RecvBuffer::slab`], and the bytes of it that
    /// were copied. `admit` sees each header once, as soon as it is in.
    pub(super) fn next_frame(
        &mut self,
        admit: impl FnOnce(&Header) -> Result<(), Fault>,
    ) -> Result<Option<(Header, Range<usize>, usize)>, Fault> {
        let pending = &self.slab.filled()[self.parsed..];
        let header = match (self.header, pending.first_chunk()) {
            (Some(header), _) => header,
            (None, None) => return Ok(None),
            (None, Some(bytes)) => {
                let header = Header::decode(bytes)?;
                admit(&header)?;
                *self.header.insert(header)
            }
        };
        if pending.len() < header.frame_bytes() {
            return Ok(None);
        }
        self.header = None;
        self.parsed += header.frame_bytes();
        Ok(Some((
            header,
            self.parsed - header.len as usize..self.parsed,
            std::mem::take(&mut self.moved_bytes),
        )))
    }

    pub(super) fn slab(&self) -> &Slab {
        &self.slab
    }
}
