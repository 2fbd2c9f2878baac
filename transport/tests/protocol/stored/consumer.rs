//! A simulated consumer, which checks each item against the script.

use std::task::Poll;

use tidegate_shm::DATA;
use tidegate_transport::record::{self, tag};
use tidegate_transport::{ChannelReader, Position};

use super::disk::MemoryFiles;
use super::script::{Item, Script};

pub struct Consumer {
    reader: ChannelReader,
    subpartition: usize,
    start: Position,
    /// The index of the next item, once the channel is open.
    pub next: Option<usize>,
    parts: Vec<u8>,
    /// The last barrier that it has read, and the number of items up to it.
    barrier: Option<(u64, usize)>,
    pub outcome: Option<Result<(), String>>,
    /// How often it has left the writer's pool, and a ring of the store.
    pub falls: usize,
    pub rejoins: usize,
}

impl Consumer {
    pub fn new(reader: ChannelReader, subpartition: usize, start: Position) -> Self {
        Self {
            reader,
            subpartition,
            start,
            next: None,
            parts: Vec::new(),
            barrier: None,
            outcome: None,
            falls: 0,
            rejoins: 0,
        }
    }

    pub fn position(&self) -> Option<(usize, Position)> {
        self.next.and(self.reader.position_less(0, 0)).map(|position| (self.subpartition, position))
    }

    /// Binds the disk to what the consumer has been told is durable.
    pub fn promise(&self, files: &MemoryFiles) {
        let told = self.barrier.filter(|(id, _)| self.reader.handle().is_durable(*id) == Poll::Ready(true));
        let ended = self.next.filter(|_| self.outcome == Some(Ok(())));
        files
            .0
            .lock()
            .unwrap()
            .promise(self.subpartition, ended.or(told.map(|(_, items)| items)).unwrap_or(0));
    }

    /// Whether it still waits to hear that its last barrier is durable, or never will be.
    pub fn awaits_news(&self) -> bool {
        self.barrier.is_some_and(|(id, _)| self.reader.handle().is_durable(id).is_pending())
    }

    /// The number of items before the reader's position, which must agree with the script.
    fn items_before(&self, items: &[Item]) -> usize {
        let text = self.reader.position_less(0, 0).unwrap().to_string();
        let counts =
            Vec::from_iter(text.split(['+', '@']).take(2).map(|count| count.parse::<usize>().unwrap()));
        let before = &items[..counts[0] + counts[1]];
        assert_eq!(before.iter().filter(|item| matches!(item, Item::Record(_))).count(), counts[0]);
        before.len()
    }

    fn check_start(&self, script: &Script) -> usize {
        let items = &script.items[self.subpartition];
        let (first, at) = (self.items_before(items), self.reader.position_less(0, 0).unwrap());
        match self.start.to_string().as_str() {
            "start" => assert_eq!(first, 0),
            "oldest" | "latest" => {}
            text if text.starts_with("time:") => {
                let (_, begun) = script.times.iter().find(|(time, _)| *time == self.start).unwrap();
                assert!(first <= begun[self.subpartition], "an item of that time is left out");
            }
            text if text.starts_with("record:") => {
                assert_eq!(at.records(), self.start.records());
                assert!(
                    matches!(items[..first].last(), None | Some(Item::Record(_))),
                    "an event is left out"
                );
            }
            text if text.starts_with("barrier:") => {
                assert_eq!(items[first - 1], Item::barrier(text[8..].parse().unwrap()))
            }
            text => assert_eq!(at.to_string().split('@').next(), text.split('@').next()),
        }
        first
    }

    /// Reads up to `chunks`. False if there was nothing.
    pub fn read(&mut self, script: &Script, chunks: usize) -> bool {
        let items = &script.items[self.subpartition];
        self.reader.apply_update();
        if self.next.is_none() && self.reader.ring().is_some() {
            self.next = Some(self.check_start(script));
        }
        (0..chunks).take_while(|_| self.outcome.is_none() && self.read_chunk(items)).count() > 0
    }

    fn read_chunk(&mut self, items: &[Item]) -> bool {
        let (was_open, was_live) = (self.reader.ring().is_some(), self.reader.is_live());
        let chunk = match self.reader.advance() {
            Ok(Some(chunk)) => chunk,
            Ok(None) => return false,
            Err(error) => return self.outcome.replace(Err(error.to_string())).is_none(),
        };
        if was_open && self.reader.ring().is_none() {
            *if was_live { &mut self.falls } else { &mut self.rejoins } += 1;
        }
        let (bytes, next) = (self.reader.bytes(), self.next.as_mut().unwrap());
        let mut expect = |item: Item| {
            assert!(items[*next] == item, "item {next} is wrong");
            *next += 1;
        };
        match chunk.tag {
            tag::ABANDON => self.parts.clear(),
            tag::FAIL => self.outcome = Some(Err(String::from_utf8(bytes.to_vec()).unwrap())),
            DATA if chunk.value > 0 || !self.parts.is_empty() => {
                self.parts.extend_from_slice(bytes);
                (chunk.value == 0).then(|| expect(Item::Record(std::mem::take(&mut self.parts))));
            }
            DATA => {
                let mut rest = bytes;
                while !rest.is_empty() {
                    let len = rest.len() - record::split(rest, self.reader.alignment()).unwrap().rest.len();
                    expect(Item::Record(rest.split_off(..len).unwrap().to_vec()));
                }
            }
            tag => {
                assert!(self.parts.is_empty(), "an event interrupts a record");
                let value = if bytes.is_empty() { chunk.value } else { chunk.value >> 32 << 32 };
                expect(Item::Event { tag, value, body: bytes.to_vec() });
                if tag == tag::BARRIER {
                    self.barrier = Some((u64::from_le_bytes(*bytes.first_chunk().unwrap()), *next));
                }
                self.outcome = (tag == tag::END).then_some(Ok(()));
            }
        }
        assert!(self.outcome.is_some() || self.next == Some(self.items_before(items)));
        true
    }
}
