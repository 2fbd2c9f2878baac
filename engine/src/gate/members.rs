//! The gate's own view of which channels come and go. Its handles have theirs in the [`table`](super::table).

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use tidegate_transport::lock;

use super::opener::Opener;
use super::table::{ChannelStatus, ChannelTable, SharedTable};

/// Once it is dropped, no channel can join.
pub(super) struct Members {
    pub(super) table: SharedTable,
    /// As the table had it when the gate last looked.
    pub(super) keep_open: bool,
    /// An `Input` owns the gate. It admits channels, acknowledges ends and frees numbers itself.
    pub(super) is_layered: bool,
    /// The channels whose ends wait for `Gate::acknowledge`. `None` if they never wait.
    pub(super) unacknowledged: Option<Vec<usize>>,
    /// The channels that a handle has added, until they are gone.
    added: BTreeSet<usize>,
    /// Those that are gone, until their numbers are freed.
    gone: Vec<usize>,
}

impl Members {
    pub(super) fn new(table: ChannelTable, unacknowledged: Option<Vec<usize>>) -> Self {
        let (keep_open, (added, gone)) = (table.keep_open, Default::default());
        Self { table: Arc::new(Mutex::new(table)), keep_open, is_layered: false, unacknowledged, added, gone }
    }

    pub(super) fn on_added(&mut self, channel: usize) {
        self.added.insert(channel);
    }

    /// `channel` has ended for good, and has nothing more to report or to acknowledge.
    pub(super) fn on_gone(&mut self, channel: usize) {
        self.gone.extend(self.added.take(&channel));
        if !self.is_layered {
            self.free_numbers();
        }
    }

    /// Lets handles use the numbers of the added channels that are gone.
    pub(super) fn free_numbers(&mut self) {
        if !self.gone.is_empty() {
            lock(&self.table).free_numbers.extend(self.gone.drain(..));
        }
    }

    /// Refuses further channels. Those that a handle has already opened still join the gate.
    pub(super) fn take_opener(&self) -> Opener {
        lock(&self.table).gate.take().expect("a gate joins one union").0
    }

    /// The channels' statuses, for a union. They are copied only if a handle still needs them.
    pub(super) fn into_statuses(self) -> VecDeque<ChannelStatus> {
        let has_handles = Arc::strong_count(&self.table) > 1;
        let channels = &mut lock(&self.table).channels;
        if has_handles { channels.clone() } else { std::mem::take(channels) }
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        table.gate = None;
        table.joining.drain(..).for_each(|joining| joining.probe.end());
    }
}
