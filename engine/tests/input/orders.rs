//! Every order of a few events on three channels.

use tidegate::{Event, InputEvent};

use crate::rig::on_all_transports_at_once;
use crate::trace::Action;
use crate::traces::replay;

const CHANNELS: usize = 3;

type Steps = Vec<(&'static str, usize)>;

/// Every order of the events, on every choice of channels. Nothing follows a channel's end.
fn placements(events: &[&'static str]) -> Vec<Steps> {
    if events.is_empty() {
        return vec![Vec::new()];
    }
    let mut all = Vec::new();
    for (index, &last) in events.iter().enumerate() {
        for before in placements(&[&events[..index], &events[index + 1..]].concat()) {
            let open = (0..CHANNELS).filter(|&channel| !before.contains(&("e", channel)));
            all.extend(open.map(|channel| [&before[..], &[(last, channel)]].concat()));
        }
    }
    all
}

/// Every way to interleave the channels' own sequences.
fn interleavings(scripts: [&[&'static str]; CHANNELS]) -> Vec<Steps> {
    let mut all = Vec::new();
    for channel in 0..CHANNELS {
        let mut rest = scripts;
        if let Some(&last) = rest[channel].split_off_last() {
            all.extend(interleavings(rest).iter().map(|before| [&before[..], &[(last, channel)]].concat()));
        }
    }
    if all.is_empty() { vec![Vec::new()] } else { all }
}

/// Whether channels are first used in the order 0, 1, 2. The other orders only rename them.
fn is_canonical(steps: &Steps) -> bool {
    let use_one =
        |used: usize, &(_, channel): &(_, usize)| (channel <= used).then_some(used.max(channel + 1));
    steps.iter().try_fold(0, use_one).is_some()
}

fn line(mode: &str, steps: &Steps) -> String {
    let first_channels = CHANNELS - steps.iter().filter(|(event, _)| *event == "n").count();
    steps.iter().fold(format!("{mode} {first_channels}:"), |line, (event, channel)| {
        format!("{line} {event}@{channel}")
    })
}

/// The ids that are sure to begin: each the highest so far, on a channel that cannot be paused.
fn begun(steps: &Steps) -> Vec<u64> {
    let id = |event: &str| event[1..].parse::<u64>().ok();
    let begins = |&(index, &(event, channel)): &(usize, &(&str, usize))| {
        steps[..index].iter().all(|&(earlier, on)| {
            id(earlier) < id(event) && !(on == channel && earlier.starts_with(['b', 's']))
        })
    };
    steps.iter().enumerate().filter(begins).filter_map(|(_, (event, _))| id(event)).collect()
}

/// A checkpoint's id, and whether it completed.
fn outcome(event: &InputEvent) -> Option<(u64, bool)> {
    match event {
        InputEvent::Completed(checkpoint) => Some((checkpoint.id(), true)),
        InputEvent::Aborted { id, .. } => Some((*id, false)),
        _ => None,
    }
}

#[test]
fn two_barriers_a_cancel_and_an_end_give_one_outcome_each_and_leave_nothing_paused() {
    let mut orders = [placements(&["b1", "b2", "c1", "e"]), placements(&["b1", "b2", "c2", "e"])].concat();
    orders.retain(is_canonical);
    orders.extend(interleavings([&["b1", "b2"], &["c1", "b2"], &["b1", "e"]]));
    orders.extend(interleavings([&["b1", "b2"], &["b1", "c2"], &["b1", "e"]]));
    orders.extend(interleavings([&["s1", "b2"], &["b1", "b2"], &["b2"]]));
    for steps in &mut orders {
        // This checkpoint completes only if every channel can still be read. The cancel marker
        // frees those that rightly wait for a barrier which never comes.
        let open: Vec<_> = (0..CHANNELS).filter(|&channel| !steps.contains(&("e", channel))).collect();
        steps
            .extend(["c3", "b4"].iter().flat_map(|&event| open.iter().map(move |&channel| (event, channel))));
    }
    on_all_transports_at_once(|pair| {
        for (steps, mode) in
            orders.iter().flat_map(|steps| [(steps, "exactly-once"), (steps, "at-least-once")])
        {
            let line = line(mode, steps);
            let trace = replay(pair, &line);
            let outcomes: Vec<_> =
                trace.steps.iter().flat_map(|step| &step.outcomes).filter_map(outcome).collect();
            assert!(outcomes.is_sorted_by(|earlier, later| earlier.0 < later.0), "{trace}");
            assert!(begun(steps).iter().all(|id| outcomes.iter().any(|outcome| outcome.0 == *id)), "{trace}");
            assert_eq!(outcomes.last(), Some(&(4, true)), "{trace}");
        }
    });
}

/// The step at which checkpoint 1 has its outcome, and whether it completes.
fn first_outcome(steps: &Steps) -> (usize, bool) {
    let (mut awaited, mut has_begun, mut has_failed) = (vec![0, 1], false, false);
    for (index, &(event, channel)) in steps.iter().enumerate() {
        match event {
            "n" => awaited.push(channel),
            "f" | "r" => has_failed = event == "f",
            _ => awaited.retain(|&other| other != channel),
        }
        has_begun |= event == "b1";
        if has_begun && (has_failed || awaited.is_empty()) {
            return (index, !has_failed);
        }
    }
    unreachable!("every channel delivers the barrier or ends")
}

#[test]
fn a_checkpoint_waits_for_a_channel_that_joins_and_completes_only_while_none_has_failed() {
    let mut orders = Vec::new();
    for mode in ["exactly-once", "at-least-once"] {
        for joiner in [&["n", "b1"], &["n", "e"]] {
            orders.extend(
                interleavings([&["b1"], &["f", "r", "b1"], joiner]).into_iter().map(|steps| (mode, steps)),
            );
        }
    }
    // Only in this mode is a channel read past its barrier, so that its failure shows.
    let late_failures = interleavings([&["b1"], &["b1", "f", "r"], &["n", "b1"]]);
    orders.extend(late_failures.into_iter().map(|steps| ("at-least-once", steps)));
    for (_, steps) in &mut orders {
        let open = Vec::from_iter((0..CHANNELS).filter(|&channel| !steps.contains(&("e", channel))));
        steps.extend(open.into_iter().map(|channel| ("b2", channel)));
    }
    on_all_transports_at_once(|pair| {
        for (mode, steps) in &orders {
            let line = line(mode, steps);
            let trace = replay(pair, &line);
            let outcomes = trace.steps.iter().enumerate().flat_map(|(index, step)| {
                step.outcomes.iter().filter_map(outcome).map(move |outcome| (index, outcome))
            });
            let (index, completes) = first_outcome(steps);
            assert!(outcomes.eq([(index, (1, completes)), (steps.len() - 1, (2, true))]), "{trace}");
        }
    });
}

/// The rules of the merge, recomputed from nothing at each step.
#[derive(Default)]
struct Model {
    /// The watermark and idleness of each channel, or `None` once it has finished.
    channels: Vec<Option<(Option<i64>, bool)>>,
    /// The channel that has failed and was not replaced.
    failed: Option<usize>,
    output: Option<i64>,
    idle: bool,
}

impl Model {
    fn step(&mut self, channel: usize, action: &Action) -> Vec<InputEvent> {
        if *action == Action::Join {
            self.channels.push(Some((self.output, false)));
        }
        let (watermark, idle) = self.channels[channel].unwrap();
        self.channels[channel] = match action {
            Action::Emit(Event::Watermark(time)) if !idle => Some((watermark.max(Some(*time)), idle)),
            Action::Emit(Event::Watermark(_)) | Action::Fail => Some((watermark, idle)),
            Action::Emit(Event::End) => None,
            other => Some((watermark, *other == Action::Emit(Event::Idle))),
        };
        match action {
            Action::Fail => self.failed = Some(channel),
            Action::Replace => self.failed = None,
            _ => {}
        }
        let open = || self.channels.iter().flatten();
        let all_idle = open().all(|&(_, idle)| idle);
        let target = if all_idle {
            open().map(|&(time, _)| time).max()
        } else {
            open().filter(|&&(time, idle)| !idle && time >= self.output).map(|&(time, _)| time).min()
        };
        let target =
            self.failed.map_or(target, |failed| target.min(self.channels[failed].map(|(time, _)| time)));
        let all_idle = all_idle && (self.idle || self.failed.is_none());
        let mut outcomes = Vec::new();
        outcomes.extend((self.idle && !all_idle).then_some(InputEvent::Active));
        outcomes.extend(target.flatten().filter(|&time| Some(time) > self.output).map(InputEvent::Watermark));
        outcomes.extend((all_idle && !self.idle).then_some(InputEvent::Idle));
        (self.output, self.idle) = (self.output.max(target.flatten()), all_idle);
        outcomes
    }
}

#[test]
fn a_watermark_an_idle_an_active_and_an_end_agree_with_the_model() {
    // From here the four events reach every rule: channel 0 is active, 1 idle and behind, and 2
    // idle and ahead.
    let start = [("w20", 0), ("w10", 1), ("w30", 2), ("i", 1), ("i", 2)];
    agree_with_the_model(&start, &placements(&["w25", "i", "a", "e"]));
}

#[test]
fn a_channel_that_joins_and_one_that_is_replaced_agree_with_the_model() {
    let orders = interleavings([&["w35", "i"], &["f", "r"], &["n", "w40"]]);
    // The channel that fails is active, or idle and behind, or idle and ahead.
    agree_with_the_model(&[("w20", 0), ("w25", 1)], &orders);
    agree_with_the_model(&[("w20", 0), ("w10", 1), ("i", 1)], &orders);
    agree_with_the_model(&[("w20", 0), ("w30", 1), ("i", 1)], &orders);
}

fn agree_with_the_model(start: &[(&'static str, usize)], orders: &[Steps]) {
    on_all_transports_at_once(|pair| {
        for steps in orders {
            let line = line("watermarks", &[start, steps].concat());
            let trace = replay(pair, &line);
            let mut model = Model { channels: vec![Some((None, false)); trace.channels], ..Model::default() };
            for step in &trace.steps {
                assert_eq!(step.outcomes, model.step(step.channel, &step.action), "{} in {trace}", step.text);
            }
        }
    });
}
