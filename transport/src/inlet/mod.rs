//! One channel as its gate reads it, whatever carries it.

mod handle;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tidegate_shm::{Corrupt, Piece, Reader};

pub(crate) use handle::{Errand, Errands, Feed, Ticket};
pub use handle::{GateContext, InletHandle, Patience, ProducerCheck};

use crate::record::tag;
use crate::wire::Announcement;
use crate::{Error, Result, limits};

/// What an [`Inlet`] has moved to. [`Inlet::bytes`] has its bytes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Delivery {
    /// `DATA`, or a note's tag.
    pub tag: u8,
    pub alignment: usize,
    pub records: u32,
    /// A note's value, or the bytes of a spanning record that are still to come.
    pub value: u64,
}

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct Inlet {
    feed: Option<Feed>,
    fate: Option<Error>,
    window: Option<u64>,
    handle: Arc<InletHandle>,
    ticket: Arc<Ticket>,
}

impl Inlet {
    pub(crate) fn new(handle: InletHandle, ticket: Arc<Ticket>) -> Self {
        Self { feed: None, fate: None, window: None, handle: Arc::new(handle), ticket }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<InletHandle> {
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

    /// Releases the last delivery and moves to the next. A fate comes after all that preceded it.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<Option<Delivery>> {
        let delivery = match &mut self.feed {
            None => None,
            Some(Feed::Remote(receiver)) => receiver.advance().map(|arrival| Delivery {
                tag: arrival.tag,
                alignment: arrival.alignment.into(),
                records: arrival.records,
                value: arrival.value,
            }),
            Some(Feed::Local(reader, current)) => match advance_local(reader, current) {
                Ok(delivery) => delivery,
                Err(fault) => return Err(self.corrupt(fault)),
            },
        };
        match (delivery, &self.fate) {
            (None, Some(fate)) => Err(fate.clone()),
            _ => Ok(delivery),
        }
    }

    /// The bytes of the last delivery, where they lie. Empty once it is released.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.feed {
            Some(Feed::Local(reader, Some(piece))) => reader.bytes(piece),
            Some(Feed::Remote(receiver)) => receiver.current().map_or(&[], |arrival| arrival.bytes()),
            _ => &[],
        }
    }

    /// The bytes of the last delivery, to keep in place. `None` past the channel's allowance.
    pub fn keep(&self) -> Option<Bytes> {
        match self.feed.as_ref()? {
            Feed::Local(reader, piece) => reader.pin(piece.as_ref()?).map(Bytes::from_owner),
            Feed::Remote(receiver) => receiver.keep(),
        }
    }

    /// Gives the last delivery's buffer back.
    #[inline]
    pub fn release(&mut self) {
        match &mut self.feed {
            Some(Feed::Local(reader, current)) => {
                *current = None;
                reader.release_read();
            }
            Some(Feed::Remote(receiver)) => receiver.release(),
            None => {}
        }
    }

    /// The next barrier that waits behind unread data.
    pub fn announcement(&mut self) -> Result<Option<Announcement>> {
        match &mut self.feed {
            Some(Feed::Local(reader, _)) => scan_local(reader).map_err(|fault| self.corrupt(fault)),
            Some(Feed::Remote(receiver)) => Ok(receiver.announcement()),
            None => Ok(None),
        }
    }

    /// Whether the channel is a ring, which signals only on request and can be polled instead.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self.feed, Some(Feed::Local(..)))
    }

    /// Whether a ring has been flushed since it was last read.
    #[inline]
    pub fn has_news(&self) -> bool {
        matches!(&self.feed, Some(Feed::Local(reader, _)) if reader.has_news())
    }

    /// Starts to fetch what the channel's next turn will touch.
    #[inline]
    pub fn warm(&self) {
        self.handle.warm();
        if let Some(Feed::Local(reader, _)) = &self.feed {
            reader.warm();
        }
    }

    /// Asks for a signal at the next news. False if there is news already.
    pub fn want_signal(&self) -> bool {
        match &self.feed {
            Some(Feed::Local(reader, _)) => reader.want_signal(),
            _ => true,
        }
    }

    /// Limits the data in flight.
    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        match &self.feed {
            Some(Feed::Local(reader, _)) => reader.set_window(bytes),
            Some(Feed::Remote(receiver)) => receiver.set_window(bytes),
            None => {}
        }
    }

    /// Closes the channel at its ending, which the producer's wait is told of.
    pub fn acknowledge(mut self) {
        self.ticket.finished.store(true, Relaxed);
        self.release();
    }
}

#[inline(always)]
fn advance_local(reader: &mut Reader, current: &mut Option<Piece>) -> Result<Option<Delivery>, Corrupt> {
    let piece = loop {
        let caught_up = !reader.has_more();
        if caught_up {
            reader.refresh()?;
        }
        match reader.next_piece()? {
            Some(piece) => break piece,
            None if caught_up => {
                *current = None;
                reader.release_read();
                return Ok(None);
            }
            None => {}
        }
    };
    *current = Some(piece);
    reader.release_before(&piece);
    let value = if piece.tag() == tidegate_shm::DATA { piece.remaining().into() } else { piece.value() };
    Ok(Some(Delivery { tag: piece.tag(), alignment: reader.alignment(), records: piece.count(), value }))
}

fn scan_local(reader: &mut Reader) -> Result<Option<Announcement>, Corrupt> {
    reader.refresh()?;
    while let Some(note) = reader.scan_note()? {
        if note.tag() == tag::BARRIER {
            let body = reader.bytes(&note);
            if body.len() > limits::NOTE_BYTES {
                return Err(Corrupt("an event is over its size limit"));
            }
            return Ok(Some(Announcement { body: body.to_vec(), position: note.position() }));
        }
    }
    Ok(None)
}

impl Drop for Inlet {
    fn drop(&mut self) {
        self.handle.close();
    }
}
