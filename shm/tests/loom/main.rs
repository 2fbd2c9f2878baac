//! loom models of every hand-off between threads, on the real code. `.ci/loom` runs them, and
//! `.ci/loom-plants` shows that they fail when an ordering is weakened.
//!
//! A lost wake-up shows as a deadlock. Joining a thread orders everything, so a model that checks
//! after a join looks only where it was told to look.
//!
//! A model has two to four preemptions, unless `LOOM_MAX_PREEMPTIONS` says otherwise. The queue, the eventfd and
//! `membarrier` have substitutes in `sync.rs` and `cpu.rs`, and a loom cell stands for each record's bytes.
//!
//! Some orderings have no plant, and rest on their comments:
//!
//! - The bitmap's summary word, a reader's private pin bits, a subpartition's `armed` flag and the doorbell's epoch.
//!   Each only orders a later read-modify-write, queue push or lock, which loom always runs on the newest value.
//! - A ring's `wanted` word. The fences beside it already give the reader either its signal or the flush.
//! - The totals for metrics, which guard no memory.
//! - The second look at a cursor that follows a broadcast. The timer's exchange fails in the same cases.
#![cfg(loom)]

mod doorbell;
mod lending;
mod ready;
mod ring;
mod standing_in;
mod subscribers;
mod timer;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};
use loom::thread::spawn;
use tidegate_shm::{
    Doorbell, FlushMode, MEMBARRIER, Membarrier, Pin, PoolConfig, Reader, ReadySet, SharedWriter, Signal,
    Stall, Target, Writer,
};

/// Half a buffer.
const RECORD_BYTES: usize = 32;

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(body);
}

/// loom cannot see mapped memory, so each record's place in the pool has a cell that stands for it.
#[derive(Clone, Default)]
struct Shadow(Arc<std::sync::Mutex<HashMap<usize, UnsafeCell<()>>>>);

impl Shadow {
    fn write(&self, bytes: &mut [u8], value: u8) {
        self.0.lock().unwrap().entry(bytes.as_ptr().addr()).or_default().with_mut(|_| bytes.fill(value));
    }

    fn read(&self, bytes: &[u8]) -> Vec<u8> {
        let cells = self.0.lock().unwrap();
        bytes.chunks(RECORD_BYTES).map(|record| cells[&record.as_ptr().addr()].with(|_| record[0])).collect()
    }
}

fn config(subpartitions: usize, buffers: usize, backlog_bytes: usize) -> PoolConfig {
    PoolConfig {
        subpartitions,
        subscribers: 0,
        is_shared: false,
        slots: 4,
        reserved_slots: 2,
        buffer_bytes: 2 * RECORD_BYTES,
        buffers,
        max_claim_bytes: 64,
        backlog_bytes,
        overdraft_bytes: 0,
        alignment: 4,
        huge_pages: false,
    }
}

/// A writer with one floating buffer, whose subpartitions are full with one sealed slot.
struct Producer {
    writer: Writer,
    shadow: Shadow,
}

impl Producer {
    fn new(subpartitions: usize, mode: FlushMode) -> Self {
        Self::with_buffers(subpartitions, 1, mode)
    }

    fn with_buffers(subpartitions: usize, buffers: usize, mode: FlushMode) -> Self {
        Self::with_backlog(subpartitions, buffers, 1, mode)
    }

    fn with_backlog(subpartitions: usize, buffers: usize, backlog_bytes: usize, mode: FlushMode) -> Self {
        let config = config(subpartitions, buffers, backlog_bytes);
        Self { writer: Writer::create(config, mode).unwrap(), shadow: Shadow::default() }
    }

    fn shared(&self) -> Arc<SharedWriter> {
        self.writer.shared().clone()
    }

    fn consumer(&self, subpartition: usize) -> Consumer {
        let ready = ready_set(1);
        let reader = self.shared().lend(subpartition, signal(&ready, 0)).unwrap().read(());
        Consumer { reader, ready, shadow: self.shadow.clone(), seen: Vec::new() }
    }

    fn try_write(&mut self, subpartition: usize, value: u8) -> Result<(), Stall> {
        self.try_write_to(Target::Subpartition(subpartition), value)
    }

    fn try_write_to(&mut self, target: Target, value: u8) -> Result<(), Stall> {
        let mut claim = self.writer.claim(target, RECORD_BYTES)?;
        self.shadow.write(claim.bytes(), value);
        claim.commit();
        Ok(())
    }

    fn write_sealed(&mut self, subpartition: usize, value: u8) {
        self.try_write(subpartition, value).unwrap();
        self.writer.seal_all();
    }

    fn used_bytes(&mut self, subpartitions: usize) -> u64 {
        self.writer.seal_all();
        (0..subpartitions).for_each(|subpartition| _ = self.writer.has_reader(subpartition));
        self.shared().used_bytes()
    }
}

struct Consumer {
    reader: Reader,
    ready: Arc<ReadySet>,
    shadow: Shadow,
    seen: Vec<u8>,
}

impl Consumer {
    /// Reads what is flushed, and releases nothing.
    fn look(&mut self) {
        self.reader.scan_event().unwrap();
        while self.reader.advance_holding().unwrap().is_some() {
            self.seen.extend(self.shadow.read(self.reader.bytes()));
        }
    }

    fn pin(&mut self) -> Pin {
        self.look();
        self.reader.pin().unwrap()
    }

    /// Reads and releases as a gate does, asleep whenever there is nothing.
    fn read_until(&mut self, records: usize) {
        loop {
            self.look();
            self.reader.release();
            if self.seen.len() == records {
                return;
            }
            if self.reader.want_signal() {
                sleep_until(self.ready.doorbell(), || !collect(&self.ready).is_empty());
            }
        }
    }
}

fn ready_set(capacity: usize) -> Arc<ReadySet> {
    Arc::new(ReadySet::new(capacity).unwrap())
}

fn signal(set: &Arc<ReadySet>, entry: usize) -> Signal {
    Signal::new(set, entry).unwrap()
}

fn collect(set: &ReadySet) -> Vec<usize> {
    let mut entries = Vec::new();
    set.collect(|entry| entries.push(entry));
    entries
}

fn sleep_until(doorbell: &Doorbell, mut done: impl FnMut() -> bool) {
    loop {
        doorbell.prepare(None);
        if done() {
            return doorbell.cancel();
        }
        doorbell.wait(None);
    }
}

/// A parked thread or task.
#[derive(Default)]
struct Alarm {
    woken_and_closed: Mutex<(bool, bool)>,
    changed: Condvar,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.woken_and_closed.lock().unwrap().0 = true;
        self.changed.notify_one();
    }
}

impl Alarm {
    fn close(&self) {
        self.woken_and_closed.lock().unwrap().1 = true;
        self.changed.notify_one();
    }

    /// False if it was closed without being woken.
    fn wait(&self) -> bool {
        let mut state = self.woken_and_closed.lock().unwrap();
        while *state == (false, false) {
            state = self.changed.wait(state).unwrap();
        }
        std::mem::take(&mut state.0)
    }
}
