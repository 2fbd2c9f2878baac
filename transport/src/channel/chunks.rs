//! Reading a channel chunk by chunk, wherever its bytes lie. Gates and the TCP sender both use this.
//!
//! A *chunk* is a run of framed records, a part of one large record, or one event.

use bytes::Bytes;
use tidegate_shm::{Corrupt, DATA, Reader, View};

use super::remote::{Announcement, RemoteReader};
use crate::limits;
use crate::record::{barrier_flags, tag};

/// Describes the chunk that a reader has moved to.
#[derive(Clone, Copy, Debug)]
pub struct ChunkInfo {
    /// `DATA`, or an event's tag.
    pub tag: u8,
    /// The alignment of its records.
    pub alignment: usize,
    /// Its bytes.
    pub len: usize,
    /// The records that end in it.
    pub records: u32,
    /// An event's value, or the bytes of a spanning record that are still to come.
    pub value: u64,
}

/// How much of a channel has been read. It is the same on every transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadCounts {
    /// Whole records.
    pub records: u64,
    /// Bytes of framed records.
    pub bytes: u64,
    /// The application's events.
    pub events: u64,
}

/// Where a channel's bytes lie.
enum ChunkSource {
    /// In the producer's pool. The second field is the current chunk.
    Ring(Reader, Option<tidegate_shm::Chunk>),
    /// In this node's receive slabs.
    Remote(RemoteReader),
}

/// Names a chunk that stays readable after its reader has moved on.
#[derive(Clone)]
pub(crate) enum HeldChunk {
    Ring(tidegate_shm::Chunk),
    Slab(Option<View>),
}

/// A cursor over the chunks of one channel.
pub struct ChunkReader {
    source: ChunkSource,
    counts: ReadCounts,
    /// [`ChunkReader::announcement`] has looked past the ring's end of data.
    scanned_end_of_data: bool,
}

impl From<Reader> for ChunkReader {
    fn from(ring: Reader) -> Self {
        Self {
            source: ChunkSource::Ring(ring, None),
            counts: ReadCounts::default(),
            scanned_end_of_data: false,
        }
    }
}

impl From<RemoteReader> for ChunkReader {
    fn from(remote: RemoteReader) -> Self {
        Self {
            source: ChunkSource::Remote(remote),
            counts: ReadCounts::default(),
            scanned_end_of_data: false,
        }
    }
}

impl ChunkReader {
    /// What it has read, with the current chunk.
    pub(crate) fn counts(&self) -> ReadCounts {
        self.counts
    }

