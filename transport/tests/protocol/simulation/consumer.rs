//! One channel's gate: it reads a ring or a receiver, and checks all that it gets.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use tidegate_shm::{Chunk, DATA, Reader};
use tidegate_transport::proto::{Announcement, RemoteReader};
use tidegate_transport::record::tag;
use tidegate_transport::{ChunkInfo, SubpartitionStatus};

use super::Seen;
use super::producer::{Item, Owed};
use crate::seeds::one_in;

pub enum ChunkSource {
    Unopened,
    Local(Reader, Option<Chunk>),
    Remote(RemoteReader),
    Over(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    Cancelled,
    PeerLost,
}

pub struct Consumer {
    pub producer: usize,
    pub subpartition: usize,
    pub is_remote: bool,
    pub status: Arc<SubpartitionStatus>,
    pub feed: ChunkSource,
    /// It was signalled, or has not run dry since.
    pub due: bool,
    /// It takes announcements only.
    pub paused: bool,
    pub peer_lost: bool,
    pub window: Option<u64>,
    /// Bytes in place, each with a copy.
    pub kept: Vec<(Bytes, Vec<u8>)>,
    /// It is checked only at the next turn, so that a buffer reused too early shows.
    current: Option<ChunkInfo>,
    /// The parts of a spanning record so far, and its size.
    parts: Option<(Vec<u8>, usize)>,
}

impl Consumer {
    pub fn new(producer: usize, subpartition: usize, is_remote: bool) -> Self {
        Self {
            producer,
            subpartition,
            is_remote,
            status: Arc::default(),
            feed: ChunkSource::Unopened,
            due: false,
            paused: false,
            peer_lost: false,
            window: None,
            kept: Vec::new(),
            current: None,
            parts: None,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.feed, ChunkSource::Local(..) | ChunkSource::Remote(_))
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.due |= self.paused && !paused;
        self.paused = paused;
    }

    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        match &self.feed {
            ChunkSource::Local(reader, _) => reader.set_window(bytes),
            ChunkSource::Remote(receiver) => receiver.set_window(bytes),
            _ => {}
        }
    }

    pub fn drop_kept(&mut self, index: usize) {
        let (kept, copy) = self.kept.swap_remove(index);
        assert!(kept == copy, "kept bytes changed");
    }

    /// One turn. Returns the channel's ending, if this is it.
    pub fn turn(&mut self, owed: &mut Owed, rng: &mut Rng, seen: &mut Seen) -> Option<Ending> {
        while let Some(announcement) = self.announcement() {
            assert!(owed.announcements.pop_front() == Some(announcement), "a barrier was announced wrongly");
        }
        if !self.paused {
            if let Some(chunk) = self.current.take() {
                self.check(chunk, owed, seen);
                if chunk.tag == DATA && one_in(rng, 6) {
                    self.keep(seen);
                }
                if tag::is_last(chunk.tag) || rng.bool() {
                    self.release();
                }
                if tag::is_last(chunk.tag) {
                    assert!(owed.items.is_empty() && owed.announcements.is_empty());
                    return Some(Ending::Finished);
                }
            }
            self.current = self.advance();
            if self.current.is_some() {
                return None;
            }
        }
        self.due = matches!(&self.feed, ChunkSource::Local(reader, _) if !reader.want_signal());
        (self.peer_lost && !self.paused).then_some(Ending::PeerLost)
    }

    fn check(&mut self, chunk: ChunkInfo, owed: &mut Owed, seen: &mut Seen) {
        let mut parts = self.parts.take();
        let mut bytes = self.bytes();
        if chunk.tag != DATA {
            let Some(Item::Event(event)) = owed.items.pop_front() else { panic!("an event is out of order") };
            assert!(event.tag == chunk.tag && event.body == bytes, "an event changed");
            assert!(!bytes.is_empty() || event.value == chunk.value, "an event's value changed");
            assert_eq!(parts.is_some(), event.tag == tag::ABANDON);
            seen.abandoned += usize::from(parts.is_some());
            return;
        }
        assert!(bytes.as_ptr().addr().is_multiple_of(chunk.alignment));
        let remaining = chunk.value as usize;
        if remaining > 0 || parts.is_some() {
            let (so_far, whole_bytes) = parts.get_or_insert((Vec::new(), bytes.len() + remaining));
            so_far.extend_from_slice(bytes);
            assert_eq!(so_far.len() + remaining, *whole_bytes, "the parts of a record do not add up");
            if remaining > 0 {
                assert_eq!(chunk.records, 0);
                self.parts = parts;
                return;
            }
            seen.spanning += 1;
            bytes = so_far;
        }
        for _ in 0..chunk.records {
            let Some(Item::Record(record)) = owed.items.pop_front() else {
                panic!("a record is out of order")
            };
            bytes = bytes.strip_prefix(&*record).expect("a record is lost, repeated or changed");
        }
        assert!(bytes.is_empty(), "a chunk has more records than it counts");
        seen.records += chunk.records as usize;
    }

    fn keep(&mut self, seen: &mut Seen) {
        let kept = match &self.feed {
            ChunkSource::Local(reader, Some(chunk)) => reader.pin(chunk).map(Bytes::from_owner),
            ChunkSource::Remote(receiver) => receiver.keep(),
            _ => None,
        };
        seen.kept += usize::from(kept.is_some());
        let copy = self.bytes().to_vec();
        self.kept.extend(kept.map(|kept| (kept, copy)));
    }

    fn announcement(&mut self) -> Option<Announcement> {
        match &mut self.feed {
            ChunkSource::Local(reader, _) => {
                reader.refresh().unwrap();
                let event = std::iter::from_fn(|| reader.scan_event().unwrap())
                    .find(|event| event.tag() == tag::BARRIER)?;
                Some(Announcement { body: reader.bytes(&event).to_vec(), position: event.position() })
            }
            ChunkSource::Remote(receiver) => receiver.announcement(),
            _ => None,
        }
    }

    fn advance(&mut self) -> Option<ChunkInfo> {
        match &mut self.feed {
            ChunkSource::Local(reader, current) => {
                *current = reader.next_chunk().unwrap();
                let Some(chunk) = current else {
                    reader.release_read();
                    return None;
                };
                reader.release_before(chunk);
                let value = if chunk.tag() == DATA { chunk.remaining().into() } else { chunk.value() };
                Some(ChunkInfo {
                    tag: chunk.tag(),
                    alignment: reader.alignment(),
                    records: chunk.count(),
                    value,
                })
            }
            ChunkSource::Remote(receiver) => receiver.advance().map(|got| ChunkInfo {
                tag: got.tag,
                alignment: got.alignment.into(),
                records: got.records,
                value: got.value,
            }),
            _ => None,
        }
    }

    fn bytes(&self) -> &[u8] {
        match &self.feed {
            ChunkSource::Local(reader, Some(chunk)) => reader.bytes(chunk),
            ChunkSource::Remote(receiver) => receiver.current().unwrap().bytes(),
            _ => unreachable!("there is no chunk"),
        }
    }

    fn release(&mut self) {
        match &mut self.feed {
            ChunkSource::Local(reader, _) => reader.release_read(),
            ChunkSource::Remote(receiver) => receiver.release(),
            _ => {}
        }
    }
}
