//! How much may queue for a connection where its channels can no longer take turns.
//!
//! A quiet channel's frame waits behind whatever is in the socket and in the batch. A fast link
//! needs a long queue to keep its system calls few, and a slow one a short queue to keep that wait
//! short. So the queue is a span of time, at the rate that the connection has shown. On a long link
//! that span is a small part of the round trip, which every frame needs anyway.

use std::time::{Duration, Instant};

const LEAST_QUEUE_TIME: Duration = Duration::from_micros(250);
/// Above this rate, which is more than 2.5 Gbit/s, a short queue costs a fifth of the throughput.
const FAST_BYTES_PER_SECOND: f64 = 320e6;
const ROUND_TRIP_DIVISOR: u32 = 10;
/// The span over which a connection's rate is measured.
pub(super) const SAMPLE_TIME: Duration = Duration::from_millis(20);
const LEAST_BYTES: usize = 32 << 10;
/// Linux fills a packet of this size whatever the limit on unsent bytes.
const PACKET_BYTES: usize = 64 << 10;
pub(super) const MOST_BYTES: usize = 1 << 20;

/// Follows the rate of one connection's writes.
pub struct Pacer {
    queue_bytes: usize,
    since: Instant,
    sent_bytes: usize,
    /// The socket was full in this sample, so the rate is the link's and not the writers'.
    was_full: bool,
}

impl Pacer {
    /// It starts as for a fast link.
    pub fn new(now: Instant) -> Self {
        Self { queue_bytes: MOST_BYTES, since: now, sent_bytes: 0, was_full: false }
    }

    /// The most that should wait unsent in the socket.
    pub fn queue_bytes(&self) -> usize {
        self.queue_bytes
    }

    /// Whether the socket would take more than that. Then the sender must wait for room by itself.
    pub fn is_below_socket_limit(&self) -> bool {
        self.queue_bytes <= PACKET_BYTES
    }

    /// Counts a write of `len` bytes, or one that found the socket `full`. Returns a new limit.
    pub fn wrote(
        &mut self,
        len: usize,
        full: bool,
        now: Instant,
        round_trip: impl FnOnce() -> Duration,
    ) -> Option<usize> {
        (self.sent_bytes, self.was_full) = (self.sent_bytes + len, self.was_full || full);
        let elapsed = now - self.since;
        if elapsed < SAMPLE_TIME {
            return None;
        }
        let queue_time = LEAST_QUEUE_TIME.max(round_trip() / ROUND_TRIP_DIVISOR);
        let rate = self.sent_bytes as f64 / elapsed.as_secs_f64();
        let shown_bytes = if rate > FAST_BYTES_PER_SECOND {
            MOST_BYTES
        } else {
            (rate * queue_time.as_secs_f64()) as usize
        };
        let old = self.queue_bytes;
        // One slow sample may be a pause at either end, so it takes off half at most.
        let floor = if self.was_full { (old / 2).max(LEAST_BYTES) } else { old };
        let queue_bytes = shown_bytes.clamp(floor, MOST_BYTES).next_power_of_two();
        *self = Self { queue_bytes, ..Self::new(now) };
        (queue_bytes != old).then_some(queue_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_shrinks_only_for_a_slow_and_short_link_and_grows_back_at_once() {
        let mut now = Instant::now();
        let mut pacer = Pacer::new(now);
        let mut sample = |megabytes_per_second: usize, full, round_trip_ms| {
            now += SAMPLE_TIME;
            pacer.wrote(megabytes_per_second * 20_000, full, now, || Duration::from_millis(round_trip_ms));
            pacer.queue_bytes() >> 10
        };
        assert_eq!(sample(1, false, 2), 1024);
        assert_eq!([(); 6].map(|()| sample(120, true, 2)), [512, 256, 128, 64, 32, 32]);
        assert_eq!(sample(0, true, 2), 32);
        assert_eq!(sample(120, true, 20), 256);
        assert_eq!(sample(400, true, 0), 1024);
    }
}
