//! The `replay_trace` example. The outcomes in `data/traces.txt` came from running Flink 2.3.0.

use tidegate::InputEvent;
use tidegate_testkit::deadline;

use crate::common::{Pair, Via};
use crate::rig::on_all_transports_at_once;
use crate::trace::Trace;
use crate::{player, trace};

pub fn replay<'a>(pair: &Pair, line: &'a str) -> Trace<'a> {
    player::replay(line, &pair.producer, &pair.consumer, &pair.address)
        .unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn assert_replays(lines: &[&str]) {
    on_all_transports_at_once(|pair| {
        lines.iter().for_each(|line| assert_eq!(replay(pair, line).to_string(), *line))
    });
}

#[test]
fn every_trace_agrees_with_flink() {
    let lines: Vec<_> = trace::lines(include_str!("data/traces.txt")).collect();
    assert_eq!(lines.len(), 300);
    on_all_transports_at_once(|pair| {
        for (number, line) in &lines {
            let mut trace = replay(pair, line);
            for step in &mut trace.steps {
                step.outcomes.retain(|outcome| !matches!(outcome, InputEvent::Aborted { .. }));
            }
            assert_eq!(trace.to_string(), *line, "line {number}");
        }
    });
}

#[test]
fn an_active_an_idle_and_the_last_channel_finish() {
    assert_replays(&[
        "watermarks 2: w5@0 w9@1=watermark:5 e@0=watermark:9 w12@1=watermark:12",
        "watermarks 3: w5@0 w9@1 i@2=watermark:5 e@2 w7@0=watermark:7",
        "watermarks 2: w9@0 w5@1=watermark:5 i@0 e@1=watermark:9,idle a@0=active w11@0=watermark:11",
        "watermarks 2: w5@0 w9@1=watermark:5 e@1 e@0=watermark:9223372036854775807",
        "watermarks 1: w5@0=watermark:5 i@0=idle e@0=active,watermark:9223372036854775807",
    ]);
}

#[test]
fn every_abort_is_reported_once() {
    assert_replays(&[
        "exactly-once 2: b1@0 b2@1=abort:1 c3@0=abort:2,abort:3 c3@1 b4@0 b4@1=checkpoint:4",
        "at-least-once 2: b1@0 b2@0 b3@0 b2@1=abort:1,checkpoint:2 c3@1=abort:3",
    ]);
}

#[test]
fn a_step_on_a_paused_channel_shows_when_the_channel_resumes() {
    assert_replays(&["exactly-once 2: b1@0 b2@0 e@0 e@1=checkpoint:1,checkpoint:2"]);
}

#[test]
fn a_file_as_editors_save_it_gives_the_same_lines() {
    let text = "\u{feff}watermarks 1: i@0 \r\n\r\n# a note\r\twatermarks 1: a@0 # another";
    assert_eq!(Vec::from_iter(trace::lines(text)), [(1, "watermarks 1: i@0"), (4, "watermarks 1: a@0")]);
}

#[test]
fn a_bad_line_names_its_fault() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    for (line, cause) in [
        ("b1@0 b1@1", "MODE CHANNELS"),
        ("twice 2: b1@0", "\"twice\""),
        ("watermarks 0:", "channel count"),
        ("watermarks 2: w1@2", "0 to 1"),
        ("watermarks 2: n@3", "the next channel is 2"),
        ("watermarks 2: r@0", "only a channel that has failed"),
        ("watermarks 2: é@0", "no step"),
        ("exactly-once 2: b-1@0", "no step"),
        ("exactly-once 2: e@0 b1@0", "b1@0: the channel has finished"),
    ] {
        let error = player::replay(line, &pair.producer, &pair.consumer, &pair.address).err().unwrap();
        assert!(error.to_string().contains(cause), "{line}: {error}");
    }
}
