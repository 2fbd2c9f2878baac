//! How an input is set up. [`InputBuilder`](super::InputBuilder) documents each setting.

use std::time::Duration;

/// What an input does between a checkpoint's first barrier and its last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointMode {
    /// A channel pauses at its barrier until all have delivered theirs. The snapshot holds exactly
    /// the records before the barriers.
    #[default]
    ExactlyOnce,
    /// No channel pauses. The snapshot may hold later records too, which a restart repeats.
    AtLeastOnce,
    /// Exactly once, with barriers that overtake: the snapshot is taken as soon as a barrier is
    /// written, and the records that it overtook become part of the checkpoint. It needs
    /// [`consumers`](super::InputBuilder::consumers).
    Unaligned,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub mode: CheckpointMode,
    /// `None` is the default, which spares a final checkpoint.
    pub alignment_timeout: Option<Duration>,
    pub aligned_first: Duration,
    pub max_state_bytes: usize,
    pub debloat_target: Option<Duration>,
    /// Set for a partial restart: barriers with a lower id are ignored.
    pub first_barrier_id: Option<u64>,
    /// The id of the checkpoint that it starts from.
    pub restored_id: Option<u64>,
    /// That checkpoint is of a version without positions, so any of its channels may have been stored.
    pub lacks_positions: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: CheckpointMode::default(),
            alignment_timeout: None,
            aligned_first: Duration::ZERO,
            max_state_bytes: 256 << 20,
            debloat_target: None,
            first_barrier_id: None,
            restored_id: None,
            lacks_positions: false,
        }
    }
}
