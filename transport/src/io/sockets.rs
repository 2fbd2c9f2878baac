//! An I/O loop's sockets, while a caller waits for them.
//!
//! Giving them back is a system call between a record's arrival and its answer. It gains nobody anything if the
//! caller is back before the I/O thread could have woken. So a caller that has been that quick parks the
//! [lease](super::lease) instead, and a timer returns the sockets should it stay away.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::SPIN;

use super::SharedLoop;
use crate::lock;

/// The longest that sockets stay parked. The timer is set again when half of this is left.
const PARKED_TIME: Duration = SPIN.saturating_mul(2);

/// What one holder of the lease leaves for the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Visits {
    /// When a caller last looked at the sockets.
    looked_at: Option<Instant>,
    /// When the timer fires, or has fired.
    timer: Option<Instant>,
}

impl Visits {
    /// Until when a caller that comes `now` may park. After a longer wait, one more system call does not matter.
    fn parks_until(&self, now: Instant) -> Instant {
        if self.looked_at.is_some_and(|at| now < at + SPIN / 2) { now + SPIN } else { now }
    }

    /// A caller looks at the sockets. Returns what the timer must be set to, if anything. Zero stops it.
    fn look(&mut self, now: Instant, parks_until: Instant, is_timed: bool) -> Option<Duration> {
        self.looked_at = Some(now);
        if now >= parks_until {
            return self.timer.take().filter(|&at| at > now).map(|_| Duration::ZERO);
        }
        if is_timed && self.timer.is_some_and(|at| at > now + PARKED_TIME / 2) {
            return None;
        }
        self.timer = Some(now + PARKED_TIME);
        Some(PARKED_TIME)
    }
}

/// A loop's sockets, in the hands of one caller. Dropping it gives them back to the I/O thread.
pub struct Sockets {
    io_loop: Arc<SharedLoop>,
    visits: Visits,
    parks_until: Instant,
    parks: bool,
}

impl Sockets {
    /// The caller has taken the lease.
    pub(super) fn new(io_loop: Arc<SharedLoop>) -> Self {
        let visits = *lock(&io_loop.visits);
        Self { parks_until: visits.parks_until(Instant::now()), io_loop, visits, parks: false }
    }

    /// See [`SharedLoop::receive`].
    pub fn receive(&mut self) -> bool {
        let SharedLoop { lease, shared, .. } = &*self.io_loop;
        if let Some(time) = self.visits.look(Instant::now(), self.parks_until, lease.is_timed()) {
            lease.set_timed(!time.is_zero(), || shared.poller.set_timer(time));
        }
        self.io_loop.receive()
    }

    /// Readable while there is something for [`Sockets::receive`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.io_loop.shared.poller.fd()
    }

    /// For a caller that has got what it waited for, and may soon wait again.
    pub fn leave(mut self) {
        self.parks = self.visits.timer.is_some() && self.io_loop.shared.admits_callers();
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let SharedLoop { lease, shared, visits, .. } = &*self.io_loop;
        *lock(visits) = self.visits;
        if !(self.parks && lease.park()) {
            lease.give_back(|listens| shared.poller.set_listening(listens));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timer_runs_only_for_a_caller_that_was_back_quickly_and_has_not_waited_long() {
        let (zero, mut visits) = (Instant::now(), Visits::default());
        let mut wait = |from_micros, to_micros| {
            let at = |micros| zero + Duration::from_micros(micros);
            let parks_until = visits.parks_until(at(from_micros));
            let changes = (from_micros..to_micros).filter_map(|now| visits.look(at(now), parks_until, true));
            Vec::from_iter(changes)
        };
        assert_eq!(wait(0, 10), []);
        assert_eq!(wait(20, 30), [PARKED_TIME]);
        assert_eq!(wait(40, 50), []);
        assert_eq!(wait(60, 80), [PARKED_TIME]);
        assert_eq!(wait(120, 130), [Duration::ZERO]);
        assert_eq!(wait(140, 400), [PARKED_TIME, Duration::ZERO]);
        assert_eq!(wait(10_000, 10_010), []);
    }
}