    /// Releases every chunk so far, and moves to the next.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> Result<Option<ChunkInfo>, Corrupt> {
        let ChunkSource::Ring(ring, current) = &mut self.source else { return self.advance_holding() };
        let chunk = loop {
            let caught_up = !ring.has_more();
            if caught_up {
                ring.refresh()?;
            }
            match ring.next_chunk()? {
                Some(chunk) => break chunk,
                None if caught_up => {
                    *current = None;
                    ring.release_read();
                    return Ok(None);
                }
                None => {}
            }
        };
        *current = Some(chunk);
        ring.release_before(&chunk);
        Ok(Some(self.counts.pass(describe(ring, &chunk))))
    }

    /// [`ChunkReader::advance`] for the one case of [`Reader::next_chunk_in_slot`], in which there is
    /// nothing to release and no event to pass.
    #[inline(always)]
    pub(crate) fn advance_in_slot(&mut self) -> Option<ChunkInfo> {
        let ChunkSource::Ring(ring, current) = &mut self.source else { return None };
        let chunk = current.insert(ring.next_chunk_in_slot()?);
        Some(self.counts.pass(describe(ring, chunk)))
    }

    /// Moves to the next chunk, and keeps every [`HeldChunk`] readable. It goes no further than the
    /// last call of [`ChunkReader::announcement`] looked, so no barrier passes unannounced.
    pub(crate) fn advance_holding(&mut self) -> Result<Option<ChunkInfo>, Corrupt> {
        let next = match &mut self.source {
            ChunkSource::Ring(ring, current) => {
                *current = ring.next_chunk()?;
                current.map(|chunk| describe(ring, &chunk))
            }
            ChunkSource::Remote(remote) => remote.advance().map(|chunk| {
                let (alignment, len) = (chunk.alignment.into(), chunk.bytes().len());
                ChunkInfo { tag: chunk.tag, alignment, len, records: chunk.records, value: chunk.value }
            }),
        };
        Ok(next.map(|info| self.counts.pass(info)))
    }

    /// The bytes of the current chunk, where they lie. Empty once it is released.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.source {
            ChunkSource::Ring(ring, current) => current.as_ref().map_or(&[], |chunk| ring.bytes(chunk)),
            ChunkSource::Remote(remote) => remote.current().map_or(&[], |chunk| chunk.bytes()),
        }
    }

    /// The bytes of the current chunk, for the application to keep in place. `None` past the
    /// channel's allowance.
    pub(crate) fn keep(&self) -> Option<Bytes> {
        match &self.source {
            ChunkSource::Ring(ring, current) => ring.pin(current.as_ref()?).map(Bytes::from_owner),
            ChunkSource::Remote(remote) => remote.keep(),
        }
    }

    /// Names the current chunk, if there is one.
    pub(crate) fn hold(&self) -> Option<HeldChunk> {
        match &self.source {
            ChunkSource::Ring(_, current) => current.map(HeldChunk::Ring),
            ChunkSource::Remote(remote) => remote.current().map(|chunk| HeldChunk::Slab(chunk.body.clone())),
        }
    }

    /// The bytes of a chunk that this reader has held and not released.
    pub(crate) fn held_bytes<'a>(&'a self, held: &'a HeldChunk) -> &'a [u8] {
        match (held, &self.source) {
            (HeldChunk::Ring(chunk), ChunkSource::Ring(ring, _)) => ring.bytes(chunk),
            (HeldChunk::Slab(view), _) => view.as_ref().map_or(&[], View::as_ref),
            (HeldChunk::Ring(_), _) => unreachable!("only a ring holds a ring's chunks"),
        }
    }

    /// Releases the chunks before `held`.
    pub(crate) fn release_before(&mut self, held: &HeldChunk) {
        if let (HeldChunk::Ring(chunk), ChunkSource::Ring(ring, _)) = (held, &mut self.source) {
            ring.release_before(chunk);
        }
    }

    /// Releases `held` and the chunks before it.
    pub(crate) fn release_through(&mut self, held: &HeldChunk) {
        if let (HeldChunk::Ring(chunk), ChunkSource::Ring(ring, _)) = (held, &mut self.source) {
            ring.release_through(chunk);
        }
    }

    /// Releases every chunk so far, the current one too.
    #[inline]
    pub(crate) fn release(&mut self) {
        match &mut self.source {
            ChunkSource::Ring(ring, current) => {
                *current = None;
                ring.release_read();
            }
            ChunkSource::Remote(remote) => remote.release(),
        }
    }

    /// The next barrier that waits behind unread data. Each is reported once.
    pub(crate) fn announcement(&mut self) -> Result<Option<Announcement>, Corrupt> {
        let ring = match &mut self.source {
            ChunkSource::Ring(ring, _) => ring,
            ChunkSource::Remote(remote) => return Ok(remote.announcement()),
        };
        ring.refresh()?;
        while let Some(event) = ring.scan_event()? {
            self.scanned_end_of_data |= event.tag() == tag::END_OF_DATA;
            if event.tag() == tag::BARRIER {
                let body = ring.bytes(&event);
                if body.len() > limits::EVENT_BODY_BYTES {
                    return Err(Corrupt("an event is over its size limit"));
                }
                let place = if self.scanned_end_of_data { barrier_flags::AFTER_END_OF_DATA } else { 0 };
                let flags = barrier_flags::from_value(event.value()) | place;
                return Ok(Some(Announcement { body: body.to_vec(), position: event.position(), flags }));
            }
        }
        Ok(None)
    }

    /// About how many bytes wait behind the current chunk, once [`ChunkReader::announcement`] has
    /// run dry.
    pub(crate) fn unread_bytes(&self) -> u64 {
        match &self.source {
            ChunkSource::Ring(ring, _) => ring.unread_bytes(),
            ChunkSource::Remote(remote) => remote.queue().queued_bytes(),
        }
    }

    /// The ring, if it reads one. A ring signals only on request, and can be polled instead.
    #[inline]
    pub(crate) fn ring(&self) -> Option<&Reader> {
        match &self.source {
            ChunkSource::Ring(ring, _) => Some(ring),
            ChunkSource::Remote(_) => None,
        }
    }

    /// Asks for a signal when more comes. False if more has come already.
    pub(crate) fn want_signal(&self) -> bool {
        self.ring().is_none_or(Reader::want_signal)
    }

    /// Limits the data in flight.
    pub(crate) fn set_window(&self, bytes: Option<u64>) {
        match &self.source {
            ChunkSource::Ring(ring, _) => ring.set_window(bytes),
            ChunkSource::Remote(remote) => remote.set_window(bytes),
        }
    }

    /// Reads the channel's gauges from any thread.
    pub(crate) fn meter(&self) -> Box<dyn Fn() -> ChannelGauges + Send> {
        match &self.source {
            ChunkSource::Ring(ring, _) => {
                let gauge = ring.gauge();
                Box::new(move || ChannelGauges { queued_bytes: gauge.queued_bytes(), ..Default::default() })
            }
            ChunkSource::Remote(remote) => {
                let queue = remote.queue().clone();
                Box::new(move || ChannelGauges {
                    queued_bytes: queue.queued_bytes(),
                    credit_bytes: queue.credit_bytes(),
                    borrowed_bytes: queue.borrowed_bytes(),
                    receive_buffers: (queue.unread_slabs() + queue.kept_slabs()) as u64,
                    copied_bytes: queue.copied_bytes(),
                })
            }
        }
    }
}

/// The state of one channel's queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelGauges {
    /// The bytes that wait for the gate.
    pub queued_bytes: u64,
    /// The credit that a remote sender has not used.
    pub credit_bytes: u64,
    /// What it holds of the node's floating credit.
    pub borrowed_bytes: u64,
    /// The receive slabs that its unread chunks pin, and those that its kept records pin.
    pub receive_buffers: u64,
    /// The bytes that an I/O thread has copied for it.
    pub copied_bytes: u64,
}

impl ReadCounts {
    /// Moves past `chunk`.
    #[inline(always)]
    fn pass(&mut self, chunk: ChunkInfo) -> ChunkInfo {
        if chunk.tag == DATA {
            self.records += u64::from(chunk.records);
            self.bytes += chunk.len as u64;
        } else {
            self.events += u64::from(tag::is_applications(chunk.tag));
        }
        chunk
    }
}

#[inline(always)]
fn describe(ring: &Reader, chunk: &tidegate_shm::Chunk) -> ChunkInfo {
    let value = if chunk.tag() == DATA { chunk.remaining().into() } else { chunk.value() };
    let (alignment, len) = (ring.alignment(), chunk.size_bytes());
    ChunkInfo { tag: chunk.tag(), alignment, len, records: chunk.count(), value }
}
