//! A total of waiting time, which one thread keeps and any thread reads. Relaxed: it guards no memory.

use std::sync::LazyLock;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Adds up waits, the one in progress too. One word holds twice the total in nanoseconds, or,
/// while it runs, twice the total less the start, plus 1.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicI64);

fn twice_nanos(now: Instant) -> i64 {
    2 * now.saturating_duration_since(*EPOCH).as_nanos() as i64
}

impl Stopwatch {
    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.0.load(Relaxed) & 1 == 1
    }

    pub(crate) fn start(&self, now: Instant) {
        if !self.is_running() {
            self.0.store(self.0.load(Relaxed) - twice_nanos(now) + 1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn stop(&self, now: impl FnOnce() -> Instant) {
        if self.is_running() {
            self.0.store(self.0.load(Relaxed) - 1 + twice_nanos(now()), Relaxed);
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        let word = self.0.load(Relaxed);
        let twice = if word & 1 == 1 { word - 1 + twice_nanos(Instant::now()) } else { word };
        Duration::from_nanos(twice.max(0) as u64 / 2)
    }
}
