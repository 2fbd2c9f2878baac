//! The gate's core, which the public reads and the layers above are built on. A step borrows
//! nothing, so a caller can loop over steps and lend the records only when it returns.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tidegate_transport::{Error, ErrorExt, Result};

use super::channel::Turn;
use super::{Gate, Records};
use crate::wait::{Spin, Spun, time_until};
use crate::{Barrier, Event};

/// Turns without a result, such as parts of a large record, before the caller gets its thread back.
const BUSY_TURNS: usize = 64;
/// A frame this large comes from a full buffer, not from a flush that somebody waits for.
const BULK_BYTES: usize = 96 << 10;

pub(crate) enum Step {
    /// [`Gate::records`] lends them. If it is not called, they are reported again.
    Records {
        channel: usize,
    },
    Event {
        channel: usize,
        event: Event,
    },
    /// A barrier waits behind a channel's unread data. It is reported for a paused
    /// channel too. If the barrier is next anyway, this may come after it, or not at all.
    Announced(Barrier),
}

impl Gate {
    /// The next step, without waiting.
    #[inline]
    pub(crate) fn advance(&mut self) -> Poll<Result<Option<Step>>> {
        if let Some(channel) = self.lent.take()
            && let Err(error) = self.channels[channel].settle()
        {
            return self.fail(channel, error);
        }
        let mut busy_turns = 0;
        while busy_turns < BUSY_TURNS
            && let Some(channel) = self.schedule.next(&self.signals, &self.channels)
        {
            let state = &mut self.channels[channel];
            let was_open = state.reader.is_some();
            let turn = state.settle().and_then(|()| state.turn(self.announce));
            self.open_channels -= usize::from(was_open && state.reader.is_none());
            let step = match turn {
                Err(error) => return self.fail(channel, error),
                Ok(Turn::Dry) => {
                    // A paused ring is of interest only for the barriers behind its data.
                    if !state.paused || self.announce {
                        self.schedule.rest(channel, &self.channels);
                    }
                    continue;
                }
                Ok(Turn::Busy) => {
                    busy_turns += 1;
                    self.schedule.push(channel);
                    continue;
                }
                Ok(Turn::Records) => {
                    self.remote = state.reader.as_ref().is_some_and(|reader| !reader.is_local());
                    self.bulk = self.remote
                        && state.reader.as_ref().is_some_and(|reader| reader.bytes().len() >= BULK_BYTES);
                    self.lent = Some(channel);
                    Step::Records { channel }
                }
                Ok(Turn::Event(event)) => Step::Event { channel, event },
                Ok(Turn::Announced(barrier)) => Step::Announced(barrier),
            };
            self.schedule.push(channel);
            self.probe.idle.stop(Instant::now);
            return Poll::Ready(Ok(Some(step)));
        }
        if self.open_channels > 0 {
            return Poll::Pending;
        }
        self.probe.idle.stop(Instant::now);
        Poll::Ready(Ok(None))
    }

    /// [`Gate::advance`] for a caller that will not wait: it drives the I/O if callers do, and
    /// after `Pending` the readiness descriptor is armed.
    #[inline]
    pub(crate) fn advance_now(&mut self) -> Poll<Result<Option<Step>>> {
        let mut step = self.advance();
        if step.is_pending() && self.drive() {
            step = self.advance();
        }
        if step.is_pending() && self.watched {
            self.signals.clear();
            if !self.prepare_to_sleep(None) {
                self.signals.ring();
            }
        }
        step
    }

    fn fail(&mut self, channel: usize, error: Error) -> Poll<Result<Option<Step>>> {
        self.close(channel);
        Poll::Ready(Err(error.on_channel(channel)))
    }

    pub(super) fn close(&mut self, channel: usize) {
        self.open_channels -= usize::from(self.channels[channel].reader.is_some());
        self.channels[channel].close();
    }

    /// Lends the run that the last step reported.
    #[inline]
    pub(crate) fn records(&mut self) -> Records<'_> {
        let channel = self.lent.expect("the last step reported records");
        self.channels[channel].records(channel)
    }

    /// Turns [`Step::Announced`] on.
    pub(crate) fn announce_barriers(&mut self) {
        self.announce = true;
        (0..self.channels.len()).for_each(|channel| self.schedule.push(channel));
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub(crate) fn idle(&mut self, deadline: Option<Instant>) -> bool {
        let needs_io_thread = self.remote && self.signals.caller_drivers().next().is_none();
        let spin = Spin { wait: self.wait, needs_io_thread, bulk: self.bulk, deadline };
        let (Self { schedule, signals, channels, probe, .. }, mut last_seen) = (&mut *self, None);
        let ready = || {
            schedule.watch(channels) || schedule.collect(signals, channels) || {
                signals.caller_drivers().for_each(|caller_driver| caller_driver.drive(true));
                false
            }
        };
        let spun = spin.until(ready, |now| probe.idle.start(*last_seen.insert(now)));
        if spun == Spun::Sleep && self.prepare_to_sleep(None) {
            self.signals.sleep(time_until(deadline));
            last_seen = None;
        }
        // After a spin the last reading will do, and keeps the clock off the path of the record.
        self.probe.idle.stop(|| last_seen.unwrap_or_else(Instant::now));
        match spun {
            Spun::Ready => deadline.is_none_or(|deadline| Instant::now() < deadline),
            Spun::Sleep => true,
            Spun::TimedOut => false,
        }
    }

    /// After `Pending`: has the task woken when a step may be ready.
    pub(crate) fn register(&mut self, cx: &mut Context<'_>) {
        if !self.prepare_to_sleep(Some(cx.waker())) {
            cx.waker().wake_by_ref();
        }
    }

    /// Wakes the registered task, or makes the readiness descriptor readable, at `deadline`.
    pub(crate) fn wake_at(&mut self, deadline: Instant) {
        self.signals.ring_at(deadline);
    }

    fn drive(&self) -> bool {
        self.signals.caller_drivers().map(|caller_driver| caller_driver.drive(true)).count() > 0
    }

    /// False if there is work after all.
    fn prepare_to_sleep(&mut self, task: Option<&Waker>) -> bool {
        self.schedule.stop_polling(&self.channels);
        self.signals.prepare(task);
        if self.schedule.collect(&self.signals, &self.channels) {
            self.signals.cancel();
            return false;
        }
        self.signals.caller_drivers().for_each(|caller_driver| caller_driver.hand_over());
        self.probe.idle.start(Instant::now());
        true
    }
}
