//! The writer's hot path: taking bytes of an open slice, and committing them.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::cpu::{light_fence, prefetch_for_write};
use crate::ring::Cursor;
use crate::source::{ARMED, Lane};
use crate::{Target, Writer};

const PREFETCH_BYTES: usize = 512;

/// Bytes of the pool that no reader can see yet. Dropping the claim gives them back.
pub struct Claim<'w> {
    pub(crate) writer: &'w mut Writer,
    pub(crate) target: Target,
    /// The first uncommitted byte of the target's open slice, which has `len` more.
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    /// The slice was opened for this claim alone.
    pub(crate) seal: bool,
}

// SAFETY: `start` points into the writer's mapping, which moves between threads with the writer.
unsafe impl Send for Claim<'_> {}

impl Writer {
    /// Where `len` bytes would go in the target's open slice, if they fit.
    #[inline(always)]
    fn place(&self, target: Target, len: usize) -> Option<*mut u8> {
        let (base, used, limit) = match target {
            Target::Lane(lane) => {
                let lane = self.lanes.get(lane)?;
                // Relaxed, all: only this thread stores them.
                (lane.base.load(Relaxed), Cursor(lane.cursor.load(Relaxed)).len(), lane.limit.load(Relaxed))
            }
            Target::All => self.broadcast_slice(),
        };
        (len > 0 && len <= Cursor::MAX_LEN && used + len <= limit).then(|| base.wrapping_add(used))
    }

    /// Whether [`Writer::claim_open`] would succeed.
    #[inline(always)]
    pub fn fits(&self, target: Target, len: usize) -> bool {
        self.place(target, len).is_some()
    }

    /// Claims `len` bytes of the target's open slice, if they fit. No fence, lock or syscall.
    #[inline(always)]
    pub fn claim_open(&mut self, target: Target, len: usize) -> Option<Claim<'_>> {
        let start = self.place(target, len)?;
        prefetch_for_write(start.wrapping_add(PREFETCH_BYTES));
        Some(Claim { writer: self, target, start, len, seal: false })
    }

    #[inline(always)]
    fn advance(&self, index: usize, lane: &Lane, by: u64) {
        // Release: the timer's load in `Source::catch_up`.
        lane.cursor.store(lane.cursor.load(Relaxed) + by, Release);
        // Partner: the heavy fence in `Source::flush_armed`.
        light_fence();
        if lane.armed.load(Relaxed) != ARMED {
            self.source.arm(index);
        }
    }
}

impl Claim<'_> {
    /// The claimed bytes. They hold whatever was there before.
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in the open slice of a block that the writer holds, and past the
        // committed cursor, so no reader looks at it. The claim borrows the only writer.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// The claimed bytes, to read.
    #[inline(always)]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Commits the first `len` bytes as one record, of at least 4 bytes.
    #[inline(always)]
    pub fn commit(self, len: usize) {
        // The least length keeps a slice's count inside its field of the cursor.
        assert!(len >= 4 && len <= self.len);
        let by = Cursor::ONE_RECORD + len as u64;
        let writer = self.writer;
        match self.target {
            _ if self.seal => writer.seal_with(self.target, by, 0),
            Target::Lane(lane) => writer.advance(lane, &writer.lanes[lane], by),
            Target::All => {
                writer.broadcast_used += len;
                writer.audience.iter().for_each(|&lane| writer.advance(lane, &writer.lanes[lane], by));
            }
        }
    }

    /// Commits a claim from [`Writer::claim_part`], whole, as part of a record with
    /// `remaining` bytes still to come.
    pub fn commit_part(self, remaining: u32) {
        assert!(self.seal);
        let records = if remaining == 0 { Cursor::ONE_RECORD } else { 0 };
        self.writer.seal_with(self.target, records + self.len as u64, remaining);
    }
}
