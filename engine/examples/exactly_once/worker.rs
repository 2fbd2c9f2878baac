//! Child processes that take orders on standard input, report on standard output, and never
//! outlive their parent.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROLE_VARIABLE: &str = "TIDEGATE_WORKER_ROLE";
/// Sets a report apart from whatever else a worker prints.
const REPORT_MARK: &str = "report: ";

/// The parent's handle. Dropping it kills the worker.
pub struct Worker {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Worker {
    pub fn spawn(mut command: Command, role: &[&str]) -> Result<Self> {
        command.env(ROLE_VARIABLE, role.join("\n")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe from the worker")?);
        Ok(Self { child, output })
    }

    pub fn order(&mut self, order: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().ok_or("no pipe to the worker")?;
        Ok(input.write_all(format!("{order}\n").as_bytes())?)
    }

    /// Waits for the next report. `None` once the worker has exited.
    pub fn next_report(&mut self) -> Option<String> {
        let mut lines = (&mut self.output).lines().map_while(std::io::Result::ok);
        lines.find_map(|line| Some(line.split_once(REPORT_MARK)?.1.to_owned()))
    }

    /// Sends SIGKILL and waits. Earlier reports can still be read.
    pub fn kill(&mut self) {
        // Neither call can fail for a child of this process, dead or alive.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What this process was spawned to do, if it is a worker.
pub fn role() -> Option<Vec<String>> {
    Some(std::env::var(ROLE_VARIABLE).ok()?.split('\n').map(str::to_owned).collect())
}

/// A worker's orders. The process exits when its parent is gone.
pub fn orders() -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        for order in std::io::stdin().lines().map_while(std::io::Result::ok) {
            let _ = sender.send(order);
        }
        std::process::exit(1);
    });
    receiver
}

pub fn report(text: impl std::fmt::Display) {
    println!("{REPORT_MARK}{text}");
}
