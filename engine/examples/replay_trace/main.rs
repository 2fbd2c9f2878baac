//! Plays traces of barriers and watermarks through real partitions and a real gate, and prints
//! each with the outcomes that the consumer saw.
//!
//! ```text
//! $ echo 'exactly-once 2: b1@0 b2@1 b2@0' | cargo run --release --example replay_trace
//! exactly-once 2: b1@0 b2@1=abort:1 b2@0=checkpoint:2
//! ```
//!
//! A line of standard input is `MODE CHANNELS: STEP STEP …`, and the mode is `exactly-once`, `at-least-once` or
//! `watermarks`. Outcomes in the input are ignored, and so is text after `#`.
//!
//! | Step | On channel 2 |
//! | --- | --- |
//! | `b7@2`, `s7@2` | Barrier 7, and the same aligned |
//! | `c7@2` | The cancel marker for 7 |
//! | `w40@2` | Watermark 40 |
//! | `i@2`, `a@2` | Idle, active |
//! | `e@2`, `f@2` | The channel finishes, or fails |
//! | `n@2`, `r@2` | It is added, or replaced |
//!
//! | Outcome | Meaning |
//! | --- | --- |
//! | `checkpoint:7`, `abort:7` | Checkpoint 7 is complete, or aborted. |
//! | `watermark:40` | The merged watermark rises. |
//! | `idle`, `active` | The merged status changes. |
//!
//! Commas separate several outcomes of one step. A step on a paused channel waits there, and its outcomes show at
//! the step that resumes the channel.

mod player;
mod trace;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use tidegate::{Address, Node};

fn main() -> ExitCode {
    replay_lines().unwrap_or_else(|error| {
        eprintln!("replay_trace: {error}");
        ExitCode::FAILURE
    })
}

/// A bad line is reported, and the lines after it are still played.
fn replay_lines() -> Result<ExitCode, Box<dyn Error>> {
    let text = io::read_to_string(io::stdin())
        .map_err(|error| format!("cannot read standard input as UTF-8 text: {error}"))?;
    let node = Node::builder().start()?;
    let mut status = ExitCode::SUCCESS;
    for (number, line) in trace::lines(&text) {
        match player::replay(line, &node, &node, &Address::this_node()) {
            Ok(replayed) => writeln!(io::stdout(), "{replayed}")?,
            Err(error) => {
                eprintln!("replay_trace: line {number}: {error}");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
