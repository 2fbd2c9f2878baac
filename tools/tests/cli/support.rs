//! Child processes with a deadline, which are ended when dropped.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const DEADLINE: Duration = Duration::from_secs(90);

pub struct Process {
    child: Child,
    stdout: Receiver<Vec<u8>>,
    stderr: Receiver<Vec<u8>>,
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<Vec<u8>> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
        while pipe.read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
            _ = sender.send(std::mem::take(&mut line));
        }
    });
    lines
}

fn rest(lines: &Receiver<Vec<u8>>) -> Vec<u8> {
    let (deadline, mut all) = (Instant::now() + DEADLINE, Vec::new());
    loop {
        match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => all.extend(line),
            Err(RecvTimeoutError::Disconnected) => return all,
            Err(RecvTimeoutError::Timeout) => panic!("the process did not end"),
        }
    }
}

/// Starts `tidegate` with arguments that are split at spaces.
pub fn start(arguments: &str) -> Process {
    spawn(Command::new(env!("CARGO_BIN_EXE_tidegate")).args(arguments.split_whitespace()))
}

/// Like [`start`], from a shell that first runs `setup`, such as a `ulimit` or a redirection.
pub fn start_after(setup: &str, arguments: &str) -> Process {
    let script = format!("{setup} && exec \"$0\" {arguments}");
    spawn(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_tidegate")]))
}

pub fn spawn(command: &mut Command) -> Process {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    Process {
        stdout: lines(child.stdout.take().unwrap()),
        stderr: lines(child.stderr.take().unwrap()),
        child,
    }
}

/// Runs a shell script, in which `$0` is the command.
pub fn shell(script: &str) -> Process {
    spawn(Command::new("bash").args(["-o", "pipefail", "-c", script, env!("CARGO_BIN_EXE_tidegate")]))
}

/// Asks again until `check` gives something.
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never came about");
        thread::yield_now();
    }
}

pub fn run(arguments: &str) -> Ended {
    start(arguments).end()
}

pub fn shm_address() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("shm://cli-test-{}-{number}", std::process::id())
}

impl Process {
    pub fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Writes all of its input, from another thread.
    pub fn fed(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        let (mut input, bytes) = (self.input(), bytes.into());
        thread::spawn(move || input.write_all(&bytes));
        self
    }

    pub fn line(&self) -> String {
        String::from_utf8(self.stdout.recv_timeout(DEADLINE).unwrap()).unwrap()
    }

    /// The address that it announces after being given port 0.
    pub fn address(&self) -> String {
        self.message("listening on ")
    }

    /// Awaits a message that starts with `prefix`, and returns the rest.
    pub fn message(&self, prefix: &str) -> String {
        loop {
            let line = String::from_utf8(self.stderr.recv_timeout(DEADLINE).unwrap()).unwrap();
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.trim().into();
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn end(mut self) -> Ended {
        drop(self.child.stdin.take());
        Ended {
            stdout: rest(&self.stdout),
            stderr: String::from_utf8(rest(&self.stderr)).unwrap(),
            code: self.child.wait().unwrap().code(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn ok(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.ok()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_slice(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Vec<u8> {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "{}", self.stderr);
        self.stdout
    }
}
