//! Measures how long a writer has no room, and which subpartition's consumer is the cause.
//!
//! A wait starts when a target is refused, and lasts until that target takes what was refused. So
//! neither a barrier nor a write to another subpartition ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tidegate_shm::Target;

use crate::metrics::partition_probe::PartitionProbe;

/// The kind of element that a write needs room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Record,
    Event,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Refusal {
    need: Need,
    /// The subpartition whose consumer holds the room.
    blamed: u32,
}

pub(super) struct Backpressure {
    pub(super) probe: Arc<PartitionProbe>,
    /// The refused write, if any, of each subpartition, and then of [`Target::All`].
    refusals: Box<[Option<Refusal>]>,
    /// How many refusals blame each subpartition, and then their sum. A stopwatch runs while its count
    /// is above 0.
    blames: Box<[u32]>,
}

impl Backpressure {
    pub(super) fn new(probe: Arc<PartitionProbe>) -> Self {
        let places = probe.backpressured.len();
        Self { probe, refusals: vec![None; places].into(), blames: vec![0; places].into() }
    }

    /// The index of [`Target::All`].
    fn all(&self) -> usize {
        self.refusals.len() - 1
    }

    /// Starts a wait: `target` has no room for `need`, because of subpartition `blamed`.
    pub(super) fn refused(&mut self, target: Target, need: Need, blamed: usize) {
        let place = if let Target::Subpartition(subpartition) = target { subpartition } else { self.all() };
        if need == Need::Record || self.refusals[place].is_none_or(|refusal| refusal.need == need) {
            self.set(place, Some(Refusal { need, blamed: blamed as u32 }));
        }
    }

    /// Ends a wait: `target` has room for `need`, or is closed.
    #[inline]
    pub(super) fn served(&mut self, target: Target, need: Need) {
        let all = self.all();
        if self.blames[all] == 0 {
            return;
        }
        let places = if let Target::Subpartition(index) = target { index..index + 1 } else { 0..all };
        for place in places.clone().filter(|&place| place < all).chain([all]) {
            let is_over = |refusal: Refusal| {
                (need == Need::Record || refusal.need == need)
                    && (place < all || places.contains(&(refusal.blamed as usize)))
            };
            if self.refusals[place].is_some_and(is_over) {
                self.set(place, None);
            }
        }
    }

    fn set(&mut self, place: usize, refusal: Option<Refusal>) {
        let before = std::mem::replace(&mut self.refusals[place], refusal);
        if before == refusal {
            return;
        }
        let (all, now) = (self.all(), Instant::now());
        let places = |refusal: Option<Refusal>| refusal.into_iter().flat_map(|it| [it.blamed as usize, all]);
        for place in places(refusal) {
            self.blames[place] += 1;
            self.probe.backpressured[place].start(now);
        }
        for place in places(before) {
            self.blames[place] -= 1;
            if self.blames[place] == 0 {
                self.probe.backpressured[place].stop(|| now);
            }
        }
    }
}

impl Drop for Backpressure {
    fn drop(&mut self) {
        self.served(Target::All, Need::Record);
        self.probe.has_writer.store(false, Relaxed);
    }
}
