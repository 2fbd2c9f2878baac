//! What an [`Input`](crate::Input) needs from its gate besides the steps of
//! [`reading`](super::reading).

use std::task::{Poll, Waker};
use std::time::Instant;

use tidegate_transport::{Hold, Position, PositionKind};

use super::channel::Returned;
use super::records::Run;
use super::saved_run::{SavedRun, aligned_copy};
use super::signals::Interrupt;
use super::{Gate, Records};

impl Gate {
    /// A layer that owns the gate calls [`Gate::admit`], [`Gate::acknowledge_end`] and
    /// [`Gate::free_numbers`] itself.
    pub(crate) fn set_layered(&mut self, layered: bool) {
        (self.members.is_layered, self.waiter.woken) = (layered, None);
    }

    /// Lets handles use the numbers of the added channels that have ended.
    pub(crate) fn free_numbers(&mut self) {
        self.members.free_numbers();
    }

    /// Whether all that is left to wait for is that acknowledgements leave the process.
    #[inline]
    pub(crate) fn only_acknowledges(&self) -> bool {
        self.channels.only_acknowledge()
    }

    /// The number of channels that were admitted.
    pub(crate) fn admitted_channels(&self) -> usize {
        self.channels.len()
    }

    pub(crate) fn is_open(&self, channel: usize) -> bool {
        self.channels.get(channel).is_some_and(|channel| channel.is_open())
    }

    /// The channel's position, if it is known to be stored.
    pub(crate) fn log_position(&self, channel: usize) -> Option<Position> {
        let position = self.position(channel).filter(|_| self.subscribed_at(channel).is_none());
        position.filter(|&position| matches!(position.into(), PositionKind::Exact(_)))
    }

    /// Whether the channel has only the position that it asked for, and so may yet turn out to be shared.
    pub(crate) fn lacks_place(&self, channel: usize) -> bool {
        self.channels[channel].reader().is_some_and(|reader| !reader.has_place())
    }

    /// Where the channel was asked to start, if it is known to read a shared partition.
    pub(crate) fn subscribed_at(&self, channel: usize) -> Option<Position> {
        self.channels[channel].subscribed_at()
    }

    /// Whether the channel's barrier `id` survives a power cut. After `Pending` the channel is signalled. The
    /// end of a stored channel is durable when it comes.
    pub(crate) fn is_durable(&self, channel: usize, id: u64) -> Poll<bool> {
        self.channels[channel].reader().map_or(Poll::Ready(true), |reader| reader.handle().is_durable(id))
    }

    /// Asks the channel's store to keep its log from `position` on for a checkpoint. [`Gate::is_durable`] then
    /// waits for that too.
    pub(crate) fn hold(&self, channel: usize, checkpoint: u64, position: Position) {
        if let (Some(reader), PositionKind::Exact(position)) =
            (self.channels[channel].reader(), position.into())
        {
            reader.handle().hold(Hold { checkpoint, position });
        }
    }

    pub(crate) fn is_paused(&self, channel: usize) -> bool {
        self.channels[channel].is_paused()
    }

    pub(crate) fn set_paused(&mut self, channel: usize, paused: bool) {
        if self.channels.reading(channel).set_paused(paused) {
            self.scheduler.activate(channel);
        }
    }

    /// Whether the channel's barriers and cancel markers are reported ahead of its data, as
    /// [`Step::Announced`](super::Step::Announced).
    pub(crate) fn set_announces(&mut self, channel: usize, announces: bool) {
        if self.channels.reading(channel).set_announces(announces) {
            self.scheduler.activate(channel);
        }
    }

    pub(crate) fn limit(&self, channel: usize) -> Option<usize> {
        self.channels[channel].limit_bytes()
    }

    pub(crate) fn set_limit(&mut self, channel: usize, bytes: Option<usize>) {
        self.channels.reading(channel).set_limit(bytes);
    }

    /// Takes back what the layer has read of `channel` and not used. It is read again first.
    pub(crate) fn give_back(&mut self, channel: usize, items: impl IntoIterator<Item = Returned>) {
        self.end_loan();
        self.channels.change(channel, |channel| channel.give_back(items));
        self.scheduler.activate(channel);
    }

    /// What is unread of the run that the last step reported.
    #[inline]
    pub(crate) fn unread_bytes(&self) -> usize {
        self.run.unread_bytes()
    }

    /// Consumes the run that the last step reported, and returns a copy of it.
    pub(crate) fn copy_run(&mut self) -> SavedRun {
        let records = self.records();
        let (channel, (framed, alignment)) = (records.channel(), records.framed());
        // Counting also finds a malformed run, which fails the channel at the next step.
        let run =
            SavedRun { framed: aligned_copy(framed, alignment), records: records.count() as u32, alignment };
        self.channels[channel].probe().count_copy(run.framed.len());
        run
    }

    /// Lends a run that the layer holds as records of `channel`.
    pub(crate) fn lend<'a>(&'a self, channel: usize, run: &'a mut Run) -> Records<'a> {
        run.lend(channel, &self.channels[channel])
    }

    /// Tells the metrics the id and the beginning of the oldest checkpoint that has no outcome.
    pub(crate) fn set_checkpoint(&self, checkpoint: Option<(u64, Instant)>) {
        self.probe.set_checkpoint(checkpoint);
    }

    /// Tells the metrics whether that checkpoint waits for `channel`.
    pub(crate) fn set_awaited(&self, channel: usize, is_awaited: bool) {
        self.channels[channel].probe().set_awaited(is_awaited);
    }

    /// A waker that ends every kind of wait on the gate, until [`Gate::clear_wake_ups`].
    pub(crate) fn waker(&mut self) -> Waker {
        let waiter = &mut *self.waiter;
        waiter.woken.get_or_insert_with(|| Interrupt::new(waiter.signals.doorbell().clone())).clone().into()
    }

    /// Call it before polling what [`Gate::waker`] was given to.
    #[inline]
    pub(crate) fn clear_wake_ups(&self) {
        self.waiter.woken.iter().for_each(|woken| woken.clear());
    }

    /// Wakes the task or the event loop that waits for the gate, if there is one.
    pub(crate) fn wake(&self) {
        self.waiter.signals.doorbell().ring();
    }

    /// Wakes the registered task, or makes the readiness descriptor readable, at `deadline`.
    pub(crate) fn wake_at(&mut self, deadline: Instant) {
        self.waiter.signals.ring_at(deadline);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::Duration;

    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn an_alarm_that_rang_just_before_a_sleep_rings_again() {
        let node = crate::Node::builder().start().unwrap();
        let mut gate = node.gate().unknown_channel("p", 0).open().unwrap();
        let fd = gate.readiness_fd().unwrap();
        let await_ring =
            || assert_eq!(poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], 30_000u16), Ok(1));
        let deadline = loop {
            assert!(gate.try_next().is_pending());
            let deadline = Instant::now() + Duration::from_millis(10);
            gate.wake_at(deadline);
            if Instant::now() < deadline {
                break deadline;
            }
        };
        await_ring();
        assert!(gate.try_next().is_pending());
        gate.wake_at(deadline);
        await_ring();
    }
}
