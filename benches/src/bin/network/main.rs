//! Measures compression, and many connections that carry small frames. It prints a JSON object.
//!
//! `benches/compare/run network drivers` starts this program once per run.

mod compression;
mod connections;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tidegate::{Compression, Driver};
use tidegate_benches::nodes::RunOptions;

#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    case: Case,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(Subcommand)]
enum Case {
    /// The rate of one channel, on which each record is a line of a web server's log.
    Lines {
        /// Replace each line with as many random bytes.
        #[arg(long)]
        noise: bool,
        /// Ask for compression.
        #[arg(long)]
        lz4: bool,
    },
    /// The rate of 64 B records that go round robin to 256 connections, with a flush after each.
    Connections {
        /// Use the polling driver instead of io_uring.
        #[arg(long)]
        poll: bool,
        /// The control pipe of `perf stat`, which is told to count only the part that is measured.
        #[arg(long)]
        perf_control: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    let Options { case, run } = Options::parse();
    let report = match case {
        Case::Lines { noise, lz4 } => {
            compression::measure(&run, noise, if lz4 { Compression::Lz4 } else { Compression::None })
        }
        Case::Connections { poll, perf_control } => {
            connections::measure(&run, if poll { Driver::Poll } else { Driver::Uring }, perf_control)
        }
    }?;
    println!("{report}");
    Ok(())
}
