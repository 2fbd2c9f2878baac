//! Reading a gate one owned message at a time, and the `Stream` of those.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;
use tidegate_transport::Result;

use super::{Gate, Item};
use crate::Event;

/// One record or event, which borrows nothing from its gate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message {
    /// A record.
    #[non_exhaustive]
    Record {
        /// The channel that it came on.
        channel: usize,
        /// Its payload, as [`Records::keep`](super::Records::keep) gives it.
        bytes: Bytes,
        /// Its timestamp, if it has one.
        timestamp: Option<i64>,
    },
    /// An event, in its place among that channel's records.
    Event {
        /// The channel that it came on.
        channel: usize,
        /// The event.
        event: Event,
    },
    /// The channel has lost its connection and [dials again](crate::GateBuilder::reconnect). All that had arrived was read.
    Reconnecting {
        /// The channel's number.
        channel: usize,
    },
    /// The channel has a producer again, and goes on with no gap and no repeat.
    Reconnected {
        /// The channel's number.
        channel: usize,
    },
}

impl Item<'_> {
    /// The event, or the run's first record, as a value that borrows nothing. The other records are
    /// put back. With it, every form of read gives a [`Message`].
    ///
    /// `None` if the run has no record left, or is malformed, which the next read reports.
    ///
    /// ```
    /// # use std::{task::Poll, time::Duration};
    /// # use tidegate::{Address, Item, Message, Node};
    /// # let node = Node::builder().start()?;
    /// # let mut lines = node.partition("lines").open()?;
    /// # lines.write(0, "first")?;
    /// # let mut gate = node.gate().channel(Address::this_node(), "lines", 0).open()?;
    /// let message = gate.next_timeout(Duration::from_secs(60))?.map(|item| item?.into_message());
    /// assert!(matches!(message, Poll::Ready(Some(Message::Record { bytes, .. })) if bytes == "first"));
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn into_message(self) -> Option<Message> {
        match self {
            Item::Event { channel, event } => Some(Message::Event { channel, event }),
            Item::Reconnecting { channel } => Some(Message::Reconnecting { channel }),
            Item::Reconnected { channel } => Some(Message::Reconnected { channel }),
            Item::Records(mut records) => {
                let (timestamp, record) = records.next_timestamped()?;
                let message =
                    Message::Record { channel: records.channel(), bytes: records.keep(record), timestamp };
                records.put_back();
                Some(message)
            }
        }
    }
}

impl Gate {
    /// Like [`next`](Self::next), for one record, which is kept. It suits large records: small
    /// ones are read much faster in runs.
    pub fn next_message(&mut self) -> Result<Option<Message>> {
        if let Some(message) = self.next_of_run() {
            return Ok(Some(message));
        }
        while let Some(item) = self.next()? {
            if let Some(message) = item.into_message() {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    /// What [`next_message`](Self::next_message) gives, as a `Stream`.
    pub fn into_stream(self) -> GateStream {
        GateStream(self)
    }

    /// The next record of the run that was read last. So a channel's turn lasts a run, as it does
    /// for other reads, and the other records skip the schedule.
    #[inline]
    fn next_of_run(&mut self) -> Option<Message> {
        let channel = self.lent.filter(|_| self.check_origin().is_ok())?;
        let source = Some(&self.channels[channel]).filter(|source| !source.is_paused())?;
        let (timestamp, bytes) = self.run.take_kept(source)?;
        Some(Message::Record { channel, bytes, timestamp })
    }
}

/// A gate as a `Stream` of [`Message`]s, on any executor.
///
/// An error ends only its own channel, so the stream goes on after it. It holds no record between
/// polls, so dropping a `next()` loses nothing.
///
/// ```
/// use futures_util::TryStreamExt;
/// # use tidegate::{Address, Message, Node};
/// # let node = Node::builder().start()?;
/// # let mut lines = node.partition("lines").open()?;
/// # lines.write(0, "first")?;
/// # lines.flush();
/// let mut stream = node.gate().channel(Address::this_node(), "lines", 0).open()?.into_stream();
/// let message = futures_executor::block_on(stream.try_next())?;
/// assert!(matches!(message, Some(Message::Record { bytes, .. }) if bytes == "first"));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct GateStream(Gate);

impl GateStream {
    /// The gate, to pause, resume or cancel its channels.
    pub fn gate_mut(&mut self) -> &mut Gate {
        &mut self.0
    }

    /// The gate, which goes on after the last message.
    pub fn into_gate(self) -> Gate {
        self.0
    }
}

impl Stream for GateStream {
    type Item = Result<Message>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.0.next_of_run() {
            Some(message) => Poll::Ready(Some(Ok(message))),
            None => self.poll_next_run(cx),
        }
    }
}

impl GateStream {
    fn poll_next_run(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        while let Some(item) = ready!(self.0.poll_next(cx))? {
            if let Some(message) = item.into_message() {
                return Poll::Ready(Some(Ok(message)));
            }
        }
        Poll::Ready(None)
    }
}
