//! The `tidegate` command. It uses the library's public API alone.

mod cli;
mod doctor;
mod failure;
mod node;
mod perf;
mod progress;
mod recv;
mod residency;
mod send;
mod stat;
mod table;
mod top;
mod units;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use nix::sys::signal::{SigSet, Signal};

use cli::{Cli, Command};

/// Failures that need more than a message and status 1.
#[derive(Debug, thiserror::Error)]
enum Exit {
    /// Options that are each valid but do not go together.
    #[error("{0}")]
    Usage(&'static str),
    /// The cause was printed when it happened, and the rest of the work went on.
    #[error("already reported")]
    Reported,
}

fn complain(error: &anyhow::Error) {
    progress::message(format_args!("tidegate: {}", failure::describe(error)));
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let node = cli.node.load()?;
    match cli.command {
        Command::Send(args) => send::run(&args, &node),
        Command::Recv(args) => recv::run(&args, &node),
        Command::Perf(args) => perf::run(*args, node),
        Command::Top(args) => top::run(args, &node),
        Command::Stat(args) => stat::run(&args, &node),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => {
            // The generator panics if it cannot write, so it does not get standard output itself.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
            table::print(&String::from_utf8_lossy(&script))
        }
    }
}

fn main() -> ExitCode {
    // A write past `ulimit -f` then fails with an error, instead of ending the process. Threads inherit this.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        // It would report a failed write with `eprintln`, which panics for the same reason.
        .log_internal_errors(false)
        .with_max_level(cli.log)
        .with_target(false)
        .without_time()
        .init();
    let Err(error) = run(cli) else {
        return ExitCode::SUCCESS;
    };
    let exit = error.downcast_ref();
    if !matches!(exit, Some(Exit::Reported)) {
        complain(&error);
    }
    match exit {
        Some(Exit::Usage(_)) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
