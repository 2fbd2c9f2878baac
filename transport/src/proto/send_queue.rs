//! One batch of frames on its way to the socket. Headers are kept here. Data stays in the pool,
//! where the kernel reads it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use tidegate_shm::Chunk;

use super::frame::{HEADER_BYTES, Header, Kind};
use crate::proto::message::ChannelId;

pub(super) const MAX_SLICES: usize = 256;

/// Some or all of a chunk of a ring.
pub(super) struct Body {
    pub(super) channel: ChannelId,
    pub(super) chunk: Chunk,
    pub(super) range: Range<usize>,
}

#[derive(Default)]
pub(super) struct SendQueue {
    own: Vec<u8>,
    /// The start of what is unsent in `own`.
    own_sent: usize,
    /// Each body follows the bytes of `own` up to its offset.
    bodies: VecDeque<(usize, Body)>,
    unsent_bytes: usize,
    /// The stream's length, modulo 64, after this batch.
    phase: usize,
}

impl SendQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.unsent_bytes == 0
    }

    pub(super) fn is_full(&self, batch_bytes: usize) -> bool {
        self.unsent_bytes >= batch_bytes || self.bodies.len() * 2 + 2 >= MAX_SLICES
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    fn push_header(&mut self, kind: Kind, channel: ChannelId, pad: usize, len: usize) {
        let header = Header { kind, channel, pad: pad as u8, len: len as u32 };
        self.own.extend_from_slice(&header.encode());
        self.own.resize(self.own.len() + pad, 0);
        self.unsent_bytes += header.frame_bytes();
        self.phase = (self.phase + header.frame_bytes()) % 64;
    }

    /// Adds a frame whose body, if any, is copied.
    pub(super) fn push(&mut self, kind: Kind, channel: ChannelId, body: &[u8]) {
        self.push_header(kind, channel, 0, body.len());
        self.own.extend_from_slice(body);
    }

    pub(super) fn push_data(&mut self, kind: Kind, alignment: usize, body: Body) {
        let pad = (self.phase + HEADER_BYTES).wrapping_neg() % alignment;
        self.push_header(kind, body.channel, pad, body.range.len());
        self.bodies.push_back((self.own.len(), body));
    }

    /// Fills `slices` with what is unsent, and returns how many it took.
    pub(super) fn gather<'a>(
        &'a self,
        slices: &mut [IoSlice<'a>; MAX_SLICES],
        bytes: impl Fn(&Body) -> &'a [u8],
    ) -> usize {
        let (mut count, mut start) = (0, self.own_sent);
        for (end, body) in &self.bodies {
            slices[count] = IoSlice::new(&self.own[start..*end]);
            slices[count + 1] = IoSlice::new(bytes(body));
            (count, start) = (count + 2, *end);
        }
        slices[count] = IoSlice::new(&self.own[start..]);
        count + 1
    }

    /// Counts `len` bytes as sent, and hands over each body that is now sent whole.
    pub(super) fn advance(&mut self, mut len: usize, mut sent: impl FnMut(Body)) {
        self.unsent_bytes -= len;
        while let Some((end, body)) = self.bodies.front_mut() {
            let own = len.min(*end - self.own_sent);
            let borrowed = (len - own).min(body.range.len());
            (self.own_sent, body.range.start, len) =
                (self.own_sent + own, body.range.start + borrowed, len - own - borrowed);
            if !body.range.is_empty() {
                break;
            }
            self.bodies.pop_front().into_iter().for_each(|(_, body)| sent(body));
        }
        self.own_sent += len;
        // Also when a slow peer keeps the send_queue from ever being empty.
        if self.own_sent * 2 >= self.own.len() {
            self.bodies.iter_mut().for_each(|(end, _)| *end -= self.own_sent);
            self.own.drain(..std::mem::take(&mut self.own_sent));
        }
    }
}
