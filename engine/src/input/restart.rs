//! Whether a restored input's channels go on at the checkpoint's barrier. One that starts earlier would
//! repeat records, and one that starts later would lose some.

use std::collections::BTreeMap;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Position, Result};

use super::settings::Settings;
use super::state::InputState;
use crate::gate::Step;
use crate::{Event, Gate};

/// The channels of a restored input that are not known yet to have started in the right place.
pub(super) struct RestartChecks(BTreeMap<usize, RestartCheck>);

impl RestartChecks {
    pub fn new(gate: &Gate, settings: &Settings, state: &InputState) -> Self {
        let check = |channel| {
            let (checkpoint_id, asked) = (settings.restored_id?, gate.position(channel));
            let check = RestartCheck {
                checkpoint_id,
                asked,
                is_partial: settings.first_barrier_id.is_some(),
                has_ended: state.has_end_of_data(channel),
                has_brought_records: false,
            };
            // A position that is the right one by its name needs no check.
            (asked != Some(Position::after_barrier(checkpoint_id))).then_some((channel, check))
        };
        Self((0..gate.admitted_channels()).filter_map(check).collect())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remove(&mut self, channel: usize) {
        self.0.remove(&channel);
    }

    /// Ends the step's channel with an error if the step shows that it has started in the wrong place.
    #[cold]
    pub fn check(&mut self, step: Step, gate: &mut Gate) -> Result<Step> {
        let (Step::Records { channel } | Step::Event { channel, .. } | Step::Announced { channel, .. }) =
            step;
        let Some(check) = self.0.get_mut(&channel) else { return Ok(step) };
        match check.judge(&step, gate.position(channel).is_some()) {
            Verdict::Open if !matches!(step, Step::Event { event: Event::End, .. }) => {}
            Verdict::Open | Verdict::Right => self.remove(channel),
            Verdict::Wrong(error) => {
                self.remove(channel);
                gate.cancel_channel(channel);
                return Err(error.on_channel(channel));
            }
        }
        Ok(step)
    }
}

/// Watches one channel of a restored input, whose position may or may not be the right one.
struct RestartCheck {
    checkpoint_id: u64,
    /// Where the channel stood when the input opened. `None` if it is known not to be stored.
    asked: Option<Position>,
    /// The channel's producer has run on, so its log holds what the checkpoint covers.
    is_partial: bool,
    /// The state has the end of the channel's data, so its log may have no barrier of the checkpoint.
    has_ended: bool,
    has_brought_records: bool,
}

/// What a channel's step shows.
enum Verdict {
    Open,
    Right,
    Wrong(Error),
}

impl RestartCheck {
    /// Only a channel that has given a step knows whether it `is_stored`.
    fn judge(&mut self, step: &Step, is_stored: bool) -> Verdict {
        if !is_stored && !self.is_partial {
            return Verdict::Right;
        }
        self.has_brought_records |= matches!(step, Step::Records { .. });
        let id = self.checkpoint_id;
        let barrier = if let Step::Event { event: Event::Barrier(barrier), .. } = step {
            Some(barrier.id())
        } else {
            None
        };
        let fault = match (self.asked.filter(|&asked| is_stored && self.is_elsewhere(asked)), barrier) {
            _ if self.has_ended && self.has_brought_records => {
                "its data had ended before that, and it brings records again; start it at its end".into()
            }
            _ if self.has_ended => return Verdict::Open,
            (Some(asked), _) => format!("it starts at `{asked}`; start it at `barrier:{id}`"),
            (None, Some(barrier)) if barrier > id => return Verdict::Right,
            (None, Some(barrier)) if self.has_brought_records => {
                format!("it has repeated records from before barrier {barrier}; start it at `barrier:{id}`")
            }
            (None, _) => return Verdict::Open,
        };
        let message = format!("it does not go on from the restored checkpoint, {id}: {fault}");
        Verdict::Wrong(Error::new(ErrorKind::InvalidState, message))
    }

    /// A producer that has restarted too may have begun a new log, which is read from its start.
    fn is_elsewhere(&self, asked: Position) -> bool {
        match asked {
            Position::START | Position::OLDEST => self.is_partial,
            // A number of records may be right, and the barrier after them tells. Another barrier is not.
            _ => asked.records().is_none(),
        }
    }
}
