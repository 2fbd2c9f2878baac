//! Channels joining a running gate, and leaving it.

use tidegate_transport::{ChannelSpec, Error, ErrorExt, ErrorKind, Position, lock};

use super::Gate;
use super::channel::{Channel, Returned};
use super::table::{Failure, Joining};
use crate::Event;

/// A channel that has just joined the gate.
pub(crate) struct Admitted {
    /// The next number, or that of a channel that has ended.
    pub(crate) channel: usize,
    pub(crate) partition: String,
    pub(crate) subpartition: usize,
    /// It goes on from the failed channel of that number.
    pub(crate) replaces: bool,
}

impl Gate {
    /// Whether a handle has changed something that [`Gate::admit`] has not seen.
    #[inline(always)]
    pub(crate) fn has_changes(&self) -> bool {
        self.waiter.changed.is_raised()
    }

    /// Takes in one channel that a handle has added or replaced.
    #[cold]
    pub(crate) fn admit(&mut self) -> Option<Admitted> {
        let mut table = lock(&self.members.table);
        let (keep_open, joining) = (table.keep_open, table.joining.pop_front());
        if joining.is_none() {
            self.waiter.changed.clear();
        }
        drop(table);
        self.members.keep_open = keep_open;
        let Joining { number, replaces, reader, probe, budget } = joining?;
        let (partition, subpartition) = (reader.handle().partition.clone(), reader.handle().subpartition);
        if replaces {
            self.channels.change(number, |channel| channel.replace(reader));
        } else {
            self.channels.put(number, Channel::new(reader, probe, budget));
            self.members.on_added(number);
        }
        self.scheduler.activate(number);
        Some(Admitted { channel: number, partition, subpartition, replaces })
    }

    #[cold]
    pub(super) fn admit_unless_layered(&mut self) {
        while !self.members.is_layered && self.admit().is_some() {}
    }

    #[cold]
    pub(crate) fn admit_all(&mut self) {
        while self.admit().is_some() {}
    }

    /// Ends `channel` with `error`, and returns the error as the caller gets it.
    #[cold]
    pub(super) fn fail(&mut self, channel: usize, error: Error) -> Error {
        let taken = self.channels[channel].probe().records();
        let next = self.channels.change(channel, |channel| channel.next_in_stream(taken));
        let records = Some(taken).filter(|_| error.kind() != ErrorKind::Protocol);
        self.channels.change(channel, Channel::close);
        self.retire(channel, Some(Failure { records, next }));
        error.on_channel(channel)
    }

    /// Frees all that `channel` holds. If its producer has not finished, that cancels it.
    pub(crate) fn cancel_channel(&mut self, channel: usize) {
        self.end_loan();
        self.channels.change(channel, Channel::close);
        self.retire(channel, None);
        self.members.unacknowledged.iter_mut().for_each(|ended| ended.retain(|&other| other != channel));
        self.members.on_gone(channel);
    }

    /// Cancels `channel`, and reports its end in place of anything else.
    pub(crate) fn finish_channel(&mut self, channel: usize) {
        self.end_loan();
        self.channels.change(channel, Channel::close);
        self.give_back(channel, [Returned::Event(Event::End)]);
    }

    /// Drops what the stored `channel` has brought, or its error, and asks for it again from `start` on.
    #[cold]
    pub(crate) fn reopen(&mut self, channel: usize, start: Position) {
        self.end_loan();
        let (partition, subpartition) = self.channels[channel].probe().source();
        let mut table = lock(&self.members.table);
        let address = table.channels[channel].address();
        let source = ChannelSpec { start: Some(start), ..ChannelSpec::new(address, partition, subpartition) };
        let opened =
            table.open_channel(channel, true, source, &self.probe).map(|()| table.joining.pop_back());
        drop(table);
        self.channels.change(channel, |channel| {
            channel.close();
            match opened {
                Ok(joining) => channel.replace(joining.expect("it was just opened").reader),
                Err(error) => channel.give_back([Returned::Error(error)]),
            }
        });
        self.scheduler.activate(channel);
    }

    /// Takes the last run back outside a read. If it was malformed, its channel fails at its next turn.
    pub(super) fn end_loan(&mut self) {
        if let Some(channel) = self.lent.take()
            && let Err(error) = self.return_run(channel)
        {
            self.channels.change(channel, |channel| channel.give_back([Returned::Error(error)]));
        }
    }

    /// Tells the handles that a channel has ended.
    #[cold]
    pub(super) fn retire(&mut self, channel: usize, failure: Option<Failure>) {
        let mut table = lock(&self.members.table);
        table.channels[channel].end(failure);
        self.channels[channel].probe().end();
        // A replacement can be on its way when the failed channel is cancelled.
        table.joining.retain(|joining| joining.number != channel);
    }

    /// Tells the producer that everything up to the channel's end has been read, unless that is deferred. True
    /// if the news has yet to leave the process. The channel then stays open until it has, and with
    /// `reports_end` it reports its end then.
    #[cold]
    pub(crate) fn acknowledge_end(&mut self, channel: usize, reports_end: bool) -> bool {
        if let Some(unacknowledged) = &mut self.members.unacknowledged {
            unacknowledged.push(channel);
            return false;
        }
        self.channels.change(channel, |channel| channel.acknowledge_end(reports_end));
        let is_leaving = self.channels[channel].is_acknowledging();
        if !is_leaving {
            self.members.on_gone(channel);
        }
        is_leaving
    }
}
