//! How a thread waits before it sleeps. Gates, writers and I/O threads all wait this way.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// About what it costs to wake a sleeping core, so spinning this long at most doubles a wait's cost.
pub const SPIN: Duration = Duration::from_micros(50);
/// After this, the thread that is waited for may be waiting for this core.
const YIELD_AFTER: Duration = Duration::from_micros(10);
const POLLS_PER_CLOCK_READ: u32 = 64;

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    /// A store by a thread that is probably running.
    Memory,
    /// Bytes on a socket that it reads itself. It yields once at the start, in case their sender shares its core.
    /// It spins twice as long as for the others, because an answer takes the peer's own wake-up too.
    Socket,
    /// Another thread's system calls. That may need this core, so it yields between polls.
    Thread,
    /// The next buffer of a stream on a socket. Spinning would take the core from the I/O thread.
    Stream,
}

/// Why a spin ended.
#[derive(PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Spun {
    Ready,
    TimedOut,
    Sleep,
}

/// One wait.
#[allow(missing_docs)]
pub struct Spin {
    pub awaited: Awaited,
    pub never_sleeps: bool,
    pub deadline: Option<Instant>,
}

impl Spin {
    /// Polls `ready` for as long as that is likely to pay. The clock is read only if that takes a while,
    /// and `tick` gets each reading.
    #[inline]
    pub fn until(&self, mut ready: impl FnMut() -> bool, mut tick: impl FnMut(Instant)) -> Spun {
        if self.awaited == Awaited::Stream {
            // A yield to an I/O thread that moves much data is slow, and is no sign of crowding.
            CROWDING.set(Crowding::NONE);
        }
        let (mut start, mut yields, mut is_crowded) = (None, self.awaited != Awaited::Memory, false);
        yields &= !(self.awaited == Awaited::Socket && self.never_sleeps);
        loop {
            for _ in 0..if yields || self.awaited == Awaited::Socket { 1 } else { POLLS_PER_CLOCK_READ } {
                if ready() {
                    return Spun::Ready;
                }
                match (yields, self.never_sleeps) {
                    (false, _) => std::hint::spin_loop(),
                    (true, true) => std::thread::yield_now(),
                    (true, false) => is_crowded = !yield_unless_crowded(),
                }
            }
            let now = Instant::now();
            tick(now);
            let waited = now - *start.get_or_insert(now);
            if self.deadline.is_some_and(|deadline| now >= deadline) {
                return Spun::TimedOut;
            }
            if !self.never_sleeps {
                let longest = if self.awaited == Awaited::Socket { 2 * SPIN } else { SPIN };
                if waited >= longest || is_crowded || self.awaited == Awaited::Stream {
                    return Spun::Sleep;
                }
                yields = waited >= YIELD_AFTER || self.awaited == Awaited::Thread;
            }
        }
    }
}

/// Notices that a thread shares its core with one that never waits. A yield then costs a whole time
/// slice, whereas a sleeper runs as soon as it is woken.
#[derive(Clone, Copy)]
struct Crowding {
    last_slow_yield: Option<Instant>,
    until: Option<Instant>,
}

impl Crowding {
    const NONE: Self = Self { last_slow_yield: None, until: None };
    const SLOW_YIELD: Duration = Duration::from_millis(1);
    /// One slow yield may be a pause of the whole machine. Two this close together count.
    const CLOSE: Duration = Duration::from_millis(20);
    const LENGTH: Duration = Duration::from_millis(250);

    fn is_on(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    fn after_yield(self, start: Instant, end: Instant) -> Self {
        if end - start < Self::SLOW_YIELD {
            return self;
        }
        let is_second = self.last_slow_yield.is_some_and(|last| start - last < Self::CLOSE);
        Self { last_slow_yield: Some(end), until: is_second.then(|| end + Self::LENGTH) }
    }
}

thread_local!(static CROWDING: Cell<Crowding> = const { Cell::new(Crowding::NONE) });

/// False if the thread should sleep instead.
fn yield_unless_crowded() -> bool {
    let (crowding, start) = (CROWDING.get(), Instant::now());
    if crowding.is_on(start) {
        return false;
    }
    std::thread::yield_now();
    CROWDING.set(crowding.after_yield(start, Instant::now()));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOR_SOCKET: Spin = Spin { awaited: Awaited::Socket, never_sleeps: false, deadline: None };

    #[test]
    fn a_slow_yield_that_brought_a_burst_is_no_sign_of_crowding() {
        let zero = Instant::now();
        let at = |millis| zero + Duration::from_millis(millis);
        for awaited in [Awaited::Socket, Awaited::Stream] {
            CROWDING.set(Crowding::NONE.after_yield(at(0), at(4)));
            Spin { awaited, ..FOR_SOCKET }.until(|| true, drop);
            assert_eq!(CROWDING.get().after_yield(at(6), at(10)).is_on(at(10)), awaited == Awaited::Socket);
        }
    }

    #[test]
    fn only_two_slow_yields_close_together_stop_the_yielding_and_not_for_good() {
        let zero = Instant::now();
        let at = |millis| zero + Duration::from_millis(millis);
        let once = Crowding::NONE.after_yield(at(0), at(4));
        assert!(!once.is_on(at(4)));
        assert!(!once.after_yield(at(5), at(5)).is_on(at(5)));
        assert!(!once.after_yield(at(100), at(104)).is_on(at(104)));
        let twice = once.after_yield(at(5), at(5)).after_yield(at(6), at(10));
        assert!(twice.is_on(at(10)) && !twice.is_on(at(1000)));
    }

    #[test]
    fn a_crowded_thread_sleeps_at_once_but_keeps_its_deadline() {
        let (now, later) = (Instant::now(), Instant::now() + Duration::from_secs(3600));
        CROWDING.set(Crowding { until: Some(later), ..Crowding::NONE });
        for (deadline, expected) in [(later, Spun::Sleep), (now, Spun::TimedOut)] {
            let spin = Spin { deadline: Some(deadline), ..FOR_SOCKET };
            let mut polls = 0;
            let never_ready = || {
                polls += 1;
                false
            };
            assert!(spin.until(never_ready, drop) == expected);
            assert_eq!(polls, 1);
        }
    }
}
