//! Frames on their way to the socket. Headers are kept here. Data stays in the pool, where the kernel
//! reads it.
//!
//! A byte is first *queued*, then *written*, and then *reusable*. The last two differ for a send without
//! a copy, where the kernel goes on reading the pool after the write has returned.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::{Deref, Range};

use smallvec::SmallVec;
use tidegate_shm::Extent;

use super::compression::Packer;
use super::frame::{HEADER_BYTES, Header, Kind};
use super::repeats::SentBodies;
use crate::channel::{ChannelId, Receipt};

const MAX_SLICES: usize = 256;

/// The parts of one vectored write. They always fit inline, where unused room costs nothing to set up.
#[derive(Default)]
pub struct Slices<'a> {
    all: SmallVec<[IoSlice<'a>; MAX_SLICES]>,
    in_pool: SmallVec<[bool; MAX_SLICES]>,
}

impl<'a> Slices<'a> {
    /// Whether the slice at `index` stays as it is until it is reusable. The others may move once written.
    pub fn is_in_pool(&self, index: usize) -> bool {
        self.in_pool[index]
    }

    /// Adds `bytes`, unless it is empty.
    fn push(&mut self, bytes: &'a [u8], in_pool: bool) {
        if !bytes.is_empty() {
            self.all.push(IoSlice::new(bytes));
            self.in_pool.push(in_pool);
        }
    }
}

impl<'a> Deref for Slices<'a> {
    type Target = [IoSlice<'a>];

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

/// The body of a data frame: some or all of a chunk.
pub(super) struct Body {
    pub(super) channel: ChannelId,
    pub(super) extent: Extent,
    /// What is not written yet.
    pub(super) range: Range<usize>,
    /// Nothing of the chunk follows it.
    pub(super) ends_chunk: bool,
}

#[derive(Default)]
pub(super) struct SendQueue {
    /// Headers, and the bodies of all frames but data frames.
    own: Vec<u8>,
    /// The start of what is unwritten in `own`.
    own_written: usize,
    /// Each body follows the bytes of `own` up to its offset.
    bodies: VecDeque<(usize, Body)>,
    /// Bodies that are written and not reusable yet, each with the stream's length at its end.
    lent: VecDeque<(u64, Body)>,
    /// Each is dropped once the stream is written up to its length.
    receipts: VecDeque<(u64, Receipt)>,
    /// The stream's length, up to what is queued, written and reusable.
    queued_bytes: u64,
    written_bytes: u64,
    reusable_bytes: u64,
    /// The bodies of all data frames so far, counted unpacked.
    pub(super) payload_bytes: u64,
    /// The link is faster than the compressor.
    pub(super) skips_packing: bool,
    /// What the peer retains, once it has received all that is queued.
    pub(super) sent: SentBodies,
    scratch: Vec<u8>,
}

impl SendQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.unsent_bytes() == 0
    }

    pub(super) fn is_full(&self, batch_bytes: usize) -> bool {
        self.unsent_bytes() >= batch_bytes || self.bodies.len() * 2 + 2 >= MAX_SLICES
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        (self.queued_bytes - self.written_bytes) as usize
    }

    fn push_header(&mut self, kind: Kind, channel: ChannelId, pad: usize, len: usize) {
        let header = Header { kind, channel, pad: pad as u8, len: len as u32 };
        self.own.extend_from_slice(&header.encode());
        self.own.resize(self.own.len() + pad, 0);
        self.queued_bytes += header.frame_bytes() as u64;
    }

    /// Adds a frame whose body, if any, is copied.
    pub(super) fn push(&mut self, kind: Kind, channel: ChannelId, body: &[u8]) {
        self.push_header(kind, channel, 0, body.len());
        self.own.extend_from_slice(body);
    }

    /// Holds `receipt` until all that is queued now is written.
    pub(super) fn push_receipt(&mut self, receipt: Receipt) {
        self.receipts.push_back((self.queued_bytes, receipt));
    }

    pub(super) fn drop_written_receipts(&mut self) {
        while self.receipts.pop_front_if(|(end, _)| *end <= self.written_bytes).is_some() {}
    }

    /// Adds a data frame, padded so that its body starts at a multiple of `alignment` in the stream.
    pub(super) fn push_data(&mut self, kind: Kind, alignment: usize, body: Body) {
        let pad = (self.queued_bytes as usize).wrapping_add(HEADER_BYTES).wrapping_neg() % alignment;
        self.push_header(kind, body.channel, pad, body.range.len());
        self.payload_bytes += body.range.len() as u64;
        self.bodies.push_back((self.own.len(), body));
    }

    /// Adds a packed data frame for `bytes`, if `packer` finds that worth it.
    pub(super) fn push_packed(
        &mut self,
        kind: Kind,
        channel: ChannelId,
        bytes: &[u8],
        packer: &mut Packer,
    ) -> bool {
        let mut scratch = std::mem::take(&mut self.scratch);
        let body = if self.skips_packing { None } else { packer.pack(bytes, &mut scratch) };
        let packed = body.inspect(|body| self.push(kind, channel, body)).is_some();
        self.payload_bytes += if packed { bytes.len() as u64 } else { 0 };
        self.scratch = scratch;
        packed
    }

    /// Adds what is not written yet to `slices`.
    pub(super) fn gather<'a>(&'a self, slices: &mut Slices<'a>, bytes: impl Fn(&'a Body) -> &'a [u8]) {
        let mut start = self.own_written;
        for (end, body) in &self.bodies {
            slices.push(&self.own[start..*end], false);
            slices.push(bytes(body), true);
            start = *end;
        }
        slices.push(&self.own[start..], false);
    }

    /// Counts `len` more bytes as written.
    pub(super) fn on_written(&mut self, mut len: usize) {
        assert!(len <= self.unsent_bytes());
        self.written_bytes += len as u64;
        while let Some((end, body)) = self.bodies.front_mut() {
            let own = len.min(*end - self.own_written);
            let borrowed = (len - own).min(body.range.len());
            self.own_written += own;
            body.range.start += borrowed;
            len -= own + borrowed;
            if !body.range.is_empty() {
                break;
            }
            self.lent
                .extend(self.bodies.pop_front().map(|(_, body)| (self.written_bytes - len as u64, body)));
        }
        self.own_written += len;
        // Compact at half, and not only when empty: a slow peer may keep the queue from ever being that.
        if self.own_written * 2 >= self.own.len() {
            self.bodies.iter_mut().for_each(|(end, _)| *end -= self.own_written);
            self.own.drain(..std::mem::take(&mut self.own_written));
        }
    }

    /// Counts `len` more of the written bytes as reusable, and hands over each body that now is, whole.
    pub(super) fn on_reusable(&mut self, len: usize, mut release: impl FnMut(Body)) {
        self.reusable_bytes += len as u64;
        assert!(self.reusable_bytes <= self.written_bytes);
        while let Some((_, body)) = self.lent.pop_front_if(|(end, _)| *end <= self.reusable_bytes) {
            release(body);
        }
    }
}
