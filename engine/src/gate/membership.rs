//! Channels joining a running gate, and leaving it.

use tidegate_transport::{Error, ErrorExt, ErrorKind, lock};

use super::Gate;
use super::channel::{Channel, Returned};
use super::signals::SetId;
use super::table::{Ending, Joining};

/// A channel that has just joined the gate: a new one, or the replacement of a failed one.
pub(crate) struct Admitted {
    pub(crate) channel: usize,
    pub(crate) subpartition: usize,
}

impl Gate {
    /// Whether a handle has changed something that [`Gate::admit`] has not seen.
    #[inline]
    pub(crate) fn has_changes(&self) -> bool {
        self.table.changed.is_raised()
    }

    /// Takes in one channel that a handle has added or replaced.
    #[cold]
    pub(crate) fn admit(&mut self) -> Option<Admitted> {
        let mut table = lock(&self.table.shared);
        self.keep_open = table.keep_open;
        let Some(Joining { number, channel: new, probe }) = table.joining.pop_front() else {
            self.table.changed.clear();
            return None;
        };
        drop(table);
        if number == self.channels.len() {
            self.channels.push_back(Channel::new(probe, new.budget));
        }
        let (channel, handle) = (&mut self.channels[number], new.reader.handle().clone());
        self.open_channels += usize::from(!channel.is_open());
        let added = self.signals.add_channel(number, &new.ready, handle.index(), &new.node);
        channel.attach(new.reader, added.is_ok().then(|| SetId::of(&new.ready)));
        if let Err(error) = added {
            channel.give_back([Returned::Error(Error::os("add a channel", &error))]);
        }
        self.schedule.push(number);
        Some(Admitted { channel: number, subpartition: handle.subpartition })
    }

    pub(crate) fn admit_all(&mut self) {
        while self.admit().is_some() {}
    }

    /// Ends `channel` with `error`, and returns the error as the caller gets it.
    #[cold]
    pub(super) fn fail(&mut self, channel: usize, error: Error) -> Error {
        let position = Some(self.channels[channel].records_taken());
        let position = position.filter(|_| error.kind() != ErrorKind::Protocol);
        let next = self.channels[channel].next_in_stream();
        self.close(channel, Ending::Failed { position, next });
        error.on_channel(channel)
    }

    /// Frees all that `channel` holds. If its producer has not finished, that cancels it.
    pub(super) fn close(&mut self, channel: usize, how: Ending) {
        self.open_channels -= usize::from(self.channels[channel].is_open());
        self.acknowledging_channels -= usize::from(self.channels[channel].is_acknowledging());
        self.channels[channel].close();
        self.stop_listening(channel);
        self.retire(channel, how);
    }

    /// Tells the producer that everything up to the channel's end has been read. True if that news has
    /// yet to leave the process. The channel then stays open until it has, and with `reports_end` it
    /// reports its end then.
    #[cold]
    pub(crate) fn acknowledge_end(&mut self, channel: usize, reports_end: bool) -> bool {
        let state = &mut self.channels[channel];
        let was_open = state.is_open();
        if self.defers_acknowledgements {
            self.unacknowledged.push(channel);
            return false;
        }
        let is_leaving = state.acknowledge_end(reports_end);
        self.open_channels += usize::from(is_leaving && !was_open);
        self.acknowledging_channels += usize::from(is_leaving);
        if !is_leaving {
            self.stop_listening(channel);
        }
        is_leaving
    }

    /// Whether all that is left to wait for is that acknowledgements leave the process.
    #[inline]
    pub(crate) fn only_acknowledges(&self) -> bool {
        self.acknowledging_channels > 0 && self.acknowledging_channels == self.open_channels
    }

    pub(super) fn stop_listening(&mut self, channel: usize) {
        self.channels[channel].signal_set.take().into_iter().for_each(|set| self.signals.remove_channel(set));
    }

    /// Tells the handles that a channel has ended.
    #[cold]
    pub(super) fn retire(&mut self, channel: usize, how: Ending) {
        let state = &mut self.channels[channel];
        let mut table = lock(&self.table.shared);
        table.channels[channel].end(how);
        state.probe.end();
        // A replacement can be on its way when the failed channel is cancelled.
        table.joining.retain(|joining| joining.number != channel);
    }
}
