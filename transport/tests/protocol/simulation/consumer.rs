//! One channel's gate: it reads the real channel reader, and checks all that it gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use tidegate_shm::{Chunk, DATA};
use tidegate_transport::record::tag;
use tidegate_transport::{Address, ChannelHandle, ChannelReader, EndReason, ReadCounts};

use super::Seen;
use super::producer::{Item, Owed};
use crate::seeds::one_in;

pub struct Consumer {
    pub node: usize,
    /// The producer and the subpartition. `None` for a request that must be refused or time out.
    pub source: Option<(usize, usize)>,
    pub address: Address,
    pub timeout: Duration,
    /// When its address was given, and how many faults there had been by then.
    pub located: Option<(Instant, usize)>,
    pub handle: Arc<ChannelHandle>,
    /// `None` once it has ended.
    pub reader: Option<ChannelReader>,
    /// It was signalled, or has not run dry since.
    pub due: bool,
    /// It takes announcements only.
    pub paused: bool,
    /// It keeps every chunk that it can.
    pub hoards: bool,
    pub window: Option<u64>,
    /// Bytes in place, each with a copy.
    pub kept: Vec<(Bytes, Vec<u8>)>,
    /// It is checked only at the next turn, so that a buffer reused too early shows.
    current: Option<Chunk>,
    /// The parts of a spanning record so far, and its size.
    parts: Option<(Vec<u8>, usize)>,
    pub counts: ReadCounts,
}

impl Consumer {
    pub fn new(
        node: usize,
        source: Option<(usize, usize)>,
        address: Address,
        timeout: Duration,
        reader: ChannelReader,
    ) -> Self {
        Self {
            node,
            source,
            address,
            timeout,
            located: None,
            handle: reader.handle().clone(),
            reader: Some(reader),
            due: false,
            paused: false,
            hoards: false,
            window: None,
            kept: Vec::new(),
            current: None,
            parts: None,
            counts: ReadCounts::default(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.reader.is_some() && self.handle.transport().is_some()
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.due |= self.paused && !paused;
        self.paused = paused;
    }

    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        self.reader.iter_mut().for_each(|reader| reader.set_window(bytes));
    }

    pub fn drop_kept(&mut self, index: usize) {
        let (kept, copy) = self.kept.swap_remove(index);
        assert!(kept == copy, "kept bytes changed");
    }

    /// One turn. Returns how the channel ended, if it now has.
    pub fn turn(&mut self, owed: &mut Owed, rng: &mut Rng, seen: &mut Seen) -> Option<EndReason> {
        let mut reader = self.reader.take()?;
        reader.apply_update();
        while let Some(announcement) = reader.announcement().unwrap() {
            assert!(owed.announcements.pop_front() == Some(announcement), "a barrier was announced wrongly");
        }
        if !self.paused {
            if let Some(chunk) = self.current.take() {
                self.check(&reader, chunk, owed, seen);
                if tag::is_last(chunk.tag) {
                    assert!(owed.items.is_empty() && owed.announcements.is_empty());
                    reader.acknowledge();
                    return self.handle.end_reason();
                }
                if chunk.tag == DATA
                    && (self.hoards || one_in(rng, 6))
                    && let Some(kept) = reader.keep()
                {
                    seen.kept += 1;
                    self.kept.push((kept, reader.bytes().to_vec()));
                }
                if rng.bool() {
                    reader.release();
                }
            }
            match reader.advance() {
                Ok(chunk) => self.current = chunk,
                Err(_) => return self.handle.end_reason(),
            }
        }
        self.due = (self.current.is_some() && !self.paused) || !reader.want_signal();
        self.reader = Some(reader);
        None
    }

    fn check(&mut self, reader: &ChannelReader, chunk: Chunk, owed: &mut Owed, seen: &mut Seen) {
        let mut parts = self.parts.take();
        let mut bytes = reader.bytes();
        let is_data = chunk.tag == DATA;
        self.counts.records += u64::from(chunk.records);
        self.counts.bytes += if is_data { bytes.len() as u64 } else { 0 };
        self.counts.buffers += u64::from(is_data);
        self.counts.events += u64::from(chunk.tag > tag::ABANDON);
        assert_eq!(self.handle.counts(), self.counts);
        if !is_data {
            let Some(Item::Event(event)) = owed.items.pop_front() else { panic!("an event is out of order") };
            assert!(event.tag == chunk.tag && event.body == bytes, "an event changed");
            assert!(!bytes.is_empty() || event.value == chunk.value, "an event's value changed");
            assert_eq!(parts.is_some(), event.tag == tag::ABANDON);
            seen.abandoned += usize::from(parts.is_some());
            return;
        }
        assert!(bytes.as_ptr().addr().is_multiple_of(reader.alignment()));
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
}
