//! Copying large payloads into the pool, by whichever kind of store is faster just now.
//!
//! An ordinary store must first take its cache line back from the reader's core. If the two cores
//! share a cache that is the fastest way there is. If they do not, as on two sockets or two dies,
//! streaming stores, which bypass the caches, are more than twice as fast. A scheduler or a
//! hypervisor can turn one case into the other at any time, so the copier keeps timing both.

use std::time::Instant;

use crate::cpu::copy_streaming;

/// The bytes that each kind of store copies while it is timed.
const TRIAL_BYTES: usize = 128 << 10;
/// Both kinds are timed again after this many bytes.
const PERIOD_BYTES: usize = 16 << 20;

/// Copies with ordinary or with streaming stores, whichever was faster in the last trial.
#[derive(Default)]
pub struct Copier {
    streaming: bool,
    /// The bytes copied since the last trial began.
    copied_bytes: usize,
    /// The nanoseconds and bytes of this trial's ordinary and streaming copies.
    trial: [(f64, f64); 2],
}

impl Copier {
    /// Below this, the fence after streaming stores costs more than they can save.
    pub const MIN_BYTES: usize = 8 << 10;

    /// Like `copy_from_slice`.
    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        if from.len() < Self::MIN_BYTES {
            return to.copy_from_slice(from);
        }
        for (to, from) in to.chunks_mut(TRIAL_BYTES).zip(from.chunks(TRIAL_BYTES)) {
            let turn = self.copied_bytes / TRIAL_BYTES;
            let start = (turn < 2).then(Instant::now);
            if turn == 1 || (turn > 1 && self.streaming) {
                copy_streaming(to, from);
            } else {
                to.copy_from_slice(from);
            }
            if let Some(start) = start {
                self.record(turn, start.elapsed().as_nanos() as f64, from.len() as f64);
            }
            self.copied_bytes += from.len();
            if self.copied_bytes >= PERIOD_BYTES {
                (self.copied_bytes, self.trial) = Default::default();
            }
        }
    }

    fn record(&mut self, turn: usize, nanos: f64, bytes: f64) {
        self.trial[turn].0 += nanos;
        self.trial[turn].1 += bytes;
        let [ordinary, streaming] = self.trial.map(|(nanos, bytes)| nanos / bytes);
        // Streaming must win clearly, as it also makes the reader fetch from memory.
        self.streaming = streaming * 1.5 < ordinary;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_store_copy_exactly_their_bytes_at_any_offset() {
        let from = Vec::from_iter((0..3 * TRIAL_BYTES).map(|at| (at % 251) as u8));
        for offset in [0, 1, 4, 63] {
            for len in [0, 70, TRIAL_BYTES + 5, TRIAL_BYTES + 77, from.len()] {
                let mut to = vec![0xff; offset + len + 64];
                Copier::default().copy(&mut to[offset..][..len], &from[..len]);
                assert!(to == [&vec![0xff; offset], &from[..len], &[0xff; 64]].concat(), "{offset} {len}");
            }
        }
    }

    #[test]
    fn it_streams_only_while_that_is_clearly_faster() {
        for (streaming_nanos, expected) in [(40.0, true), (90.0, false), (300.0, false)] {
            let mut copier = Copier::default();
            copier.record(0, 100.0, 1000.0);
            copier.record(1, streaming_nanos, 1000.0);
            assert_eq!(copier.streaming, expected);
        }
    }
}
