//! Measures what a program in the README's style gets, and prints a JSON object.
//!
//! Unlike `tidegate perf`, it learns its record size at run time, builds each record in a buffer of
//! its own unless it uses `reserve`, and is compiled with the default flags. The work is the same: word
//! `i` of record `s` holds `s + i`, and the reader checks every word. `benches/compare/run ordinary` starts it.

mod socket;
mod tidegate_side;
mod work;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use serde_json::json;
use tidegate_benches::seconds;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    /// `write` and `next`.
    Blocking,
    /// `reserve` and `next`: each record is built in place.
    Reserve,
    /// `write_async` and `next_async`.
    Async,
    /// `write_async` and `into_stream`.
    Stream,
    /// Records with a length in front, through buffered Unix or TCP sockets.
    Socket,
    /// Not a stream: opens a partition and a gate, passes one record and closes both, over and over.
    Lifecycle,
}

#[derive(Parser)]
struct Options {
    side: Side,
    /// Bytes in a record, a multiple of 8.
    #[arg(long = "size", default_value_t = 64)]
    size_bytes: usize,
    /// Shuffle records of 16 to 264 bytes by key, with timestamps, to 8 channels.
    #[arg(long)]
    keyed: bool,
    /// Use shared memory instead of TCP.
    #[arg(long)]
    shm: bool,
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    warmup: Duration,
    #[arg(long = "seconds", default_value = "1", value_parser = seconds)]
    length: Duration,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.size_bytes > 0 && options.size_bytes % 8 == 0, "--size must be a multiple of 8");
    let may_be_keyed = matches!(options.side, Side::Blocking | Side::Socket);
    ensure!(may_be_keyed || !options.keyed, "--keyed goes with `blocking` and `socket`");
    let (records, seconds) = match options.side {
        Side::Socket => socket::measure(&options),
        Side::Lifecycle => tidegate_side::lifecycle(&options),
        _ => tidegate_side::measure(&options),
    }?;
    println!(
        "{}",
        json!({ "records": records, "seconds": seconds, "records_per_second": records as f64 / seconds })
    );
    Ok(())
}
