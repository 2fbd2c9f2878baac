//! Sizes the runs that a stage gives its application, so that it comes back often enough to see a
//! barrier. The time is an argument.

use std::time::{Duration, Instant};

/// How long the application should take for one run.
const TURN: Duration = Duration::from_millis(1);
const FIRST_RECORDS: usize = 8;

pub(super) struct TurnSizer {
    most_records: usize,
    /// When the application got its last run, and how many records that had.
    current: Option<(Instant, usize)>,
}

impl TurnSizer {
    pub fn new() -> Self {
        Self { most_records: FIRST_RECORDS, current: None }
    }

    /// Starts a turn, and says how many of the `available` records it gets.
    #[inline]
    pub fn begin(&mut self, available: usize, now: Instant) -> usize {
        self.current.insert((now, available.min(self.most_records))).1
    }

    /// The application is back.
    #[inline]
    pub fn end(&mut self, now: impl FnOnce() -> Instant) {
        let Some((began, records)) = self.current.take() else { return };
        let took = now().saturating_duration_since(began);
        if took > TURN {
            self.most_records = ((records as f64 * TURN.div_duration_f64(took)) as usize).max(1);
        } else if took < TURN / 2 {
            self.most_records = self.most_records.max(2 * records);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_takes_about_a_millisecond_however_long_a_record_takes() {
        let (mut sizer, mut now) = (TurnSizer::new(), Instant::now());
        for (nanos_per_record, expected) in
            [(10, 5000..=5000), (10_000, 50..=100), (9_000_000, 1..=1), (1000, 500..=1000)]
        {
            let mut records = 0;
            for _ in 0..20 {
                records = sizer.begin(5000, now);
                now += Duration::from_nanos(nanos_per_record * records as u64);
                sizer.end(|| now);
            }
            assert!(expected.contains(&records), "{records} at {nanos_per_record} ns");
        }
    }
}
