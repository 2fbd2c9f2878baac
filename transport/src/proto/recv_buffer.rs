//! Where a connection's bytes land: one large read after another, into slabs.
//!
//! A frame must lie whole in one slab. Reads stop a margin short of the slab's end and then
//! finish the frame in progress, so frames of a usual size are never copied. A byte's offset in
//! its slab equals its offset in the stream, modulo 64, so the sender's padding aligns it here.
//!
//! Only a few connections can each hold a slab between their reads. The others
//! read a header into a private buffer, and then take a part of a shared slab to suit the frame.

use std::ops::Range;

use super::Fault;
use super::credit::USUAL_FRAME_BYTES;
use super::frame::{HEADER_BYTES, Header};
use crate::{Slab, SlabPool};

/// The buffer of a connection that receives no channel, or finds no free slab.
const PRIVATE_BYTES: usize = 32 << 10;
/// While frames are small, a part is this large, so that one read takes many of them.
const BATCH_BYTES: usize = 64 << 10;
/// What a connection without a slab reads at once while that takes four frames. Such tiny ones cost less to
/// copy than a second read does.
const TINY_READ_BYTES: usize = 1024;

/// A connection's receive buffer.
pub struct RecvBuffer {
    slab: Slab,
    /// The private buffer, while `slab` is a part.
    spare: Option<Slab>,
    /// The size of the largest recent frame.
    recent_bytes: usize,
    /// Where the next frame starts.
    parsed: usize,
    /// That frame's header, once it is in and admitted.
    header: Option<Header>,
    /// The bytes of that frame's body that had to move to another slab.
    moved_bytes: usize,
}

impl Default for RecvBuffer {
    fn default() -> Self {
        let slab = Slab::on_heap(PRIVATE_BYTES);
        Self { slab, spare: None, recent_bytes: BATCH_BYTES, parsed: 0, header: None, moved_bytes: 0 }
    }
}

impl RecvBuffer {
    /// Where the next read goes, never empty, and the index of its slab if that is from `pool`.
    pub fn space(&mut self, pool: Option<&mut SlabPool>) -> (&mut [u8], Option<usize>) {
        let (needed, phase) = (self.needed_bytes(), self.parsed % 64);
        let is_reusable = self.slab.index().is_some() || self.slab.capacity() == PRIVATE_BYTES;
        if self.pending_bytes() == 0 && is_reusable && self.slab.rewind() {
            self.slab.advance(phase);
            self.parsed = phase;
        }
        let end = match pool.filter(|pool| phase + needed <= pool.slab_bytes()) {
            Some(pool) if !pool.has_whole_slab_for(&self.slab) => self.place_among_many(pool),
            pool => self.place_alone(pool.and_then(|pool| pool.has_free_slab().then_some(pool))),
        };
        let (len, index) = (end.min(self.slab.capacity()) - self.slab.filled().len(), self.slab.index());
        (&mut self.slab.unfilled()[..len], index)
    }

    /// Finds room for the next frame in a slab of the connection's own. Returns where the read ends.
    fn place_alone(&mut self, pool: Option<&mut SlabPool>) -> usize {
        let could_have_slab =
            pool.is_some() && self.slab.index().is_none() && self.needed_bytes() < PRIVATE_BYTES;
        let is_misplaced = could_have_slab || self.slab.is_part();
        if self.has_run_out() || (is_misplaced && self.pending_bytes() <= HEADER_BYTES) {
            self.move_to(pool.and_then(SlabPool::take));
        }
        self.end_of_long_read()
    }

    /// The same for a connection that holds a part of a slab only while it reads a frame's body.
    fn place_among_many(&mut self, pool: &mut SlabPool) -> usize {
        let is_tiny = self.recent_bytes <= TINY_READ_BYTES / 4;
        if self.header.is_none() {
            if self.slab.is_part() || self.has_run_out() {
                self.move_to(None);
            }
            return self.parsed + if is_tiny { TINY_READ_BYTES } else { HEADER_BYTES };
        }
        if self.has_run_out() || (!self.slab.is_part() && self.pending_bytes() <= TINY_READ_BYTES) {
            let least_bytes = if self.recent_bytes > BATCH_BYTES / 4 { 0 } else { BATCH_BYTES };
            let len = (self.parsed % 64 + self.needed_bytes() + HEADER_BYTES).max(least_bytes);
            let part = pool.take_part(len.min(pool.slab_bytes()));
            if part.is_some() || self.has_run_out() {
                self.move_to(part);
            }
        }
        self.end_of_long_read()
    }

    /// The size of the next frame, as far as that is known.
    fn needed_bytes(&self) -> usize {
        self.header.map_or(HEADER_BYTES, |header| header.frame_bytes())
    }

    /// What has been read of that frame.
    fn pending_bytes(&self) -> usize {
        self.slab.filled().len() - self.parsed
    }

    /// The next frame does not fit, or it starts in the margin and is still cheap to move.
    fn has_run_out(&self) -> bool {
        self.parsed + self.needed_bytes() > self.slab.capacity()
            || (self.pending_bytes() <= HEADER_BYTES && self.parsed >= self.soft_end())
    }

    fn end_of_long_read(&self) -> usize {
        self.soft_end().max(self.parsed + self.needed_bytes() + HEADER_BYTES)
    }

    /// Goes on in `next`, or else on the heap.
    fn move_to(&mut self, next: Option<Slab>) {
        let phase = self.parsed % 64;
        let len = PRIVATE_BYTES.max(phase + self.needed_bytes());
        let mut next = next
            .or_else(|| self.spare.take_if(|spare| len == spare.capacity() && spare.rewind()))
            .unwrap_or_else(|| Slab::on_heap(len));
        next.advance(phase);
        next.append(&self.slab.filled()[self.parsed..]);
        self.moved_bytes += self.pending_bytes().saturating_sub(HEADER_BYTES);
        self.parsed = phase;
        let old = std::mem::replace(&mut self.slab, next);
        let was_private = old.index().is_none() && old.capacity() == PRIVATE_BYTES;
        self.spare = was_private.then_some(old).or(self.spare.take()).filter(|_| self.slab.is_part());
    }

    /// Counts `len` bytes that were read into [`RecvBuffer::space`].
    pub fn filled(&mut self, len: usize) {
        self.slab.advance(len);
    }

    fn soft_end(&self) -> usize {
        self.slab.capacity() - (USUAL_FRAME_BYTES as usize).min(self.slab.capacity() / 4)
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
                self.recent_bytes = header.frame_bytes().max(self.recent_bytes - self.recent_bytes / 8);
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
