//! The text form of a trace: `MODE CHANNELS: STEP STEP …`.

use std::fmt;

use tidegate::{Barrier, CheckpointMode, Event, InputEvent};

const MAX_CHANNELS: usize = 1024;

/// The lines that hold a trace, with their numbers. `#` starts a comment.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    let bare = lines.map(|line| line.split_once('#').map_or(line, |(before, _)| before).trim());
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

pub struct Trace<'a> {
    mode_name: &'a str,
    pub mode: CheckpointMode,
    pub channels: usize,
    pub steps: Vec<Step<'a>>,
}

pub struct Step<'a> {
    pub text: &'a str,
    pub channel: usize,
    pub action: Action,
    pub outcomes: Vec<InputEvent>,
}

#[derive(PartialEq)]
pub enum Action {
    Emit(Event),
    /// The channel is added to the running input.
    Join,
    Fail,
    /// The failed channel gets a new producer.
    Replace,
}

impl<'a> Trace<'a> {
    /// Outcomes in the line are dropped.
    pub fn parse(line: &'a str) -> Result<Self, String> {
        let shape = || "expected `MODE CHANNELS: STEP STEP ...`, as in `exactly-once 2: b1@0 b1@1`";
        let (head, steps) = line.split_once(':').ok_or_else(shape)?;
        let [mode_name, channels] = head.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(shape().into());
        };
        let mode = match mode_name {
            "exactly-once" | "watermarks" => CheckpointMode::ExactlyOnce,
            "at-least-once" => CheckpointMode::AtLeastOnce,
            _ => {
                return Err(format!(
                    "the mode {mode_name:?} is none of exactly-once, at-least-once and watermarks"
                ));
            }
        };
        let channels = (channels.parse().ok().filter(|count| (1..=MAX_CHANNELS).contains(count)))
            .ok_or_else(|| format!("{channels:?} is no channel count from 1 to {MAX_CHANNELS}"))?;
        let mut joined = channels;
        let steps = steps.split_whitespace().map(|word| Step::parse(word, &mut joined));
        Ok(Self { mode_name, mode, channels, steps: steps.collect::<Result<_, _>>()? })
    }
}

impl<'a> Step<'a> {
    fn parse(word: &'a str, channels: &mut usize) -> Result<Self, String> {
        let text = word.split_once('=').map_or(word, |(step, _)| step);
        let (action, channel) = (text.split_once('@'))
            .and_then(|(action, channel)| Some((parse_action(action)?, channel.parse().ok()?)))
            .ok_or_else(|| format!("{word:?} is no step like b7@0, c7@0, w40@0, i@0, a@0 or e@0"))?;
        if action == Action::Join {
            if channel != *channels || channel == MAX_CHANNELS {
                return Err(format!("{text}: the next channel is {channels}, of {MAX_CHANNELS} at most"));
            }
            *channels += 1;
        }
        if channel >= *channels {
            return Err(format!("{text}: the channels are 0 to {}", *channels - 1));
        }
        Ok(Self { text, channel, action, outcomes: Vec::new() })
    }
}

fn parse_action(text: &str) -> Option<Action> {
    Some(Action::Emit(match text.split_at_checked(1)? {
        ("b", id) => Event::Barrier(Barrier::new(id.parse().ok()?, 0)),
        ("s", id) => Event::Barrier(Barrier::new(id.parse().ok()?, 0).aligned()),
        ("c", id) => Event::CancelCheckpoint(id.parse().ok()?),
        ("w", time) => Event::Watermark(time.parse().ok()?),
        ("i", "") => Event::Idle,
        ("a", "") => Event::Active,
        ("e", "") => Event::End,
        ("n", "") => return Some(Action::Join),
        ("f", "") => return Some(Action::Fail),
        ("r", "") => return Some(Action::Replace),
        _ => return None,
    }))
}

fn outcome_text(event: &InputEvent) -> Option<String> {
    Some(match event {
        InputEvent::Completed(checkpoint) => format!("checkpoint:{}", checkpoint.id()),
        InputEvent::Aborted { id, .. } => format!("abort:{id}"),
        InputEvent::Watermark(time) => format!("watermark:{time}"),
        InputEvent::Idle => "idle".into(),
        InputEvent::Active => "active".into(),
        _ => return None,
    })
}

impl fmt::Display for Trace<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}:", self.mode_name, self.channels)?;
        for step in &self.steps {
            write!(out, " {}", step.text)?;
            for (index, outcome) in step.outcomes.iter().filter_map(outcome_text).enumerate() {
                write!(out, "{}{outcome}", if index == 0 { '=' } else { ',' })?;
            }
        }
        Ok(())
    }
}
