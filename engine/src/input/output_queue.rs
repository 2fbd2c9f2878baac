//! The queue in which an output's records and events wait for room, and the rule for which barriers
//! may pass them. It does no I/O.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};

use super::unsent::{Recipient, Unsent, UnsentRecord};
use crate::{Event, Record};

/// A run or a block of records is closed at this size, so that none needs a large allocation.
pub(super) const BLOCK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct OutputQueue {
    /// The barriers and cancel markers that have overtaken the rest come first.
    entries: VecDeque<Unsent>,
    overtakers: usize,
    /// The newest records, which follow `entries`.
    open_block: BytesMut,
    entries_bytes: usize,
    /// The entries, besides the overtakers, that no barrier may pass: barriers and `EndOfData`.
    fences: usize,
}

fn is_fence(entry: &Unsent) -> bool {
    matches!(entry, Unsent::Event(_, Event::Barrier(_) | Event::EndOfData))
}

impl OutputQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.open_block.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.entries_bytes + self.open_block.len()
    }

    /// True if the record has filled a block.
    pub fn push_record(&mut self, to: Recipient, record: &Record<'_>) -> bool {
        UnsentRecord::append(&mut self.open_block, to, record);
        let is_full = self.open_block.len() >= BLOCK_BYTES;
        if is_full {
            self.close_block();
        }
        is_full
    }

    pub fn push(&mut self, entry: Unsent) {
        self.close_block();
        self.entries_bytes += entry.size_bytes();
        self.fences += usize::from(is_fence(&entry));
        self.entries.push_back(entry);
    }

    /// Puts a barrier or a cancel marker ahead of all records if no fence is in its way, and else
    /// at the back. True if it went ahead. Only an older barrier stops a cancel marker, which would abort it.
    pub fn push_ahead(&mut self, event: Event) -> bool {
        let stops = |entry: &Unsent| match (&event, entry) {
            (Event::CancelCheckpoint(id), Unsent::Event(_, Event::Barrier(barrier))) => barrier.id() < *id,
            (Event::CancelCheckpoint(_), _) => false,
            _ => is_fence(entry),
        };
        let is_stopped = self.fences > 0 && self.entries.range(self.overtakers..).any(stops);
        let entry = Unsent::Event(None, event);
        if is_stopped {
            self.push(entry);
            return false;
        }
        self.entries_bytes += entry.size_bytes();
        self.entries.insert(self.overtakers, entry);
        self.overtakers += 1;
        true
    }

    /// What the newest overtaker has passed. The records are shared, not copied.
    pub fn overtaken(&mut self) -> Vec<Unsent> {
        self.close_block();
        let is_data = |entry: &&Unsent| !matches!(entry, Unsent::Event(_, Event::CancelCheckpoint(_)));
        self.entries.range(self.overtakers..).filter(is_data).cloned().collect()
    }

    pub fn into_entries(mut self) -> Vec<Unsent> {
        self.close_block();
        self.entries.into()
    }

    pub fn front(&mut self) -> Option<&Unsent> {
        if self.entries.is_empty() {
            self.close_block();
        }
        self.entries.front()
    }

    /// Removes the first `bytes` of the block at the front.
    pub fn consume(&mut self, bytes: usize) {
        match self.entries.front_mut() {
            Some(Unsent::Records(block)) if bytes < block.len() => {
                block.advance(bytes);
                self.entries_bytes -= bytes;
            }
            _ => self.pop(),
        }
    }

    pub fn pop(&mut self) {
        let Some(entry) = self.entries.pop_front() else { return };
        self.entries_bytes -= entry.size_bytes();
        match self.overtakers.checked_sub(1) {
            Some(left) => self.overtakers = left,
            None => self.fences -= usize::from(is_fence(&entry)),
        }
    }

    fn close_block(&mut self) {
        if !self.open_block.is_empty() {
            let block = Unsent::Records(self.open_block.split().freeze());
            self.entries_bytes += block.size_bytes();
            self.entries.push_back(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Barrier;

    fn barrier(id: u64) -> Event {
        Event::Barrier(Barrier::new(id, 0))
    }

    /// Empties the queue. A block of records shows as `None`.
    fn drain(queue: &mut OutputQueue) -> Vec<Option<Event>> {
        let mut order = Vec::new();
        while let Some(entry) = queue.front() {
            order.push(if let Unsent::Event(_, event) = entry { Some(event.clone()) } else { None });
            queue.pop();
        }
        assert_eq!(queue.size_bytes(), 0);
        order
    }

    #[test]
    fn barriers_overtake_records_but_not_each_other() {
        let mut queue = OutputQueue::default();
        queue.push_record(Some(0), &Record::new(b"x"));
        assert!(queue.push_ahead(barrier(1)) && queue.push_ahead(barrier(2)));
        assert_eq!(queue.overtaken().len(), 1);
        assert_eq!(drain(&mut queue), [Some(barrier(1)), Some(barrier(2)), None]);
    }

    #[test]
    fn a_cancel_marker_passes_the_end_of_the_data_but_no_older_barrier() {
        let mut queue = OutputQueue::default();
        queue.push(Unsent::Event(None, Event::EndOfData));
        assert!(queue.push_ahead(Event::CancelCheckpoint(1)));
        queue.push(Unsent::Event(None, barrier(2)));
        assert!(!queue.push_ahead(Event::CancelCheckpoint(3)));
    }

    #[test]
    fn no_barrier_passes_a_queued_barrier_or_the_end_of_the_data() {
        for fence in [barrier(1), Event::EndOfData] {
            let mut queue = OutputQueue::default();
            queue.push_record(None, &Record::new(b"x"));
            queue.push(Unsent::Event(None, fence.clone()));
            assert!(!queue.push_ahead(barrier(2)));
            assert_eq!(drain(&mut queue), [None, Some(fence), Some(barrier(2))]);
            assert!(queue.push_ahead(barrier(3)));
        }
    }
}
