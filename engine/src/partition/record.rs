//! A record to be written, and how it is framed into a buffer.

use tidegate_shm::Copier;
use tidegate_transport::record::{HAS_TIMESTAMP, TIMESTAMP_BYTES, stride};

/// The bytes of one record to write, and its timestamp if it has one.
///
/// Plain bytes convert into it, so it needs naming only for a timestamp or for several parts.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    first: &'a [u8],
    more: &'a [&'a [u8]],
    /// The size of `first` and `more` together.
    len: usize,
    timestamp: Option<i64>,
}

/// How much of a record's frame is written.
#[derive(Clone, Copy, Default)]
pub(super) struct FramePosition {
    /// The header, its padding, each of the record's slices and the timestamp are one piece each.
    piece: usize,
    offset: usize,
}

impl<'a> Record<'a> {
    /// A record of `bytes`.
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { first: bytes, more: &[], len: bytes.len(), timestamp: None }
    }

    /// One record of all `parts`, end to end.
    #[inline]
    pub fn vectored(parts: &'a [&'a [u8]]) -> Self {
        let len = parts.iter().fold(0usize, |len, part| len.saturating_add(part.len()));
        Self { first: &[], more: parts, len, timestamp: None }
    }

    /// Adds a timestamp, which takes 8 bytes. Records with and without one can be mixed.
    #[inline]
    #[must_use]
    pub fn with_timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    pub(crate) fn with_optional_timestamp(self, timestamp: Option<i64>) -> Self {
        Self { timestamp, ..self }
    }

    pub(crate) fn timestamp(&self) -> Option<i64> {
        self.timestamp
    }

    /// Its payload, in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &'a [u8]> {
        std::iter::once(self.first).chain(self.more.iter().copied())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Its framed size, for a `len` within the limit.
    #[inline(always)]
    pub(super) fn stride(&self, len: usize, alignment: usize) -> usize {
        stride(len + if self.timestamp.is_some() { TIMESTAMP_BYTES } else { 0 }, alignment)
    }

    #[inline(always)]
    fn header(&self, len: usize) -> [u8; 4] {
        (len as u32 | if self.timestamp.is_some() { HAS_TIMESTAMP } else { 0 }).to_le_bytes()
    }

    /// Writes the whole frame.
    #[inline(always)]
    pub(super) fn frame(
        &self,
        len: usize,
        alignment: usize,
        frame: &mut [u8],
        mut copy: impl FnMut(&mut [u8], &[u8]),
    ) {
        start_frame(frame, self.header(len), alignment);
        let mut rest = &mut frame[alignment..];
        let mut put =
            |bytes: &[u8]| copy(rest.split_off_mut(..bytes.len()).expect("the frame has room"), bytes);
        put(self.first);
        self.more.iter().for_each(|part| put(part));
        self.timestamp.into_iter().for_each(|timestamp| put(&timestamp.to_le_bytes()));
    }

    /// Adds its frame to `framed`.
    pub(crate) fn append_to(&self, framed: &mut Vec<u8>, alignment: usize) {
        let (start, len) = (framed.len(), self.len());
        framed.resize(start + self.stride(len, alignment), 0);
        self.frame(len, alignment, &mut framed[start..], <[u8]>::copy_from_slice);
    }

    /// Fills `part` with the frame's bytes from `at` on, and advances `at`.
    pub(super) fn frame_part(
        &self,
        alignment: usize,
        at: &mut FramePosition,
        mut part: &mut [u8],
        copier: &mut Copier,
    ) {
        let (header, trailer) = (self.header(self.len), self.timestamp.map(i64::to_le_bytes));
        let front = [&header[..], &[0; 60][..alignment - 4], self.first];
        while !part.is_empty() {
            let piece = match at.piece.checked_sub(front.len()) {
                None => front[at.piece],
                Some(index) if index < self.more.len() => self.more[index],
                Some(index) => match &trailer {
                    Some(trailer) if index == self.more.len() => trailer,
                    _ => return part.fill(0),
                },
            };
            let len = part.len().min(piece.len() - at.offset);
            copier.copy(
                part.split_off_mut(..len).expect("it is no longer than the part"),
                &piece[at.offset..][..len],
            );
            at.offset += len;
            if at.offset == piece.len() {
                *at = FramePosition { piece: at.piece + 1, offset: 0 };
            }
        }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Record<'a> {
    #[inline(always)]
    fn from(bytes: &'a T) -> Self {
        Self::new(bytes.as_ref())
    }
}

/// Writes a frame's header and clears its padding, which would otherwise hold what was in the pool before.
/// The payload goes in afterwards, as its last bytes are cleared too.
#[inline(always)]
pub(super) fn start_frame(frame: &mut [u8], header: [u8; 4], alignment: usize) {
    let last = frame.len() - alignment;
    frame[last..][..alignment].fill(0);
    frame[4..alignment].fill(0);
    frame[..4].copy_from_slice(&header);
}

/// Like `copy_from_slice`, but inline for small sizes. When the size is known only at run time, a call
/// to `memcpy` costs more than copying a small record does.
#[inline(always)]
pub(super) fn copy_small(to: &mut [u8], from: &[u8]) {
    /// Copies the first and the last `N` bytes, which overlap or meet.
    #[inline(always)]
    fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let (last, to) = (from.len() - N, &mut to[..from.len()]);
        let [front, back]: [[u8; N]; 2] =
            [0, last].map(|at| from[at..][..N].try_into().expect("it is N long"));
        to[..N].copy_from_slice(&front);
        to[last..].copy_from_slice(&back);
    }
    match from.len() {
        8..=16 => copy_ends::<8>(to, from),
        17..=32 => copy_ends::<16>(to, from),
        33..=64 => copy_ends::<32>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A record that spans buffers takes quadratic time if each buffer's position is counted from the
    /// first part. Here the parts that are written vanish, which would throw such a count off.
    #[test]
    fn framing_in_steps_never_looks_back_at_parts_that_are_written() {
        let bytes = Vec::from_iter((0..=255).cycle().take(3000));
        let mut parts = Vec::from_iter(bytes.chunks(15));
        let mut whole = Vec::new();
        Record::vectored(&parts).with_timestamp(5).append_to(&mut whole, 8);
        let (mut framed, mut at) = (vec![0xff; whole.len()], FramePosition::default());
        for buffer in framed.chunks_mut(64) {
            parts.iter_mut().take(at.piece.saturating_sub(3)).for_each(|part| *part = &[]);
            let record = Record { first: &[], more: &parts, len: bytes.len(), timestamp: Some(5) };
            record.frame_part(8, &mut at, buffer, &mut Copier::default());
        }
        assert_eq!(framed, whole);
    }
}
