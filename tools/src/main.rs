//! The `tidegate` command. It uses the library's public API alone.

mod cli;
mod doctor;
mod failure;
mod format;
mod node;
mod perf;
mod process;
mod progress;
mod recv;
mod residency;
mod send;
mod signals;
mod stat;
mod stdio;
mod store;
mod table;
mod top;
mod units;

use std::io;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches};

use cli::{Cli, Command};
use failure::Exit;

fn run(cli: Cli, matches: &ArgMatches) -> anyhow::Result<()> {
    signals::prepare()?;
    let node = cli.node.load()?;
    match cli.command {
        Command::Send(args) => send::run(&args, &node),
        Command::Recv(args) => recv::run(&args, &node),
        Command::Serve(args) => store::serve(&args, &node),
        Command::Perf(args) => {
            perf::run(&args, &node, matches.subcommand_matches("perf").expect("it was parsed"))
        }
        Command::Top(args) => top::run(args, &node),
        Command::Stat(args) => stat::run(&args, &node),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => {
            // The generator panics if it cannot write, so it does not get standard output itself.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
            stdio::print(&String::from_utf8_lossy(&script))
        }
    }
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        // It would report a failed write with `eprintln`, which panics for the same reason.
        .log_internal_errors(false)
        .with_max_level(cli.log)
        .with_target(false)
        .without_time()
        .init();
    let Err(error) = run(cli, &matches) else {
        return ExitCode::SUCCESS;
    };
    match error.downcast_ref() {
        Some(Exit::OutputClosed) => ExitCode::SUCCESS,
        Some(Exit::Reported) => ExitCode::FAILURE,
        exit => {
            progress::complain(&error);
            ExitCode::from(if exit.is_some() { 2 } else { 1 })
        }
    }
}
