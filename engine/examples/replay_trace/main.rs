//! Plays traces of barriers and watermarks through real partitions and a real gate, and prints
//! each with the outcomes that the consumer saw.
//!
//! ```text
//! $ echo 'exactly-once 2: b1@0 b2@1 b2@0' | cargo run --release --example replay_trace
//! exactly-once 2: b1@0 b2@1=abort:1 b2@0=checkpoint:2
//! ```
//!
//! `docs/inputs.md` describes the notation.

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
