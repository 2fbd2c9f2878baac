//! Sizes the runs that a stage gives its application, so that it comes back often enough to see a
//! barrier. The time is an argument.

use std::time::{Duration, Instant};

/// How long the application should take for one run.
const TARGET: Duration = Duration::from_millis(1);
const FIRST_RECORDS: usize = 8;

/// A run that the application is working on.
struct TimedRun {
    began: Instant,
    records: usize,
}

pub(super) struct RunSizer {
    most_records: usize,
    current: Option<TimedRun>,
}

impl RunSizer {
    pub fn new() -> Self {
        Self { most_records: FIRST_RECORDS, current: None }
    }

    /// Starts to time a run, and says how many of the `available` records it may have.
    #[inline]
    pub fn begin(&mut self, available: usize, now: Instant) -> usize {
        let records = available.min(self.most_records);
        self.current = Some(TimedRun { began: now, records });
        records
    }

    /// The application has finished its run, if it had one.
    #[inline]
    pub fn end(&mut self, now: impl FnOnce() -> Instant) {
        let Some(TimedRun { began, records }) = self.current.take() else { return };
        let took = now().saturating_duration_since(began);
        if took > TARGET {
            self.most_records = ((records as f64 * TARGET.div_duration_f64(took)) as usize).max(1);
        } else if took < TARGET / 2 {
            self.most_records = self.most_records.max(2 * records);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_takes_about_a_millisecond_however_long_a_record_takes() {
        let (mut sizer, mut now) = (RunSizer::new(), Instant::now());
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
