//! When a log is synced while it is written, and which of its barriers are durable.

use std::time::{Duration, Instant};

use super::format::Location;
use super::mark::Mark;
use super::segments::Segments;

/// The longest that bytes lie in a file before their sync is asked for. With the time that a batch is
/// gathered for, that makes a second.
const SYNC_TIME: Duration = Duration::from_secs(1).saturating_sub(super::BATCH_TIME);

/// Each list has a [`Durability::below`](crate::Durability::below) for each subpartition.
pub(super) struct DurableBarriers {
    durable: Box<[u64]>,
    /// What is durable once the files are, up to that place.
    awaited: Option<(Location, Box<[u64]>)>,
    /// A barrier or an ending was written since then.
    has_more: bool,
    /// When the bytes that no sync covers are due for one.
    due: Option<Instant>,
}

fn below(end: &Mark) -> u64 {
    if end.ending.is_some() { u64::MAX } else { end.barrier.map_or(0, |id| id.saturating_add(1)) }
}

impl DurableBarriers {
    /// For a log that is durable up to `ends`.
    pub(super) fn up_to(ends: &[Mark]) -> Self {
        Self { durable: ends.iter().map(below).collect(), awaited: None, has_more: false, due: None }
    }

    /// No more will be written, and all is durable.
    pub(super) fn cover_all(&mut self) {
        self.durable.fill(u64::MAX);
    }

    pub(super) fn below(&self, subpartition: usize) -> u64 {
        self.durable[subpartition]
    }

    /// A subpartition's end in the files has moved from `before` to `after`.
    pub(super) fn on_written(&mut self, before: &Mark, after: &Mark) {
        self.has_more |= below(before) != below(after);
    }

    /// Asks for the syncs that are due. True if more has become durable.
    pub(super) fn advance(&mut self, segments: &mut Segments, ends: &[Mark], now: Instant) -> bool {
        let reached = self.awaited.take_if(|(end, _)| *end <= segments.durable_end());
        let has_news = reached.map(|(_, durable)| self.durable = durable).is_some();
        if self.awaited.is_none() && std::mem::take(&mut self.has_more) {
            self.awaited = Some((segments.sync_end(), ends.iter().map(below).collect()));
        }
        if self.due.is_some_and(|due| due <= now) {
            segments.sync_end();
        }
        self.due = segments.has_new_bytes().then(|| self.due.unwrap_or(now + SYNC_TIME));
        has_news
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }
}
