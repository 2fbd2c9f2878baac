//! The credit that a channel has shown that it needs: up to twice what its gate consumes in a round trip.
//!
//! As with TCP's receive window, a channel that is held back by its window consumes all of it in
//! a round trip, so the window grows until the link, the producer or the gate sets the pace.

use std::time::{Duration, Instant};

/// On a busy host, a round trip also waits for up to four threads to be scheduled. So one counts as
/// this long at least, as long as that adds no more than [`SCHEDULING_BYTES`] to the window.
const SCHEDULING_TIME: Duration = Duration::from_millis(10);
const SCHEDULING_BYTES: u64 = 2 << 20;
/// A longer measurement is of a peer that had paused.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(2);
/// How long measurements must all be higher before the round trip is taken to have grown.
const RISE_TIME: Duration = Duration::from_secs(1);

/// Follows one channel's round trip, and its gate's consumption.
#[derive(Default)]
pub(crate) struct Window {
    bytes: u64,
    /// When the current period began, and what had been consumed by then.
    period: Option<(Instant, u64)>,
    round_trip: Option<Duration>,
    probe: Option<Probe>,
    /// Since when measurements have been collected towards a rise, and the shortest of them.
    rise: Option<(Instant, Duration)>,
}

/// Data beyond a limit cannot arrive until a round trip after that limit was raised.
struct Probe {
    old_limit: u64,
    raised_at: Instant,
    /// The sender was waiting, so the data comes as soon as it can.
    awaited: bool,
}

impl Window {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Counts what the gate has consumed in all.
    pub(crate) fn on_consumed(&mut self, consumed: u64, now: Instant) {
        let (start, before) = *self.period.get_or_insert((now, consumed));
        let round_trip = self.round_trip.unwrap_or_default();
        let (length, elapsed) = (round_trip.max(SCHEDULING_TIME), now.saturating_duration_since(start));
        if elapsed >= length {
            // One slow period may be a pause at either end, so it takes off only a quarter.
            self.bytes -= self.bytes / 4;
            self.period = Some((now, consumed));
        }
        if consumed > before {
            let in_period = (consumed - before) as f64 * length.div_duration_f64(elapsed.max(length));
            let in_round_trip = (in_period * round_trip.div_duration_f64(length)) as u64;
            // A gate that stops keeps its whole window, so a large one has only half of a period to spare.
            let spare_bytes = (in_period as u64).min(SCHEDULING_BYTES.max(in_period as u64 / 2));
            self.bytes =
                self.bytes.max((in_period as u64 + spare_bytes).min(2 * in_round_trip + SCHEDULING_BYTES));
        }
    }

    /// A credit frame goes out that raises `old_limit`.
    pub(crate) fn on_raised(&mut self, old_limit: u64, awaited: bool, now: Instant) {
        if self.probe.as_ref().is_none_or(|probe| awaited && !probe.awaited) {
            self.probe = Some(Probe { old_limit, raised_at: now, awaited });
        }
    }

    /// A data frame has come, which ends at `received`.
    pub(crate) fn on_data(&mut self, received: u64, now: Instant) {
        let Some(probe) = self.probe.take_if(|probe| received > probe.old_limit) else { return };
        let sample = now.saturating_duration_since(probe.raised_at).min(LONGEST_ROUND_TRIP);
        // Every sample is an upper bound, so the shortest counts.
        self.round_trip = self.round_trip.map(|known| known.min(sample)).or(probe.awaited.then_some(sample));
        if probe.awaited {
            let (since, shortest) = self.rise.get_or_insert((now, sample));
            *shortest = sample.min(*shortest);
            if now.saturating_duration_since(*since) >= RISE_TIME {
                // A short delay is of the window's own making: its bytes queue in the sockets.
                self.round_trip = Some(*shortest).filter(|time| *time > SCHEDULING_TIME).or(self.round_trip);
                self.rise = None;
            }
        }
    }

    /// The sender has given back all of its credit but `kept_bytes`. The window starts anew below that.
    pub(crate) fn on_refund(&mut self, kept_bytes: u64) {
        *self =
            Self { bytes: self.bytes.min(kept_bytes / 2), round_trip: self.round_trip, ..Self::default() };
    }
}
