//! One channel's gate: it reads a ring or a receiver, and checks all that it gets.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use tidegate_shm::{DATA, Piece, Reader};
use tidegate_transport::record::tag;
use tidegate_transport::wire::{Announcement, Receiver};
use tidegate_transport::{Delivery, LaneStatus};

use super::Seen;
use super::producer::{Item, Owed};
use crate::seeds::one_in;

pub enum Feed {
    Unopened,
    Local(Reader, Option<Piece>),
    Remote(Receiver),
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
    pub lane: usize,
    pub is_remote: bool,
    pub status: Arc<LaneStatus>,
    pub feed: Feed,
    /// It was signalled, or has not run dry since.
    pub due: bool,
    /// It takes announcements only.
    pub paused: bool,
    pub peer_lost: bool,
    pub window: Option<u64>,
    /// Bytes in place, each with a copy.
    pub kept: Vec<(Bytes, Vec<u8>)>,
    /// It is checked only at the next turn, so that a buffer reused too early shows.
    current: Option<Delivery>,
    /// The parts of a spanning record so far, and its size.
    parts: Option<(Vec<u8>, usize)>,
}

impl Consumer {
    pub fn new(producer: usize, lane: usize, is_remote: bool) -> Self {
        Self {
            producer,
            lane,
            is_remote,
            status: Arc::default(),
            feed: Feed::Unopened,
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
        matches!(self.feed, Feed::Local(..) | Feed::Remote(_))
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.due |= self.paused && !paused;
        self.paused = paused;
    }

    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        match &self.feed {
            Feed::Local(reader, _) => reader.set_window(bytes),
            Feed::Remote(receiver) => receiver.set_window(bytes),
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
            if let Some(delivery) = self.current.take() {
                self.check(delivery, owed, seen);
                if delivery.tag == DATA && one_in(rng, 6) {
                    self.keep(seen);
                }
                if tag::is_last(delivery.tag) || rng.bool() {
                    self.release();
                }
                if tag::is_last(delivery.tag) {
                    assert!(owed.items.is_empty() && owed.announcements.is_empty());
                    return Some(Ending::Finished);
                }
            }
            self.current = self.advance();
            if self.current.is_some() {
                return None;
            }
        }
        self.due = matches!(&self.feed, Feed::Local(reader, _) if !reader.want_signal());
        (self.peer_lost && !self.paused).then_some(Ending::PeerLost)
    }

    fn check(&mut self, delivery: Delivery, owed: &mut Owed, seen: &mut Seen) {
        let mut parts = self.parts.take();
        let mut bytes = self.bytes();
        if delivery.tag != DATA {
            let Some(Item::Note(note)) = owed.items.pop_front() else { panic!("a note is out of order") };
            assert!(note.tag == delivery.tag && note.body == bytes, "a note changed");
            assert!(!bytes.is_empty() || note.value == delivery.value, "a note's value changed");
            assert_eq!(parts.is_some(), note.tag == tag::ABANDON);
            seen.abandoned += usize::from(parts.is_some());
            return;
        }
        assert!(bytes.as_ptr().addr().is_multiple_of(delivery.alignment));
        let remaining = delivery.value as usize;
        if remaining > 0 || parts.is_some() {
            let (so_far, whole_bytes) = parts.get_or_insert((Vec::new(), bytes.len() + remaining));
            so_far.extend_from_slice(bytes);
            assert_eq!(so_far.len() + remaining, *whole_bytes, "the parts of a record do not add up");
            if remaining > 0 {
                assert_eq!(delivery.records, 0);
                self.parts = parts;
                return;
            }
            seen.spanning += 1;
            bytes = so_far;
        }
        for _ in 0..delivery.records {
            let Some(Item::Record(record)) = owed.items.pop_front() else {
                panic!("a record is out of order")
            };
            bytes = bytes.strip_prefix(&*record).expect("a record is lost, repeated or changed");
        }
        assert!(bytes.is_empty(), "a delivery has more records than it counts");
        seen.records += delivery.records as usize;
    }

    fn keep(&mut self, seen: &mut Seen) {
        let kept = match &self.feed {
            Feed::Local(reader, Some(piece)) => reader.pin(piece).map(Bytes::from_owner),
            Feed::Remote(receiver) => receiver.keep(),
            _ => None,
        };
        seen.kept += usize::from(kept.is_some());
        let copy = self.bytes().to_vec();
        self.kept.extend(kept.map(|kept| (kept, copy)));
    }

    fn announcement(&mut self) -> Option<Announcement> {
        match &mut self.feed {
            Feed::Local(reader, _) => {
                reader.refresh().unwrap();
                let note = std::iter::from_fn(|| reader.scan_note().unwrap())
                    .find(|note| note.tag() == tag::BARRIER)?;
                Some(Announcement { body: reader.bytes(&note).to_vec(), position: note.position() })
            }
            Feed::Remote(receiver) => receiver.announcement(),
            _ => None,
        }
    }

    fn advance(&mut self) -> Option<Delivery> {
        match &mut self.feed {
            Feed::Local(reader, current) => {
                *current = reader.next_piece().unwrap();
                let Some(piece) = current else {
                    reader.release_read();
                    return None;
                };
                reader.release_before(piece);
                let value = if piece.tag() == DATA { piece.remaining().into() } else { piece.value() };
                Some(Delivery {
                    tag: piece.tag(),
                    alignment: reader.alignment(),
                    records: piece.count(),
                    value,
                })
            }
            Feed::Remote(receiver) => receiver.advance().map(|got| Delivery {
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
            Feed::Local(reader, Some(piece)) => reader.bytes(piece),
            Feed::Remote(receiver) => receiver.current().unwrap().bytes(),
            _ => unreachable!("there is no delivery"),
        }
    }

    fn release(&mut self) {
        match &mut self.feed {
            Feed::Local(reader, _) => reader.release_read(),
            Feed::Remote(receiver) => receiver.release(),
            _ => {}
        }
    }
}
