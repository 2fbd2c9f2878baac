//! The loop that all of a gate's reads share: it gives channels their turns until one has something
//! to report.
//!
//! It reports a [`Step`], which borrows nothing from the gate. So a caller can loop over steps, and
//! borrow the records only when it returns.

use std::task::{Context, Poll};
use std::time::Instant;

use tidegate_shm::Glance;
use tidegate_transport::{ChannelReader, Result};

use super::channel::{Channel, Turn};
use super::waiter::Frame;
use super::{Gate, Records};
use crate::Event;
use crate::wait::BUSY_TURNS;

pub(crate) enum Step {
    /// [`Gate::records`] lends them. If it is not called, they are reported again.
    Records {
        channel: usize,
    },
    Event {
        channel: usize,
        event: Event,
    },
    /// A barrier or a cancel marker waits behind a channel's unread data. It is reported for a paused
    /// channel too. If it is next anyway, this may come after it, or not at all.
    Announced {
        channel: usize,
        event: Event,
        follows_end_of_data: bool,
    },
    /// The channel has lost its connection, or has another.
    Connection {
        channel: usize,
        is_up: bool,
    },
}

impl Step {
    pub(crate) fn channel(&self) -> usize {
        let (Self::Records { channel }
        | Self::Connection { channel, .. }
        | Self::Event { channel, .. }
        | Self::Announced { channel, .. }) = self;
        *channel
    }
}

type Advance = Poll<Result<Option<Step>>>;

/// Why a series of turns has stopped.
pub(super) enum Stop {
    /// The gate's run holds records of this channel.
    Records(usize),
    /// This channel's turn takes more than a glance.
    Attention(usize),
    /// Every channel is empty.
    Empty,
}

