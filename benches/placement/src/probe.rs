//! Times two cache lines as they bounce between two CPUs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::Placement;

/// A round trip takes less than this through a shared L3 cache, and more across two.
const THRESHOLD: Duration = Duration::from_nanos(250);
/// Enough for a median, and well under a millisecond's work.
const ROUND_TRIPS: u64 = 1000;
/// The probe gives up if its two threads do not get their CPUs together within this time.
const LIMIT: Duration = Duration::from_millis(50);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// A counter on a cache line of its own. It guards no other data, so it needs no ordering.
#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

impl Line {
    fn await_value(&self, value: u64, deadline: Instant) -> Option<()> {
        while !(0..4096).any(|_| self.0.load(Relaxed) == value) {
            deadline.checked_duration_since(Instant::now())?;
        }
        Some(())
    }
}

impl Placement {
    /// Takes about a millisecond, on two threads of its own.
    pub fn probe() -> Self {
        median_round_trip().map_or(Self::Mixed, |time| if time < THRESHOLD { Self::Near } else { Self::Far })
    }
}

/// The set that holds only the allowed CPU of this rank, if the calling thread has that many.
pub fn cpu_of_rank(rank: usize) -> Option<CpuSet> {
    let allowed = sched_getaffinity(THIS_THREAD).ok()?;
    let cpu = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).nth(rank)?;
    let mut only = CpuSet::new();
    only.set(cpu).ok().map(|()| only)
}

fn median_round_trip() -> Option<Duration> {
    let (first, second) = (cpu_of_rank(0)?, cpu_of_rank(1)?);
    let pin = |cpus| sched_setaffinity(THIS_THREAD, &cpus).ok();
    let (out, back, deadline) = (Line::default(), Line::default(), Instant::now() + LIMIT);
    let answer = || {
        pin(second)?;
        (1..=ROUND_TRIPS)
            .try_for_each(|trip| out.await_value(trip, deadline).map(|()| back.0.store(trip, Relaxed)))
    };
    let time_trip = |trip| {
        let start = Instant::now();
        out.0.store(trip, Relaxed);
        back.await_value(trip, deadline).map(|()| start.elapsed())
    };
    let ask = || pin(first).and_then(|()| (1..=ROUND_TRIPS).map(time_trip).collect::<Option<Vec<_>>>());
    let mut times = thread::scope(|scope| {
        scope.spawn(answer);
        scope.spawn(ask).join().expect("the probe does not panic")
    })?;
    times.sort();
    Some(times[times.len() / 2])
}
