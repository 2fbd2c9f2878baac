//! A checkpoint that has all its barriers, and waits until those of stored channels and outputs are on the disk.
//!
//! Records flow meanwhile. The next snapshot waits, so that the application has one checkpoint at a time.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::aligner::DEFAULT_TIMEOUT;
use super::item::{AbortReason, Checkpoint, InputEvent};
use crate::Gate;

/// `None` without stored outputs. Otherwise the last checkpoint for which a stage has synced them, with the number
/// of one that has failed.
pub(super) type SyncedOutputs = Option<Option<(u64, Result<(), usize>)>>;

pub(super) struct UnsyncedCheckpoint {
    checkpoint: Checkpoint,
    began: Instant,
    /// The channels whose barriers are not known to be durable, in order.
    channels: Vec<usize>,
    pub deadline: Option<Instant>,
    failure: Option<AbortReason>,
}

impl UnsyncedCheckpoint {
    /// `timeout` counts from when the checkpoint began, and the default from `now`.
    pub fn new(checkpoint: Checkpoint, gate: &Gate, timeout: Option<Duration>, now: Instant) -> Self {
        let left = timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.saturating_sub(checkpoint.alignment));
        let deadline = now.checked_add(left);
        let (began, channels) = (now - checkpoint.alignment, (0..gate.admitted_channels()).collect());
        Self { checkpoint, began, channels, deadline, failure: None }
    }

    pub fn id_and_beginning(&self) -> (u64, Instant) {
        (self.checkpoint.id(), self.began)
    }

    pub fn waits_for(&self, channel: usize) -> bool {
        self.channels.binary_search(&channel).is_ok()
    }

    /// The channel has failed or is being cancelled, so it will bring no news.
    pub fn lose(&mut self, channel: usize) {
        if self.waits_for(channel) {
            self.failure.get_or_insert(AbortReason::NotDurable { channel });
        }
    }

    /// Takes in the channels' news. True once the checkpoint has its outcome.
    pub fn update(&mut self, gate: &Gate, outputs: SyncedOutputs) -> bool {
        self.channels.retain(|&channel| {
            let is_durable = gate.is_durable(channel, self.checkpoint.id());
            if is_durable == Poll::Ready(false) {
                self.failure.get_or_insert(AbortReason::NotDurable { channel });
            }
            gate.set_awaited(channel, is_durable.is_pending());
            is_durable.is_pending()
        });
        let outputs = outputs.map(|last| last.filter(|&(id, _)| id == self.checkpoint.id()));
        if let Some(Some((_, Err(output)))) = outputs {
            self.failure.get_or_insert(AbortReason::OutputNotDurable { output });
        }
        if self.channels.is_empty() {
            // The outputs get the barrier only after the application's snapshot, which is no part of aligning.
            self.deadline = self.deadline.map(|deadline| deadline.max(self.began + DEFAULT_TIMEOUT));
        }
        let is_synced = self.channels.is_empty() && outputs != Some(None);
        if !is_synced && self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.failure.get_or_insert(AbortReason::TimedOut);
        }
        is_synced || self.failure.is_some()
    }

    pub fn into_outcome(self) -> InputEvent {
        let (id, alignment) = (self.checkpoint.id(), self.checkpoint.alignment);
        self.failure.map_or(InputEvent::Completed(self.checkpoint), |reason| InputEvent::Aborted {
            id,
            reason,
            alignment,
        })
    }
}
