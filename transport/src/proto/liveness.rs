//! When a silent TCP peer counts as lost.
//!
//! Each side sends a heartbeat every eighth of the timeout, so a peer may have been silent for that long
//! before it pauses. With the margin below, a pause of four fifths of the timeout is always survived.

use std::time::{Duration, Instant};

/// Heartbeats within the shorter of the two liveness timeouts.
const TICKS_PER_TIMEOUT: u32 = 8;
/// The verdict comes this fraction of the timeout early, so that the error reaches the caller within it.
const MARGIN_DIVISOR: u32 = 32;

pub(super) struct Liveness {
    pub(super) timeout: Duration,
    heartbeat_interval: Duration,
    silence: Duration,
    /// The time up to which `silence` is counted. `None` before the first tick or byte.
    counted_until: Option<Instant>,
}

impl Liveness {
    pub(super) fn new(timeout: Duration, peer_timeout: Duration) -> Self {
        let heartbeat_interval = timeout.min(peer_timeout) / TICKS_PER_TIMEOUT;
        Self { timeout, heartbeat_interval, silence: Duration::ZERO, counted_until: None }
    }

    pub(super) fn on_heard(&mut self, now: Instant) {
        (self.silence, self.counted_until) = (Duration::ZERO, Some(now));
    }

    /// Counts the silence up to `now`. False if the peer is lost.
    pub(super) fn tick(&mut self, now: Instant) -> bool {
        let since = self.counted_until.replace(now);
        let passed = since.map_or(self.heartbeat_interval, |since| now.saturating_duration_since(since));
        // A tick that comes much too late means that this process was paused, which is not the peer's fault.
        self.silence += passed.min(2 * self.heartbeat_interval);
        !self.time_left().is_zero()
    }

    /// How long after the last tick the next is due.
    pub(super) fn tick_interval(&self) -> Duration {
        self.heartbeat_interval.min(self.time_left())
    }

    fn time_left(&self) -> Duration {
        (self.timeout - self.timeout / MARGIN_DIVISOR).saturating_sub(self.silence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(2);

    #[test]
    fn a_peer_is_lost_within_the_timeout_but_never_for_a_pause_of_four_fifths_of_it() {
        for phase_ms in (0..250).step_by(10) {
            let (mut liveness, heard) = (Liveness::new(TIMEOUT, TIMEOUT), Instant::now());
            liveness.on_heard(heard);
            let mut now = heard + Duration::from_millis(phase_ms);
            while liveness.tick(now) {
                // Timers are a little late.
                now += liveness.tick_interval() + Duration::from_millis(3);
            }
            let longest_pause = TIMEOUT * 4 / 5 + TIMEOUT / TICKS_PER_TIMEOUT;
            assert!((longest_pause..TIMEOUT).contains(&(now - heard)), "{:?}", now - heard);
        }
    }

    #[test]
    fn a_pause_of_this_process_is_not_blamed_on_the_peer() {
        let (mut liveness, heard) = (Liveness::new(TIMEOUT, TIMEOUT), Instant::now());
        liveness.on_heard(heard);
        assert!(liveness.tick(heard + TIMEOUT * 100));
    }
}
