//! A job that is killed, restored and rescaled, with exact results.
//!
//! ```text
//!              ┌─► source 0 ─┬─► window 0 ─┐
//! coordinator ─┤             ╳─► window 1 ─┼─► slow sink ─► results.txt
//!   barriers   └─► source 1 ─┴─► window 2 ─┘
//! ```
//!
//! Each stage is a process, and its file shows its whole loop: `source.rs`, `window.rs` and
//! `sink.rs`. `store.rs` keeps their checkpoints, and `job.rs` coordinates. The job starts with two
//! window workers. `rescaling.rs` deals an unaligned checkpoint of those out to three.
//! At last the workers and the sink restart alone, from the sources' stored output: see `process.rs`.
//!
//! ```text
//! cargo run --release --example rescale
//! ```

mod job;
mod process;
mod rescaling;
mod sink;
mod source;
mod store;
mod window;
#[expect(dead_code, reason = "these workers take no orders")]
#[path = "../exactly_once/worker.rs"]
mod worker;

use std::process::Command;

fn main() -> worker::Result<()> {
    if let Some(role) = worker::role() {
        return process::work(&role);
    }
    println!("killing the job four times; processes that outlive a neighbour may report PeerLost");
    let program = std::env::current_exe()?;
    let outcome = job::run(&|| Command::new(&program))?;
    println!("rescaled from 2 to 3 workers with {} records in flight", outcome.moved_records);
    if outcome.results != job::expected_results() {
        return Err("the results are wrong".into());
    }
    println!("all {} windowed counts are exact", outcome.results.len());
    Ok(())
}