impl Gate {
    /// The next step, without waiting.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> Advance {
        let stop = self.begin_read()?;
        self.finish_read(stop)
    }

    /// The turns of a read that take only a glance.
    #[inline(always)]
    pub(super) fn begin_read(&mut self) -> Result<Stop> {
        self.check_origin()?;
        self.take_back()?;
        if self.has_changes() {
            self.admit_unless_layered();
        }
        self.scheduler.begin();
        Ok(self.take_turns())
    }

    #[inline(always)]
    pub(super) fn finish_read(&mut self, stop: Stop) -> Advance {
        match stop {
            Stop::Records(channel) => Poll::Ready(Ok(Some(Step::Records { channel }))),
            Stop::Empty if !self.channels.have_ended() => Poll::Pending,
            stop => self.attend(stop),
        }
    }

    #[inline(always)]
    fn take_turns(&mut self) -> Stop {
        while let Some(index) = self.scheduler.next(&self.waiter.signals, &mut self.channels) {
            let channel = self.channels.reading(index);
            match channel.glance() {
                Glance::Records(chunk, alignment) => {
                    self.waiter.on_run(None);
                    self.scheduler.on_progress(channel);
                    self.run.start(chunk, alignment);
                    self.lent = Some(index);
                    return Stop::Records(index);
                }
                Glance::Nothing => self.scheduler.on_empty(channel),
                Glance::Other => return Stop::Attention(index),
            }
        }
        Stop::Empty
    }

    /// Lends the run that the last step reported.
    #[inline(always)]
    pub(crate) fn records(&mut self) -> Records<'_> {
        let channel = self.lent.expect("the last step reported records");
        self.run.lend(channel, &self.channels[channel])
    }

    /// Ends the loan of the last run. Its buffer goes back, unless some of it is unread.
    #[inline(always)]
    pub(super) fn take_back(&mut self) -> Result<()> {
        match self.lent.take() {
            Some(channel) if self.run.is_spent() => self.channels.reading(channel).release(),
            Some(channel) => self.return_run(channel).map_err(|error| self.fail(channel, error))?,
            None => {}
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn return_run(&mut self, channel: usize) -> Result<()> {
        let run = std::mem::take(&mut *self.run);
        self.channels.change(channel, |channel| channel.take_back(run))
    }

    /// Goes on with a read whose turns have stopped.
    #[inline(never)]
    fn attend(&mut self, mut stop: Stop) -> Advance {
        let mut busy_turns = 0;
        loop {
            match stop {
                Stop::Records(channel) => return Poll::Ready(Ok(Some(Step::Records { channel }))),
                Stop::Attention(channel) => {
                    if let Some(step) = self.finish_turn(channel, &mut busy_turns)? {
                        return Poll::Ready(Ok(Some(step)));
                    }
                }
                Stop::Empty
                    if self.channels.have_ended() && !self.members.keep_open && !self.has_changes() =>
                {
                    self.waiter.idle.stop(Instant::now);
                    return Poll::Ready(Ok(None));
                }
                Stop::Empty => return Poll::Pending,
            }
            if busy_turns == BUSY_TURNS {
                return Poll::Pending;
            }
            stop = self.take_turns();
        }
    }

    fn report_run(&mut self, channel: usize) -> Step {
        self.scheduler.on_progress(self.channels.reading(channel));
        self.lent = Some(channel);
        let io_thread = self.channels[channel].reader().and_then(ChannelReader::io_thread);
        self.waiter.on_run(io_thread.map(|io_thread| Frame { bytes: self.run.unread_bytes(), io_thread }));
        Step::Records { channel }
    }

    /// `None` if the turn has nothing to report.
    fn finish_turn(&mut self, channel: usize, busy_turns: &mut usize) -> Result<Option<Step>> {
        let step = match self.channels.change(channel, Channel::attend) {
            Ok(Turn::Records(chunk)) => {
                self.run.start(chunk, self.channels[channel].reader().map_or(0, ChannelReader::alignment));
                return Ok(Some(self.report_run(channel)));
            }
            Ok(Turn::Run(run)) => {
                *self.run = run;
                return Ok(Some(self.report_run(channel)));
            }
            Ok(Turn::Empty) => {
                self.scheduler.on_empty(&self.channels[channel]);
                return Ok(None);
            }
            Ok(Turn::Busy) => {
                self.scheduler.on_progress(self.channels.reading(channel));
                *busy_turns += 1;
                return Ok(None);
            }
            Ok(Turn::Event(event)) => Ok(Step::Event { channel, event }),
            Ok(Turn::Announced { event, follows_end_of_data }) => {
                Ok(Step::Announced { channel, event, follows_end_of_data })
            }
            Ok(Turn::Connection { is_up }) => Ok(Step::Connection { channel, is_up }),
            Ok(Turn::End) => {
                self.retire(channel, None);
                if !self.members.is_layered && self.acknowledge_end(channel, true) {
                    self.scheduler.begin();
                    return Ok(None);
                }
                Ok(Step::Event { channel, event: Event::End })
            }
            Ok(Turn::Acknowledged { reports_end }) => {
                self.members.on_gone(channel);
                if !reports_end {
                    self.scheduler.begin();
                    return Ok(None);
                }
                Ok(Step::Event { channel, event: Event::End })
            }
            Ok(Turn::EarlierError(error)) => Err(error),
            Err(error) => Err(self.fail(channel, error)),
        };
        self.scheduler.on_progress(self.channels.reading(channel));
        self.waiter.idle.stop(Instant::now);
        step.map(Some)
    }

    /// [`Gate::advance`] for a caller that will not wait. On a caller-driven node it also does the
    /// I/O. After `Pending` the readiness descriptor is armed.
    #[inline]
    pub(crate) fn advance_now(&mut self) -> Advance {
        let mut may_drive = true;
        loop {
            match self.advance() {
                Poll::Pending if std::mem::take(&mut may_drive) && self.waiter.drive() => {}
                Poll::Pending => {
                    self.arm_descriptor();
                    return Poll::Pending;
                }
                step => return step,
            }
        }
    }

    /// Makes the readiness descriptor, if there is one, unreadable until a step may be ready.
    #[inline]
    pub(crate) fn arm_descriptor(&mut self) {
        if self.waiter.signals.is_watched() {
            self.waiter.arm_descriptor(&mut self.scheduler, &self.channels);
        }
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub(crate) fn wait_until(&mut self, deadline: Option<Instant>) -> bool {
        self.waiter.block(&mut self.scheduler, &self.channels, deadline)
    }

    /// After `Pending`: arranges for the task to be woken when a step may be ready.
    pub(crate) fn register(&mut self, cx: &mut Context<'_>) {
        self.waiter.register(&mut self.scheduler, &self.channels, cx);
    }
}
