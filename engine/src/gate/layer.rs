//! What an [`Input`](crate::Input) needs from its gate besides the steps of
//! [`reading`](super::reading).

use std::task::Waker;
use std::time::Instant;

use super::channel::Returned;
use super::records::Run;
use super::saved_run::{SavedRun, aligned_copy};
use super::signals::Interrupt;
use super::table::Ending;
use super::{Gate, Records};

impl Gate {
    /// A layer that owns the gate calls [`Gate::admit`] and [`Gate::acknowledge_end`] itself.
    pub(crate) fn set_layered(&mut self, layered: bool) {
        (self.layered, self.woken) = (layered, None);
    }

    /// The number of channels that were admitted.
    pub(crate) fn admitted_channels(&self) -> usize {
        self.channels.len()
    }

    pub(crate) fn is_open(&self, channel: usize) -> bool {
        self.channels.get(channel).is_some_and(|channel| channel.is_open())
    }

    pub(crate) fn is_paused(&self, channel: usize) -> bool {
        self.channels[channel].paused
    }

    pub(crate) fn set_paused(&mut self, channel: usize, paused: bool) {
        if std::mem::replace(&mut self.channels[channel].paused, paused) && !paused {
            self.schedule.push(channel);
        }
    }

    /// Whether the channel's barriers are reported ahead of its data, as
    /// [`Step::Announced`](super::Step::Announced).
    pub(crate) fn set_announces(&mut self, channel: usize, announces: bool) {
        if !std::mem::replace(&mut self.channels[channel].announces, announces) && announces {
            self.schedule.push(channel);
        }
    }

    pub(crate) fn limit(&self, channel: usize) -> Option<usize> {
        self.channels[channel].limit_bytes()
    }

    pub(crate) fn set_limit(&mut self, channel: usize, bytes: Option<usize>) {
        self.channels[channel].set_limit(bytes);
    }

    pub(crate) fn cancel_channel(&mut self, channel: usize) {
        self.close(channel, Ending::Closed);
    }

    /// Takes back what the layer has read of `channel` and not used. It is read again first.
    pub(crate) fn give_back(&mut self, channel: usize, items: impl IntoIterator<Item = Returned>) {
        let state = &mut self.channels[channel];
        let was_open = state.is_open();
        state.give_back(items);
        self.open_channels += usize::from(!was_open && state.is_open());
        self.schedule.push(channel);
    }

    /// What is unread of the run that the last step reported.
    #[inline]
    pub(crate) fn unread_bytes(&self) -> usize {
        self.lent.and_then(|channel| self.channels[channel].run.as_ref()).map_or(0, Run::unread_bytes)
    }

    /// Consumes the run that the last step reported, and returns a copy of it.
    pub(crate) fn copy_run(&mut self) -> SavedRun {
        let records = self.records();
        let (channel, (framed, alignment)) = (records.channel(), records.framed());
        // Counting also finds a malformed run, which fails the channel at the next step.
        let run =
            SavedRun { framed: aligned_copy(framed, alignment), records: records.count() as u32, alignment };
        self.channels[channel].probe.count_copy(run.framed.len());
        run
    }

    /// Lends a run that the layer holds as records of `channel`.
    pub(crate) fn lend<'a>(&'a self, channel: usize, run: &'a Run) -> Records<'a> {
        run.lend(channel, None, &self.channels[channel].probe)
    }

    /// Starts or stops the alignment time of the gate's metrics.
    pub(crate) fn set_aligning(&self, aligning: bool, now: Instant) {
        if aligning { self.probe.alignment.start(now) } else { self.probe.alignment.stop(|| now) }
    }

    /// A waker that ends every kind of wait on the gate, until [`Gate::clear_wake_ups`].
    pub(crate) fn waker(&mut self) -> Waker {
        self.woken.get_or_insert_with(|| Interrupt::new(self.signals.doorbell().clone())).clone().into()
    }

    /// Call it before polling what [`Gate::waker`] was given to.
    #[inline]
    pub(crate) fn clear_wake_ups(&self) {
        self.woken.iter().for_each(|woken| woken.clear());
    }

    /// Wakes the task or the event loop that waits for the gate, if there is one.
    pub(crate) fn wake(&self) {
        self.signals.doorbell().ring();
    }
}
