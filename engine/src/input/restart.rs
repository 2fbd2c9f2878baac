//! Starts a restored input's channels where its checkpoint ends. One that started earlier would repeat
//! records, and one that started later would lose some.
//!
//! A stored channel is opened again at the position in the state. But the producer of one that was read up
//! to its barrier may have restarted without its log. Unless the application has ruled that out, the channel's
//! first step tells. A channel without a position starts where the application says, and is watched.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_transport::{Error, ErrorExt, ErrorKind, Position, Result};

use super::Input;
use super::saved_channel::{LogPosition, SavedChannel};
use super::settings::Settings;
use super::state::InputState;
use crate::gate::Step;
use crate::{Event, Gate};

#[derive(Default)]
pub(super) struct RestartChecks {
    /// The channels that are not known yet to have started in the right place.
    channels: BTreeMap<usize, RestartCheck>,
    /// At least once: the channels whose data had ended between the barrier and the snapshot. The
    /// snapshot has all that they bring again, and a stage could not pass on its results any more.
    repeating: BTreeSet<usize>,
}

/// What a channel's next step or error decides.
#[derive(Clone, Copy)]
enum Question {
    /// Whether it is still stored. If so, it is opened again here.
    IsStored(Position),
    /// Whether its log is still the same, and so has that position.
    HasPosition,
    /// Whether its records follow the checkpoint.
    FollowsCheckpoint,
}

impl RestartChecks {
    /// Moves the gate's stored channels to their positions.
    pub fn start(gate: &mut Gate, settings: &Settings, state: &InputState) -> Self {
        let mut checks = Self::default();
        let Some(checkpoint_id) = settings.restored_id else { return checks };
        let (is_partial, at_barrier) =
            (settings.first_barrier_id.is_some(), Position::after_barrier(checkpoint_id));
        for (channel, saved @ SavedChannel { feed, .. }) in state.channels.iter().enumerate() {
            let (asked, has_ended) = (gate.position(channel), saved.has_end_of_data());
            let may_be_new = match asked {
                Some(Position::START | Position::OLDEST) => !is_partial,
                asked => asked.is_none_or(|asked| asked == Position::after_records(0)),
            };
            let question = match feed.log {
                Some(_) if feed.finished => {
                    gate.finish_channel(channel);
                    continue;
                }
                Some(LogPosition { position, is_behind: false }) if may_be_new => {
                    Some(Question::IsStored(position))
                }
                Some(LogPosition { is_behind: false, .. }) | None if asked == Some(at_barrier) => None,
                Some(LogPosition { position, .. }) => {
                    gate.reopen(channel, position);
                    None
                }
                None => Some(Question::FollowsCheckpoint),
            };
            let (is_partial, has_brought_records) = (is_partial && settings.lacks_positions, false);
            let check = |question| RestartCheck {
                question,
                checkpoint_id,
                asked,
                is_partial,
                has_ended,
                has_brought_records,
            };
            checks.channels.extend(question.map(|question| (channel, check(question))));
            checks.repeating.extend((has_ended && feed.repeats).then_some(channel));
        }
        checks
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.channels.is_empty() && self.repeating.is_empty()
    }

    /// Whether the channel may yet be opened again, or turn out to be in the wrong place.
    pub fn doubts(&self, channel: usize) -> bool {
        self.channels.contains_key(&channel)
    }

    pub fn remove(&mut self, channel: usize) {
        self.channels.remove(&channel);
    }
}

impl Input {
    /// Passes on what the gate gave, or gives an error in its place if the channel has started in the wrong
    /// place. `None` if it is to be ignored.
    #[cold]
    pub(super) fn check_restart(&mut self, step: Result<Step>) -> Option<Result<Step>> {
        let channel = match &step {
            Ok(Step::Connection { .. }) => return Some(step),
            Ok(step) => step.channel(),
            Err(error) => error.channel().expect("a gate's error names its channel"),
        };
        let step = match self.restart_checks.channels.remove(&channel) {
            Some(check) => self.answer(channel, check, step)?,
            None => step,
        };
        match &step {
            Ok(Step::Records { .. }) if self.restart_checks.repeating.contains(&channel) => {
                self.gate.records().for_each(drop);
                return None;
            }
            Ok(Step::Event { event: Event::EndOfData | Event::End, .. }) => {
                self.restart_checks.repeating.remove(&channel);
            }
            _ => {}
        }
        Some(step)
    }

    /// Puts the check back unless `step` settles it.
    fn answer(
        &mut self,
        channel: usize,
        mut check: RestartCheck,
        step: Result<Step>,
    ) -> Option<Result<Step>> {
        let is_stored = self.gate.log_position(channel).is_some();
        let has_no_position = step.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSuchPosition);
        let (position, question) = match (check.question, step) {
            (Question::IsStored(position), _) if has_no_position => (position, None),
            (Question::IsStored(position), Ok(_)) if is_stored => (position, Some(Question::HasPosition)),
            (Question::HasPosition, _) if has_no_position => {
                self.activate(channel);
                // The oldest that is kept would hide a log that is the same, and has freed the position.
                let asked = check.asked.filter(|&asked| asked != Position::OLDEST);
                (asked.unwrap_or(Position::START), Some(Question::FollowsCheckpoint))
            }
            (Question::IsStored(_), Ok(step)) => {
                self.activate(channel);
                return Some(Ok(step));
            }
            (Question::FollowsCheckpoint, Ok(step)) if !self.restart_checks.repeating.contains(&channel) => {
                let subscribed_at = self.gate.subscribed_at(channel);
                check.asked = subscribed_at.or(check.asked);
                match check.judge(&step, is_stored || subscribed_at.is_some()) {
                    Verdict::Open if !matches!(step, Step::Event { event: Event::End, .. }) => {
                        self.restart_checks.channels.insert(channel, check);
                    }
                    Verdict::Open | Verdict::Right => {}
                    Verdict::Wrong(error) => {
                        self.gate.cancel_channel(channel);
                        return Some(Err(error.on_channel(channel)));
                    }
                }
                return Some(Ok(step));
            }
            (_, step) => return Some(step),
        };
        self.gate.reopen(channel, position);
        self.restart_checks
            .channels
            .extend(question.map(|question| (channel, RestartCheck { question, ..check })));
        None
    }
}

/// Watches one channel of a restored input, whose position may or may not be the right one.
struct RestartCheck {
    question: Question,
    checkpoint_id: u64,
    /// Where the channel stood when the input opened. `None` if it is known not to be stored.
    asked: Option<Position>,
    /// The channel's producer may have run on, so that its log holds what the checkpoint covers.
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
    /// Only a channel that has given a step knows whether it `is_stored`, or has positions because it is shared.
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
