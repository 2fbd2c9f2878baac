//! The loop that all of a gate's reads share: it gives channels their turns until one has something
//! to report, and waits when none has.
//!
//! It reports a [`Step`], which borrows nothing from the gate. So a caller can loop over steps, and
//! borrow the records only when it returns.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tidegate_transport::Result;

use super::channel::Turn;
use super::signals::Interrupt;
use super::table::{Ending, TableOwner};
use super::{Gate, Records};
use crate::wait::{Spin, Spun, time_until};
use crate::{Barrier, Event};

/// A read returns `Pending` after this many turns that report nothing, such as parts of a large
/// record, so that it does not keep the caller's thread for long.
const BUSY_TURNS: usize = 64;
/// A frame of at least this size comes from a full buffer, so a bulk transfer is under way.
const BULK_BYTES: usize = 96 << 10;
/// About what an I/O thread receives in a millisecond, if it has a core to itself and the data is encrypted.
const BURST_BYTES: usize = 512 << 10;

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
    Announced {
        channel: usize,
        barrier: Barrier,
        follows_end_of_data: bool,
    },
}

impl Gate {
    /// The next step, without waiting.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> Poll<Result<Option<Step>>> {
        match self.short_turn() {
            Some(channel) => Poll::Ready(Ok(Some(Step::Records { channel }))),
            None => self.take_turns(),
        }
    }

    /// A record that an idle gate has waited for skips the schedule. Its channel joins the queue
    /// afterwards, so the next step looks at every channel again.
    #[inline(always)]
    fn short_turn(&mut self) -> Option<usize> {
        let channel = self.schedule.latest_when_idle()?;
        if self.channels.origin().is_inherited() || !self.channels[channel].short_turn() {
            return None;
        }
        self.note_run(channel, None);
        self.end_turn(channel);
        Some(channel)
    }

    /// Notes the run that `channel` has just started. `frame_bytes` is `None` for a local channel.
    #[inline(always)]
    fn note_run(&mut self, channel: usize, frame_bytes: Option<usize>) {
        let remote_bytes = frame_bytes.unwrap_or(0);
        (self.remote, self.bulk) = (frame_bytes.is_some(), remote_bytes >= BULK_BYTES);
        self.burst_bytes = self.burst_bytes.saturating_add(remote_bytes);
        self.lent = Some(channel);
        self.pace.count_run();
    }

    /// Queues `channel` again after a turn that has a step to report.
    #[inline(always)]
    fn end_turn(&mut self, channel: usize) {
        self.schedule.push(channel);
        self.probe.idle.stop(Instant::now);
    }

    #[inline]
    fn take_turns(&mut self) -> Poll<Result<Option<Step>>> {
        self.check_origin()?;
        if let Some(channel) = self.lent.take()
            && let Err(error) = self.channels[channel].release_if_read()
        {
            return Poll::Ready(Err(self.fail(channel, error)));
        }
        if self.has_changes() && !self.layered {
            self.admit_all();
        }
        let mut busy_turns = 0;
        while busy_turns < BUSY_TURNS
            && let Some(channel) = self.schedule.next(&self.signals, &self.channels)
        {
            let state = &mut self.channels[channel];
            let was_open = state.is_open();
            let turn = state.release_if_read().and_then(|()| state.turn());
            self.open_channels -= usize::from(was_open && !state.is_open());
            let step = match turn {
                Err(error) => return Poll::Ready(Err(self.fail(channel, error))),
                Ok(Turn::EarlierError(error)) => {
                    self.schedule.push(channel);
                    return Poll::Ready(Err(*error));
                }
                Ok(Turn::Empty) => {
                    // A paused ring needs watching only if its barriers are to be announced.
                    if !state.paused || state.announces {
                        self.schedule.poll_when_empty(channel, &self.channels);
                    }
                    continue;
                }
                Ok(Turn::Busy) => {
                    busy_turns += 1;
                    self.schedule.push(channel);
                    continue;
                }
                Ok(Turn::Records) => {
                    let remote = state.reader.as_ref().filter(|reader| !reader.is_local());
                    let frame_bytes = remote.map(|reader| reader.bytes().len());
                    self.note_run(channel, frame_bytes);
                    Step::Records { channel }
                }
                Ok(Turn::Event(event)) => Step::Event { channel, event },
                Ok(Turn::End) => {
                    self.retire(channel, Ending::Closed);
                    if !self.layered && self.acknowledge_end(channel, true) {
                        continue;
                    }
                    Step::Event { channel, event: Event::End }
                }
                Ok(Turn::Acknowledged { reports_end }) => {
                    self.acknowledging_channels -= 1;
                    self.stop_listening(channel);
                    if !reports_end {
                        continue;
                    }
                    Step::Event { channel, event: Event::End }
                }
                Ok(Turn::Announced { barrier, follows_end_of_data }) => {
                    Step::Announced { channel, barrier, follows_end_of_data }
                }
            };
            self.end_turn(channel);
            return Poll::Ready(Ok(Some(step)));
        }
        if self.open_channels > 0 || self.keep_open || self.has_changes() {
            return Poll::Pending;
        }
        self.probe.idle.stop(Instant::now);
        Poll::Ready(Ok(None))
    }

    /// [`Gate::advance`] for a caller that will not wait. On a caller-driven node it also does the
    /// I/O. After `Pending` the readiness descriptor is armed.
    #[inline]
    pub(crate) fn advance_now(&mut self) -> Poll<Result<Option<Step>>> {
        let mut step = self.advance();
        if step.is_pending() && self.drive() {
            step = self.advance();
        }
        if step.is_pending() {
            self.arm_descriptor();
        }
        step
    }

    /// Makes the readiness descriptor, if there is one, unreadable until a step may be ready.
    #[inline]
    pub(crate) fn arm_descriptor(&mut self) {
        if self.signals.is_watched() {
            self.signals.clear();
            if !self.prepare_to_sleep(None) {
                self.signals.doorbell().ring_always();
            }
        }
    }

    /// Lends the run that the last step reported.
    #[inline(always)]
    pub(crate) fn records(&mut self) -> Records<'_> {
        let channel = self.lent.expect("the last step reported records");
        self.channels[channel].records(channel)
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub(crate) fn wait_until(&mut self, deadline: Option<Instant>) -> bool {
        let needs_io_thread = self.remote && self.signals.caller_drivers().next().is_none();
        let after_burst = std::mem::take(&mut self.burst_bytes) >= BURST_BYTES;
        let spin = Spin { wait: self.wait, needs_io_thread, bulk: self.bulk, after_burst, deadline };
        let (Self { schedule, signals, channels, table, woken, probe, .. }, mut last_seen) =
            (&mut *self, None);
        let ready = || {
            schedule.poll_latest(channels)
                || schedule.collect(signals, channels)
                || is_interrupted(table, woken)
                || {
                    signals.caller_drivers().for_each(|caller_driver| caller_driver.drive(true));
                    false
                }
        };
        let spun = spin.until(ready, |now| probe.idle.start(*last_seen.insert(now)));
        if spun == Spun::Sleep && self.prepare_to_sleep(None) {
            self.signals.sleep(time_until(deadline));
            last_seen = None;
        }
        // After a spin, reuse its last reading of the clock, so that the record does not wait for another.
        self.probe.idle.stop(|| last_seen.unwrap_or_else(Instant::now));
        match spun {
            Spun::Ready => deadline.is_none_or(|deadline| Instant::now() < deadline),
            Spun::Sleep => true,
            Spun::TimedOut => false,
        }
    }

    /// After `Pending`: arranges for the task to be woken when a step may be ready.
    pub(crate) fn register(&mut self, cx: &mut Context<'_>) {
        if self.should_yield() || !self.prepare_to_sleep(Some(cx.waker())) {
            cx.waker().wake_by_ref();
        }
    }

    /// Only local channels gain from it. A remote one needs the core for its I/O.
    fn should_yield(&mut self) -> bool {
        if self.remote || self.signals.caller_drivers().next().is_some() {
            return false;
        }
        let now = Instant::now();
        self.probe.idle.start(now);
        self.pace.expects_run(now)
    }

    /// Wakes the registered task, or makes the readiness descriptor readable, at `deadline`.
    pub(crate) fn wake_at(&mut self, deadline: Instant) {
        self.signals.ring_at(deadline);
    }

    fn drive(&self) -> bool {
        self.signals.caller_drivers().map(|caller_driver| caller_driver.drive(true)).count() > 0
    }

    /// Asks every producer for a wake-up. False if there is work after all, so no sleep may follow.
    fn prepare_to_sleep(&mut self, task: Option<&Waker>) -> bool {
        self.schedule.stop_polling(&self.channels);
        self.signals.prepare_to_sleep(task);
        if self.schedule.collect(&self.signals, &self.channels) || is_interrupted(&self.table, &self.woken) {
            self.signals.cancel_sleep();
            return false;
        }
        self.signals.caller_drivers().for_each(|caller_driver| caller_driver.hand_over());
        self.probe.idle.start(Instant::now());
        true
    }
}

#[inline]
fn is_interrupted(table: &TableOwner, woken: &Option<Arc<Interrupt>>) -> bool {
    table.changed.is_raised() || woken.as_ref().is_some_and(|woken| woken.is_raised())
}
