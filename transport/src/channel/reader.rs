//! One channel as its gate reads it, from before it opens until it ends.

use std::sync::Arc;

use bytes::Bytes;
use tidegate_shm::{Corrupt, Reader};

use super::chunks::{ChunkInfo, ChunkReader, ReadCounts};
use super::ending::EndReason;
use super::handle::{ChannelCommand, ChannelHandle, CloseGuard};
use super::position::{ExactPosition, Position, PositionKind};
use super::receipt::{Acknowledgement, Receipt};
use super::remote::Announcement;
use crate::record::{barrier_id, tag};
use crate::{Error, ErrorExt, ErrorKind, Result};

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct ChannelReader {
    /// `None` until the channel is open.
    chunks: Option<ChunkReader>,
    /// Why no more chunks will arrive. Those that have arrived are still read, and may hold the end.
    cut: Option<Error>,
    window: Option<u64>,
    /// In a stored partition: where `chunks` starts, or will once the channel is open again.
    start: Option<ExactPosition>,
    /// The id of the last barrier that was announced, and of the last before the channel was reopened.
    announced: Option<u64>,
    announced_earlier: Option<u64>,
    handle: Arc<ChannelHandle>,
    _close_guard: Arc<CloseGuard>,
}

impl ChannelReader {
    pub(crate) fn new(close_guard: Arc<CloseGuard>) -> Self {
        let handle = close_guard.0.clone();
        Self {
            chunks: None,
            cut: None,
            window: None,
            start: None,
            announced: None,
            announced_earlier: None,
            handle,
            _close_guard: close_guard,
        }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<ChannelHandle> {
        &self.handle
    }

    /// What it has read since it was last opened, with the current chunk.
    pub fn counts(&self) -> ReadCounts {
        self.chunks.as_ref().map(ChunkReader::counts).unwrap_or_default()
    }

    /// The position at the end of the current chunk, less so many `records` and `events`. `None` if the
    /// channel has turned out not to be stored.
    pub fn position_less(&self, records: u64, events: u64) -> Option<Position> {
        let Some(at) = self.place() else {
            return self.chunks.is_none().then(|| self.handle.start.position());
        };
        let (records, events) = (at.records.saturating_sub(records), at.events.saturating_sub(events));
        Some(PositionKind::Exact(ExactPosition { records, events, ..at }).position())
    }

    fn place(&self) -> Option<ExactPosition> {
        let (start, read) = (self.start?, self.counts());
        let (records, events) =
            (start.records.wrapping_add(read.records), start.events.wrapping_add(read.events));
        Some(ExactPosition { records, events, ..start })
    }

    /// All that had arrived before `cut` is read. A stored channel may go on over a new connection, and then
    /// the gate must drop what it has of a spanning record.
    #[cold]
    fn on_cut(&mut self, cut: Error) -> Result<Option<ChunkInfo>> {
        let may_reopen = self.handle.gate.retry_policy.reconnect && cut.kind() == ErrorKind::PeerLost;
        match self.place() {
            Some(place) if may_reopen && self.chunks.is_some() && self.handle.reopen(place) => {
                (self.chunks, self.cut, self.start) = (None, None, Some(place));
                self.announced_earlier = self.announced;
                Ok(Some(ChunkInfo { tag: tag::ABANDON, alignment: 0, len: 0, records: 0, value: 0 }))
            }
            _ => Err(self.broken(cut)),
        }
    }

    /// Ends the channel, and blames the producer for `fault`.
    pub fn protocol_error(&self, fault: &str) -> Error {
        let peer = self.handle.peer().map_or("the producer", |peer| &peer.name);
        self.broken(Error::protocol(peer, fault))
    }

    #[cold]
    fn broken(&self, error: Error) -> Error {
        self.handle.ending.set(EndReason::Broken(error.clone()));
        error
    }

    /// Learns whether the control thread has opened or cut the channel since the last call.
    #[inline]
    pub fn apply_update(&mut self) {
        if let Some(update) = self.handle.take_update() {
            self.cut = update.cut;
            if update.opened.is_some() {
                (self.chunks, self.start) = (update.opened, update.start);
                self.window.into_iter().for_each(|bytes| self.set_window(Some(bytes)));
            }
        }
    }

    /// Releases the current chunk and moves to the next. An error comes after every chunk that
    /// preceded its cause, and ends the channel.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<Option<ChunkInfo>> {
        let next = match &mut self.chunks {
            Some(chunks) => chunks.advance(),
            None => Ok(None),
        };
        match (next, &self.cut) {
            (Err(Corrupt(fault)), _) => Err(self.protocol_error(fault)),
            (Ok(None), Some(cut)) => self.on_cut(cut.clone()),
            (Ok(chunk), _) => Ok(chunk),
        }
    }

    /// Moves on only if the next chunk is whole records that follow the last in a ring's open slot.
    #[inline(always)]
    pub fn advance_in_slot(&mut self) -> Option<ChunkInfo> {
        self.chunks.as_mut()?.advance_in_slot()
    }

    /// The bytes of the current chunk, where they lie. Empty once it is released.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.chunks.as_ref().map_or(&[], ChunkReader::bytes)
    }

    /// The bytes of the current chunk, to keep in place. `None` past the channel's allowance.
    pub fn keep(&self) -> Option<Bytes> {
        self.chunks.as_ref()?.keep()
    }

    /// Gives the current chunk's buffer back.
    #[inline]
    pub fn release(&mut self) {
        if let Some(chunks) = &mut self.chunks {
            chunks.release();
        }
    }

    /// The next barrier that waits behind unread data.
    pub fn announcement(&mut self) -> Result<Option<Announcement>> {
        loop {
            let next = self.chunks.as_mut().map_or(Ok(None), ChunkReader::announcement);
            let Some(next) = next.map_err(|Corrupt(fault)| self.protocol_error(fault))? else {
                return Ok(None);
            };
            // A new connection announces the barriers again that were on their way over the old one.
            let id = barrier_id(&next.body);
            if id.is_none() || id > self.announced_earlier {
                self.announced = id;
                return Ok(Some(next));
            }
        }
    }

    #[inline]
    fn ring(&self) -> Option<&Reader> {
        self.chunks.as_ref()?.ring()
    }

    /// Whether the channel is a ring, which signals only on request and can be polled instead.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.ring().is_some()
    }

    /// Whether a ring has been flushed since it was last read.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.ring().is_some_and(Reader::has_news)
    }

    /// Starts to fetch the cache lines that the channel's next turn will touch.
    #[inline]
    pub fn warm(&self) {
        self.handle.warm();
        if let Some(ring) = self.ring() {
            ring.warm();
        }
    }

    /// Asks for a signal when more comes. False if more has come already.
    pub fn want_signal(&self) -> bool {
        self.chunks.as_ref().is_none_or(ChunkReader::want_signal)
    }

    /// Limits the data in flight.
    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        self.chunks.iter().for_each(|chunks| chunks.set_window(bytes));
    }

    /// Closes the channel at its last event, which the producer's wait is told of. A local producer
    /// knows at once. For a remote one, the result says when the news is out of this process.
    pub fn acknowledge(mut self) -> Option<Acknowledgement> {
        self.handle.ending.set(EndReason::Finished);
        self.release();
        (!self.is_local()).then(|| {
            let (receipt, acknowledgement) = Receipt::new(self.handle.signal.clone());
            self.handle.command(ChannelCommand::Acknowledge(receipt));
            acknowledgement
        })
    }
}

impl Drop for ChannelReader {
    fn drop(&mut self) {
        self.handle.close();
    }
}
