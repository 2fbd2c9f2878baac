//! LZ4 for data frames: packing, unpacking, and deciding when packing pays.
//!
//! The body of a packed frame is the unpacked size as a little-endian `u32`, and then one LZ4 block.

use std::time::{Duration, Instant};

use super::Fault;
use super::pacer::SAMPLE_TIME;
use crate::{Slab, View, limits};

const SIZE_BYTES: usize = 4;
/// A smaller body saves too little to be worth the delay.
const LEAST_BODY_BYTES: usize = 512;
/// The most frames or samples that pass between two tries, while tries keep failing.
const LONGEST_PAUSE: u32 = 64;

/// Pauses that double for as long as the tries between them fail.
#[derive(Default)]
struct Backoff {
    pause: u32,
    left: u32,
}

impl Backoff {
    /// Whether a try is due. If not, this turn is counted off.
    fn is_due(&mut self) -> bool {
        self.left.checked_sub(1).inspect(|&left| self.left = left).is_none()
    }

    fn on_try(&mut self, succeeded: bool) {
        self.pause = if succeeded { 0 } else { (self.pause * 2).clamp(1, LONGEST_PAUSE) };
        self.left = self.pause;
    }
}

/// Packs one channel's frames, and leaves more and more of them alone while they do not shrink.
#[derive(Default)]
pub(crate) struct Packer(Backoff);

impl Packer {
    /// The body of a packed frame for `bytes`, if that saves an eighth or more. It lies in `scratch`.
    pub(crate) fn pack<'a>(&mut self, bytes: &[u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        if bytes.len() < LEAST_BODY_BYTES || !self.0.is_due() {
            return None;
        }
        let room = SIZE_BYTES + lz4_flex::block::get_maximum_output_size(bytes.len());
        scratch.resize(scratch.len().max(room), 0);
        scratch[..SIZE_BYTES].copy_from_slice(&(bytes.len() as u32).to_le_bytes());
        let len = SIZE_BYTES + lz4_flex::block::compress_into(bytes, &mut scratch[SIZE_BYTES..]).ok()?;
        let shrank = len <= bytes.len() / 8 * 7;
        self.0.on_try(shrank);
        shrank.then(|| &scratch[..len])
    }
}

/// The size that a packed frame's `body` declares.
pub(crate) fn unpacked_len(body: &[u8], alignment: usize) -> Result<usize, Fault> {
    let len = u32::from_le_bytes(*body.first_chunk().ok_or("a packed frame has no size")?) as usize;
    if !(LEAST_BODY_BYTES..=limits::FRAME_BYTES).contains(&len) || !len.is_multiple_of(alignment) {
        return Err("a packed frame declares a size that none can have");
    }
    Ok(len)
}

/// Unpacks `body` into exactly the `len` bytes that it declares. It never takes more memory than that.
pub(crate) fn unpack(body: &[u8], len: usize) -> Result<View, Fault> {
    let mut slab = Slab::on_heap(len);
    match lz4_flex::block::decompress_into(&body[SIZE_BYTES..], slab.unfilled()) {
        Ok(unpacked) if unpacked == len => slab.advance(len),
        Ok(_) => return Err("a packed frame unpacks to less than it declared"),
        Err(lz4_flex::block::DecompressError::OutputTooSmall { .. }) => {
            return Err("a packed frame unpacks to more than it declared");
        }
        Err(_) => return Err("a packed frame is damaged"),
    }
    Ok(slab.view(0..len))
}

/// Stops one connection's packing while its link is faster than the compressor.
///
/// If packing takes much of the time and the socket never fills, the compressor is the limit. Then
/// the connection tries without, and stays so for as long as it carries at least as much.
pub struct PackingGovernor {
    since: Instant,
    payload_bytes: u64,
    packing_time: Duration,
    was_full: bool,
    /// While packing is off: the bytes of payload a second that it gave.
    rate_to_beat: Option<f64>,
    tries: Backoff,
}

impl PackingGovernor {
    /// It starts with packing on.
    pub fn new(now: Instant) -> Self {
        let (packing_time, tries) = Default::default();
        Self { since: now, payload_bytes: 0, packing_time, was_full: false, rate_to_beat: None, tries }
    }

    /// Whether frames should be packed now.
    pub fn packs(&self) -> bool {
        self.rate_to_beat.is_none()
    }

    /// The socket had no room for a write.
    pub fn on_full(&mut self) {
        self.was_full = true;
    }

    /// A batch with `payload_bytes`, counted unpacked, was made between `start` and `now`.
    pub fn on_batch(&mut self, payload_bytes: u64, start: Instant, now: Instant) {
        self.payload_bytes += payload_bytes;
        self.packing_time += if payload_bytes > 0 { now - start } else { Duration::ZERO };
        let elapsed = now - self.since;
        if elapsed < SAMPLE_TIME {
            return;
        }
        let rate = self.payload_bytes as f64 / elapsed.as_secs_f64();
        let is_the_limit = !self.was_full && self.packing_time * 3 >= elapsed;
        self.rate_to_beat = match self.rate_to_beat {
            None => (is_the_limit && self.tries.is_due()).then_some(rate),
            Some(to_beat) => {
                self.tries.on_try(rate >= to_beat);
                (rate >= to_beat).then_some(to_beat)
            }
        };
        (self.since, self.payload_bytes, self.packing_time, self.was_full) = (now, 0, Duration::ZERO, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 samples are packed, for rates in MB/s and data that shrinks to a quarter.
    fn packed_samples(link: f64, compressor: f64, offered: f64) -> usize {
        let mut now = Instant::now();
        let mut governor = PackingGovernor::new(now);
        let sample = |_: &usize| {
            let packs = governor.packs();
            let (most, fills_at) =
                if packs { (offered.min(compressor), link * 4.0) } else { (offered, link) };
            let rate = most.min(fills_at);
            if most > fills_at {
                governor.on_full();
            }
            now += SAMPLE_TIME;
            let busy = if packs { SAMPLE_TIME.mul_f64(rate / compressor) } else { Duration::ZERO };
            governor.on_batch((rate * 20_000.0) as u64, now - busy, now);
            packs
        };
        (0..1000).filter(sample).count()
    }

    #[test]
    fn packing_stops_only_where_the_link_is_faster_than_the_compressor() {
        assert_eq!(packed_samples(3000.0, 600.0, 5000.0), 1);
        assert_eq!(packed_samples(120.0, 600.0, 5000.0), 1000);
        assert_eq!(packed_samples(3000.0, 600.0, 50.0), 1000);
        // The compressor is the limit here, but the link alone is slower still.
        assert!(packed_samples(300.0, 600.0, 5000.0) > 970);
    }

    #[test]
    fn noise_is_tried_ever_more_rarely_and_text_is_packed_again_after_it() {
        let (mut packer, mut noise, text) = (Packer::default(), vec![0; 4096], b"tide gate ".repeat(400));
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let is_tried = |_: &usize| {
            let mut scratch = Vec::new();
            assert!(packer.pack(&noise, &mut scratch).is_none());
            !scratch.is_empty()
        };
        assert!((0..1000).filter(is_tried).count() < 25);
        let mut scratch = Vec::new();
        let skipped = (0..).take_while(|_| packer.pack(&text, &mut scratch).is_none()).count();
        assert!(skipped <= LONGEST_PAUSE as usize);
        let body = packer.pack(&text, &mut scratch).unwrap();
        assert_eq!(unpack(body, unpacked_len(body, 4).unwrap()).unwrap().as_ref(), text);
    }
}
