//! One channel as its gate reads it, from before it opens until it ends.

use std::sync::Arc;

use bytes::Bytes;
use tidegate_shm::{Corrupt, Reader};

use super::chunks::{ChunkInfo, ChunkReader, Position};
use super::ending::EndReason;
use super::handle::{ChannelHandle, CloseGuard};
use super::remote::Announcement;
use crate::{Error, ErrorExt, Result};

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct ChannelReader {
    /// `None` until the channel is open.
    chunks: Option<ChunkReader>,
    /// Why no more chunks will arrive. Those that have arrived are still read, and may hold the end.
    cut: Option<Error>,
    window: Option<u64>,
    handle: Arc<ChannelHandle>,
    _close_guard: Arc<CloseGuard>,
}

impl ChannelReader {
    pub(crate) fn new(close_guard: Arc<CloseGuard>) -> Self {
        let handle = close_guard.0.clone();
        Self { chunks: None, cut: None, window: None, handle, _close_guard: close_guard }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<ChannelHandle> {
        &self.handle
    }

    /// The position at the end of the current chunk.
    pub fn position(&self) -> Position {
        self.chunks.as_ref().map(ChunkReader::position).unwrap_or_default()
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
                self.chunks = update.opened;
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
            (Ok(None), Some(cut)) => Err(self.broken(cut.clone())),
            (Ok(chunk), _) => Ok(chunk),
        }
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
        let next = self.chunks.as_mut().map_or(Ok(None), ChunkReader::announcement);
        next.map_err(|Corrupt(fault)| self.protocol_error(fault))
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

    /// Closes the channel at its last event, which the producer's wait is told of.
    pub fn acknowledge(mut self) {
        self.handle.ending.set(EndReason::Finished);
        self.release();
    }
}

impl Drop for ChannelReader {
    fn drop(&mut self) {
        self.handle.close();
    }
}
