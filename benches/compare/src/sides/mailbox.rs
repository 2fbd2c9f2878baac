//! The latency limit of shared memory: a ring of one record each way, and no cursor.
//!
//! The reader polls the record's last word, so at 64 bytes a round trip moves two cache lines.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::Options;
use crate::far_end::Child;
use crate::measure::{self, Endpoint, Idle};
use crate::work::{Checker, Record, Writer};

/// Keeps the two directions out of each other's lines and prefetches.
const GAP_WORDS: usize = 512;

struct Mailbox<'a, R> {
    outbox: &'a [AtomicU64],
    inbox: &'a [AtomicU64],
    last_word_seen: u64,
    record: R,
    idle: Idle,
}

impl<R: Record> Endpoint for Mailbox<'_, R> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        ensure!(count == 1, "a mailbox holds one record");
        writer.fill(self.record.words_mut());
        for (slot, word) in self.outbox[..R::WORDS].iter().zip(self.record.words()) {
            // The last word's release pairs with the acquire in `receive`.
            slot.store(*word, Ordering::Release);
        }
        Ok(())
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        // Acquire pairs with the release in `send`.
        while self.inbox[R::WORDS - 1].load(Ordering::Acquire) == self.last_word_seen {
            self.idle.once();
        }
        for (word, slot) in self.record.words_mut().iter_mut().zip(&self.inbox[..R::WORDS]) {
            *word = slot.load(Ordering::Relaxed);
        }
        self.last_word_seen = self.record.words()[R::WORDS - 1];
        checker.check(self.record.words());
        Ok(())
    }
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    let words = 2 * (R::WORDS + GAP_WORDS);
    let memory = super::shared_memory(words * 8)?;
    // SAFETY: the mapping is aligned, has this length, outlives the slice and is used only through it.
    let slots: &[AtomicU64] = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), words) };
    slots.iter().for_each(|slot| slot.store(u64::MAX, Ordering::Relaxed));
    let (ping, pong) = slots.split_at(words / 2);
    let end = |outbox, inbox| Mailbox {
        outbox,
        inbox,
        last_word_seen: u64::MAX,
        record: R::zeroed(),
        idle: options.idle,
    };
    let _far = Child::fork(|| measure::far(options, end(pong, ping)))?;
    measure::near(options, &mut end(ping, pong))
}
