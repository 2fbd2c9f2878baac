//! One channel as its gate reads it, whatever carries it.

mod consumed;
mod handle;
pub(crate) mod remote;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, atomic};

use bytes::Bytes;
use tidegate_shm::{Chunk, Corrupt, Reader};

pub(crate) use handle::{ChannelCommand, ChunkSource, CloseGuard, CommandSender};
pub use handle::{ChannelGauges, ChannelHandle, GateShared, ProducerCheck, RetryPolicy};

use crate::proto::Announcement;
use crate::record::tag;
use crate::{Error, ErrorExt, Result, limits};

/// What a [`ChannelReader`] has moved to. [`ChannelReader::bytes`] has its bytes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ChunkInfo {
    /// `DATA`, or an event's tag.
    pub tag: u8,
    pub alignment: usize,
    pub records: u32,
    /// An event's value, or the bytes of a spanning record that are still to come.
    pub value: u64,
}

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct ChannelReader {
    feed: Option<ChunkSource>,
    fate: Option<Error>,
    window: Option<u64>,
    handle: Arc<ChannelHandle>,
    close_guard: Arc<CloseGuard>,
}

impl ChannelReader {
    pub(crate) fn new(handle: ChannelHandle, close_guard: Arc<CloseGuard>) -> Self {
        Self { feed: None, fate: None, window: None, handle: Arc::new(handle), close_guard }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<ChannelHandle> {
        &self.handle
    }

    /// Blames the producer for `fault`.
    pub fn protocol_error(&self, fault: &str) -> Error {
        Error::protocol(self.handle.peer().unwrap_or("the producer"), fault)
    }

    fn corrupt(&self, Corrupt(fault): Corrupt) -> Error {
        self.protocol_error(fault)
    }

    /// Takes what the control thread has left: the channel's feed, or its fate.
    #[inline]
    pub fn open_mail(&mut self) {
        if let Some((feed, fate)) = self.handle.take_mail() {
            self.fate = fate;
            if feed.is_some() {
                self.feed = feed;
                self.window.into_iter().for_each(|bytes| self.set_window(Some(bytes)));
            }
        }
    }

    /// Releases the last chunk and moves to the next. A fate comes after all that preceded it.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<Option<ChunkInfo>> {
        let chunk = match &mut self.feed {
            None => None,
            Some(ChunkSource::Remote(receiver)) => receiver.advance().map(|chunk| ChunkInfo {
                tag: chunk.tag,
                alignment: chunk.alignment.into(),
                records: chunk.records,
                value: chunk.value,
            }),
            Some(ChunkSource::Local(reader, current)) => match advance_local(reader, current) {
                Ok(chunk) => chunk,
                Err(fault) => return Err(self.corrupt(fault)),
            },
        };
        match (chunk, &self.fate) {
            (None, Some(fate)) => Err(fate.clone()),
            _ => Ok(chunk),
        }
    }

    /// The bytes of the last chunk, where they lie. Empty once it is released.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.feed {
            Some(ChunkSource::Local(reader, Some(chunk))) => reader.bytes(chunk),
            Some(ChunkSource::Remote(receiver)) => receiver.current().map_or(&[], |chunk| chunk.bytes()),
            _ => &[],
        }
    }

    /// The bytes of the last chunk, to keep in place. `None` past the channel's allowance.
    pub fn keep(&self) -> Option<Bytes> {
        match self.feed.as_ref()? {
            ChunkSource::Local(reader, chunk) => reader.pin(chunk.as_ref()?).map(Bytes::from_owner),
            ChunkSource::Remote(receiver) => receiver.keep(),
        }
    }

    /// Gives the last chunk's buffer back.
    #[inline]
    pub fn release(&mut self) {
        match &mut self.feed {
            Some(ChunkSource::Local(reader, current)) => {
                *current = None;
                reader.release_read();
            }
            Some(ChunkSource::Remote(receiver)) => receiver.release(),
            None => {}
        }
    }

    /// The next barrier that waits behind unread data.
    pub fn announcement(&mut self) -> Result<Option<Announcement>> {
        match &mut self.feed {
            Some(ChunkSource::Local(reader, _)) => scan_local(reader).map_err(|fault| self.corrupt(fault)),
            Some(ChunkSource::Remote(receiver)) => Ok(receiver.announcement()),
            None => Ok(None),
        }
    }

    /// Whether the channel is a ring, which signals only on request and can be polled instead.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self.feed, Some(ChunkSource::Local(..)))
    }

    /// Whether a ring has been flushed since it was last read.
    #[inline]
    pub fn has_news(&self) -> bool {
        matches!(&self.feed, Some(ChunkSource::Local(reader, _)) if reader.has_news())
    }

    /// Starts to fetch what the channel's next turn will touch.
    #[inline]
    pub fn warm(&self) {
        self.handle.warm();
        if let Some(ChunkSource::Local(reader, _)) = &self.feed {
            reader.warm();
        }
    }

    /// Asks for a signal at the next news. False if there is news already.
    pub fn want_signal(&self) -> bool {
        match &self.feed {
            Some(ChunkSource::Local(reader, _)) => reader.want_signal(),
            _ => true,
        }
    }

    /// Limits the data in flight.
    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        match &self.feed {
            Some(ChunkSource::Local(reader, _)) => reader.set_window(bytes),
            Some(ChunkSource::Remote(receiver)) => receiver.set_window(bytes),
            None => {}
        }
    }

    /// Closes the channel at its ending, which the producer's wait is told of.
    pub fn acknowledge(mut self) {
        self.close_guard.finished.store(true, Relaxed);
        self.release();
    }
}

#[inline(always)]
fn advance_local(reader: &mut Reader, current: &mut Option<Chunk>) -> Result<Option<ChunkInfo>, Corrupt> {
    let chunk = loop {
        let caught_up = !reader.has_more();
        if caught_up {
            reader.refresh()?;
        }
        match reader.next_chunk()? {
            Some(chunk) => break chunk,
            None if caught_up => {
                *current = None;
                reader.release_read();
                return Ok(None);
            }
            None => {}
        }
    };
    *current = Some(chunk);
    reader.release_before(&chunk);
    let value = if chunk.tag() == tidegate_shm::DATA { chunk.remaining().into() } else { chunk.value() };
    Ok(Some(ChunkInfo { tag: chunk.tag(), alignment: reader.alignment(), records: chunk.count(), value }))
}

fn scan_local(reader: &mut Reader) -> Result<Option<Announcement>, Corrupt> {
    reader.refresh()?;
    while let Some(event) = reader.scan_event()? {
        if event.tag() == tag::BARRIER {
            let body = reader.bytes(&event);
            if body.len() > limits::EVENT_BODY_BYTES {
                return Err(Corrupt("an event is over its size limit"));
            }
            return Ok(Some(Announcement { body: body.to_vec(), position: event.position() }));
        }
    }
    Ok(None)
}

impl Drop for ChannelReader {
    fn drop(&mut self) {
        self.handle.close();
    }
}
