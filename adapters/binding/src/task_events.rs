//! A queue for a partition's task events, as the node's threads must not run another language's code.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use tidegate::{Error, ErrorKind};
use tidegate_transport::ErrorExt;

use crate::Polled;

/// An event has up to 16 KiB, so a full queue holds up to 16 MiB.
const MOST_EVENTS: usize = 1024;

/// The subpartition whose consumer sent it, and the payload.
type TaskEvent = (usize, Vec<u8>);

#[derive(Default)]
struct Queue {
    events: VecDeque<TaskEvent>,
    /// How many found no room after those in `events`. None is queued until the reader has been told.
    dropped: u64,
    is_closed: bool,
    waker: Option<Waker>,
}

/// The task events of one partition, for any thread.
#[derive(Clone)]
pub struct TaskEvents(Arc<SharedQueue>);

struct SharedQueue {
    queue: Mutex<Queue>,
    changed: Condvar,
    process: u32,
}

/// The queues of one node, so that its shutdown can end the waits for them.
#[derive(Default)]
pub struct NodeQueues(Mutex<Vec<Weak<SharedQueue>>>);

impl NodeQueues {
    /// Adds a partition's queue, if it has one.
    pub fn add(&self, events: Option<&TaskEvents>) {
        let Some(events) = events else { return };
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&events.0));
    }

    /// Closes them all.
    pub fn close(&self) {
        let queues = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        queues.iter().filter_map(Weak::upgrade).for_each(|queue| TaskEvents(queue).close());
    }
}

/// The partition's end of the queue.
struct Handler(TaskEvents);

impl Drop for Handler {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl TaskEvents {
    /// A handler for `PartitionBuilder::on_task_event`, and the queue that it fills.
    pub(crate) fn new() -> (impl Fn(usize, &[u8]) + Send + Sync + 'static, Self) {
        let events = Self(Arc::new(SharedQueue {
            queue: Mutex::default(),
            changed: Condvar::new(),
            process: std::process::id(),
        }));
        let handler = Handler(events.clone());
        (move |subpartition, payload: &[u8]| handler.push(subpartition, payload), events)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        queue.waker.take().into_iter().for_each(Waker::wake);
        self.0.changed.notify_all();
    }

    /// From now on a read does not wait for more events.
    fn close(&self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if self.0.process == std::process::id() {
            self.change(|queue| queue.is_closed = true);
        }
    }

    /// The next event, or `None` once it is closed or the partition is gone. If there is none within `time`, a later one wakes
    /// `waker`. Where events were dropped, one read gives `Limit`.
    pub fn next_within(&self, time: Duration, waker: Option<&Waker>) -> Polled<TaskEvent> {
        if self.0.process != std::process::id() {
            return Poll::Ready(Err(Error::new(
                ErrorKind::Forked,
                "task events stay with the parent of a fork",
            )));
        }
        let is_quiet = |queue: &mut Queue| queue.events.is_empty() && queue.dropped == 0 && !queue.is_closed;
        let (mut queue, _) = self
            .0
            .changed
            .wait_timeout_while(self.queue(), time, is_quiet)
            .unwrap_or_else(PoisonError::into_inner);
        if is_quiet(&mut queue) {
            queue.waker = waker.cloned().or(queue.waker.take());
            return Poll::Pending;
        }
        Poll::Ready(match queue.events.pop_front() {
            None if queue.dropped > 0 => {
                let dropped = std::mem::take(&mut queue.dropped);
                let message = format!("{dropped} task events were dropped, as {MOST_EVENTS} were unread");
                Err(Error::new(ErrorKind::Limit, message))
            }
            event => Ok(event),
        })
    }
}

impl Handler {
    fn push(&self, subpartition: usize, payload: &[u8]) {
        self.0.change(|queue| {
            if queue.dropped == 0 && queue.events.len() < MOST_EVENTS {
                queue.events.push_back((subpartition, payload.to_vec()));
            } else {
                queue.dropped += 1;
            }
        });
    }
}
