//! The state behind an [`Input`](super::Input). [`reading`](super::reading) has its read loop,
//! [`checkpoints`](super::checkpoints) its handling of barriers, and [`flow`](super::flow) its control
//! of the channels.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::aligner::Aligner;
use super::debloat::Debloater;
use super::item::InputEvent;
use super::progress::Progress;
use super::replay::Replay;
use super::restart::RestartCheck;
use super::settings::Settings;
use super::state::{InFlight, InputState, Layout};
use crate::Gate;
use crate::gate::Run;

pub(crate) struct InputReader {
    pub(crate) gate: Gate,
    /// The application takes no records for now.
    pub(crate) held: bool,
    pub(crate) settings: Settings,
    pub(super) progress: Progress,
    pub(super) aligner: Aligner,
    pub(super) replay: Replay,
    pub(super) debloater: Option<Debloater>,
    pub(super) capture: Option<Capture>,
    pub(super) layout: Layout,
    /// What the application gets before anything else.
    pub(super) events: VecDeque<InputEvent>,
    pub(super) channels: Vec<ChannelControl>,
    /// The channels of a restored input that are not known yet to have started in the right place.
    pub(super) restart_checks: BTreeMap<usize, RestartCheck>,
    /// The channels that the application has paused.
    pub(super) paused: BTreeSet<usize>,
    /// The channels whose next run must wait, in the order in which their turns came.
    pub(super) withheld: Vec<usize>,
    /// The gate had the last turn, so the replay queues get the next.
    pub(super) replay_is_due: bool,
    pub(super) lent: Option<Lent>,
}

/// Why a channel may not be read, or only slowly.
#[derive(Clone, Copy, Default)]
pub(super) struct ChannelControl {
    /// The application has paused it.
    pub paused: bool,
    /// Its next run must wait, so it is paused until the application takes records again.
    pub withheld: bool,
    /// The limit that the application set on the gate.
    pub limit_bytes: Option<usize>,
    /// Its `EndOfData` has left the gate, though it may still be in the replay queue.
    pub end_of_data_taken: bool,
}

/// The run that the application was given last.
pub(super) struct Lent {
    pub channel: usize,
    pub size_bytes: usize,
    /// `None` if the run is the gate's.
    pub replayed: Option<Run>,
}

/// The state of a checkpoint between its snapshot and its outcome.
pub(super) struct Capture {
    pub state: InputState,
    pub size_bytes: usize,
}

impl Capture {
    pub fn add(&mut self, channel: usize, entry: &InFlight) {
        self.size_bytes += entry.size_bytes();
        self.state.in_flight[channel].push(entry.saved());
    }
}
