//! A job that is killed, restored and rescaled, with exact results.
//!
//! ```text
//!              ┌─► source 0 ─┬─► window 0 ─┐
//! coordinator ─┤             ╳─► window 1 ─┼─► slow sink ─► results.txt
//!   barriers   └─► source 1 ─┴─► window 2 ─┘
//! ```
//!
//! Each stage is a process, and its file shows its whole loop: `source.rs`, `window.rs` and
//! `sink.rs`. `store.rs` keeps their checkpoints, and `job.rs` coordinates. The sources store their output.
//! The whole job is killed and restored once. Then the two window workers become three, while the sources run on.
//!
//! ```text
//! cargo run --release --example rescale
//! ```

mod job;
mod process;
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
    println!("killing the job; processes that outlive a neighbour may report PeerLost");
    let program = std::env::current_exe()?;
    let results = job::run(&|| Command::new(&program))?;
    if results != job::expected_results() {
        return Err("the results are wrong".into());
    }
    println!("all {} windowed counts are exact", results.len());
    Ok(())
}
