//! The loop that all of a gate's reads share: it gives channels their turns until one has something
//! to report.
//!
//! It reports a [`Step`], which borrows nothing from the gate. So a caller can loop over steps, and
//! borrow the records only when it returns.

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::{Context, Poll};
use std::time::Instant;

use tidegate_shm::{Chunk, DATA};
use tidegate_transport::{ChannelReader, Result};

use super::channel::{Read, Turn};
use super::waiter::Frame;
use super::{Gate, Records};
use crate::Event;

/// A read returns `Pending` after this many turns that report nothing, such as parts of a large
/// record, so that it does not keep the caller's thread for long.
const BUSY_TURNS: usize = 64;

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
}

impl Step {
    pub(crate) fn channel(&self) -> usize {
        let (Self::Records { channel } | Self::Event { channel, .. } | Self::Announced { channel, .. }) =
            self;
        *channel
    }
}

type Advance = Poll<Result<Option<Step>>>;

impl Gate {
    /// The next step, without waiting.
    pub(crate) fn advance(&mut self) -> Advance {
        self.check_origin()?;
        self.take_back()?;
        if self.has_changes() && !self.members.is_layered {
            self.admit_all();
        }
        let mut busy_turns = 0;
        self.scheduler.begin();
        while let Some(index) = self.scheduler.next(&self.waiter.signals, &mut self.channels) {
            let channel = self.channels.reading(index);
            match channel.read() {
                Some(Ok(Some(chunk @ Chunk { tag: DATA, value: 0, .. }))) => {
                    return self.start_run(index, chunk);
                }
                Some(Ok(None)) => self.scheduler.on_empty(channel),
                read => {
                    if let Break(step) = self.attend(index, read, &mut busy_turns) {
                        return step;
                    }
                }
            }
        }
        if !self.channels.have_ended() || self.members.keep_open || self.has_changes() {
            return Poll::Pending;
        }
        self.waiter.idle.stop(Instant::now);
        Poll::Ready(Ok(None))
    }

    /// Reports `chunk`, which is the current one of `channel`.
    #[inline(always)]
    fn start_run(&mut self, channel: usize, chunk: Chunk) -> Advance {
        self.run.start(chunk, self.channels[channel].reader().map_or(0, ChannelReader::alignment));
        self.report_run(channel)
    }

    #[inline(always)]
    fn report_run(&mut self, channel: usize) -> Advance {
        self.lent = Some(channel);
        self.scheduler.on_progress();
        let io_thread = self.channels[channel].reader().and_then(ChannelReader::io_thread);
        self.waiter.on_run(io_thread.map(|io_thread| Frame { bytes: self.run.unread_bytes(), io_thread }));
        Poll::Ready(Ok(Some(Step::Records { channel })))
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

    /// Finishes a turn that is more than reading whole records or finding none.
    #[inline(never)]
    fn attend(&mut self, channel: usize, read: Option<Read>, busy_turns: &mut usize) -> ControlFlow<Advance> {
        let step = match self.channels.change(channel, |channel| channel.attend(read)) {
            Ok(Turn::Records(chunk)) => return Break(self.start_run(channel, chunk)),
            Ok(Turn::Run(run)) => {
                *self.run = run;
                return Break(self.report_run(channel));
            }
            Ok(Turn::Empty) => {
                self.scheduler.on_empty(&self.channels[channel]);
                return Continue(());
            }
            Ok(Turn::Busy) => {
                self.scheduler.on_progress();
                *busy_turns += 1;
                return if *busy_turns < BUSY_TURNS { Continue(()) } else { Break(Poll::Pending) };
            }
            Ok(Turn::Event(event)) => Ok(Step::Event { channel, event }),
            Ok(Turn::Announced { event, follows_end_of_data }) => {
                Ok(Step::Announced { channel, event, follows_end_of_data })
            }
            Ok(Turn::End) => {
                self.retire(channel, None);
                if !self.members.is_layered && self.acknowledge_end(channel, true) {
                    return Continue(());
                }
                Ok(Step::Event { channel, event: Event::End })
            }
            Ok(Turn::Acknowledged { reports_end }) => {
                self.members.on_gone(channel);
                if !reports_end {
                    return Continue(());
                }
                Ok(Step::Event { channel, event: Event::End })
            }
            Ok(Turn::EarlierError(error)) => Err(error),
            Err(error) => Err(self.fail(channel, error)),
        };
        self.scheduler.on_progress();
        self.waiter.idle.stop(Instant::now);
        Break(Poll::Ready(step.map(Some)))
    }

    /// [`Gate::advance`] for a caller that will not wait. On a caller-driven node it also does the
    /// I/O. After `Pending` the readiness descriptor is armed.
    #[inline]
    pub(crate) fn advance_now(&mut self) -> Advance {
        let mut step = self.advance();
        if step.is_pending() && self.waiter.drive() {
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
