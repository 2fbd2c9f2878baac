//! Ways to start the command.

use std::process::{Command, Stdio};

use tidegate_testkit::{Ended, Process};

/// Starts `tidegate` with arguments that are split at spaces.
pub fn start(arguments: &str) -> Process {
    spawn(Command::new(env!("CARGO_BIN_EXE_tidegate")).args(arguments.split_whitespace()))
}

/// Like [`start`], from a shell that first runs `setup`, such as a `ulimit` or a redirection.
pub fn start_after(setup: &str, arguments: &str) -> Process {
    let script = format!("{setup} && exec \"$0\" {arguments}");
    spawn(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_tidegate")]))
}

/// Starts any program, with all three streams piped.
pub fn spawn(command: &mut Command) -> Process {
    Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
}

/// Runs a shell script, in which `$0` is the command.
pub fn shell(script: &str) -> Process {
    spawn(Command::new("bash").args(["-o", "pipefail", "-c", script, env!("CARGO_BIN_EXE_tidegate")]))
}

pub fn run(arguments: &str) -> Ended {
    start(arguments).end()
}
