//! The node's flush timer. It visits only partitions with armed subpartitions, and sleeps without them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use tidegate_shm::SharedWriter;

use crate::lock;

struct Entry {
    writer: Weak<SharedWriter>,
    period: Duration,
    due: Instant,
}

#[derive(Default)]
struct FlusherShared {
    added: Mutex<Vec<Entry>>,
    /// Relaxed throughout: an unpark follows each store.
    stop: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Wake for FlusherShared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

#[derive(Default)]
pub(crate) struct Flusher {
    shared: Arc<FlusherShared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Flusher {
    /// Starts the thread if need be, and returns what wakes it.
    pub(crate) fn waker(&self) -> std::io::Result<Waker> {
        let mut thread = lock(&self.thread);
        if self.shared.thread.get().is_none() {
            let shared = self.shared.clone();
            let handle = super::thread::spawn("tidegate-flush".into(), move || run(&shared))?;
            let _ = self.shared.thread.set(handle.thread().clone());
            *thread = Some(handle);
        }
        Ok(self.shared.clone().into())
    }

    pub(crate) fn watch(&self, writer: &Arc<SharedWriter>, interval: Duration) {
        // A tenth of the interval is left for waking up.
        let entry =
            Entry { writer: Arc::downgrade(writer), period: interval - interval / 10, due: Instant::now() };
        // The thread is not woken for this. It looks here whenever a subpartition is armed.
        let mut added = lock(&self.shared.added);
        if added.len() == added.capacity() {
            added.retain(|entry| entry.writer.strong_count() > 0);
        }
        added.push(entry);
    }

    pub(crate) fn stop(&self) {
        self.shared.stop.store(true, Relaxed);
        self.shared.wake_by_ref();
        let handle = lock(&self.thread).take();
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }
}

fn run(shared: &FlusherShared) {
    let mut entries = Vec::new();
    while !shared.stop.load(Relaxed) {
        entries.append(&mut lock(&shared.added));
        let now = Instant::now();
        let mut next_due = None::<Instant>;
        entries.retain_mut(|entry: &mut Entry| {
            let Some(writer) = entry.writer.upgrade() else { return false };
            // A partition that has been quiet is overdue, so its first record leaves at once.
            if writer.is_scheduled() && entry.due <= now {
                writer.flush_armed();
                entry.due = now + entry.period;
            }
            if writer.is_scheduled() {
                next_due = Some(next_due.map_or(entry.due, |due| due.min(entry.due)));
            }
            true
        });
        match next_due {
            Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}
