//! The entries of an I/O thread's ready set. Each channel on the thread has one, by which its writer
//! or its gate tells the thread to look at it.

use std::io;
use std::sync::{Arc, Mutex};

use tidegate_shm::{ReadySet, Signal};

use crate::lock;

/// One I/O thread's ready set, and which of its entries are free.
pub struct IoSignals {
    /// The set.
    pub ready: Arc<ReadySet>,
    free: Mutex<FreeEntries>,
}

struct FreeEntries {
    returned: Vec<usize>,
    first_unused: usize,
    capacity: usize,
}

/// An entry that is taken until this is dropped. A late signal on a reused entry only makes the
/// thread look at a channel for nothing.
pub(super) struct SignalEntry {
    pub(super) signal: Signal,
    owner: Arc<IoSignals>,
}

impl IoSignals {
    /// The entry that stands for the thread's commands.
    pub const COMMANDS: usize = 0;

    /// A set of `capacity` entries.
    pub fn new(capacity: usize) -> io::Result<Arc<Self>> {
        let free =
            Mutex::new(FreeEntries { returned: Vec::new(), first_unused: Self::COMMANDS + 1, capacity });
        Ok(Arc::new(Self { ready: Arc::new(ReadySet::new(capacity)?), free }))
    }

    /// `None` if all are taken.
    pub(super) fn take(self: &Arc<Self>) -> Option<SignalEntry> {
        let mut free = lock(&self.free);
        let entry = free.returned.pop().or(Some(free.first_unused).filter(|&entry| entry < free.capacity))?;
        let signal = Signal::new(&self.ready, entry)?;
        free.first_unused = free.first_unused.max(signal.entry() + 1);
        Some(SignalEntry { signal, owner: self.clone() })
    }
}

impl Drop for SignalEntry {
    fn drop(&mut self) {
        lock(&self.owner.free).returned.push(self.signal.entry());
    }
}
