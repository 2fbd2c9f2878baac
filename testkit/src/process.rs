//! Child processes that talk in lines, and are killed when dropped.

use std::fmt::{Debug, Display};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::HANG;
use crate::roles::{MARK, this_test_under};

/// One output of a process. A thread reads it, so that the process never waits for room.
struct Lines {
    /// The lock only lets threads share a [`Process`].
    lines: Mutex<Receiver<Vec<u8>>>,
    patience: Duration,
}

impl Lines {
    /// An output that is not piped has no lines.
    fn of(pipe: Option<impl Read + Send + 'static>, patience: Duration) -> Self {
        let (sender, lines) = mpsc::channel();
        if let Some(mut pipe) = pipe.map(BufReader::new) {
            thread::spawn(move || {
                let mut line = Vec::new();
                while pipe.read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                    _ = sender.send(std::mem::take(&mut line));
                }
            });
        }
        Self { lines: lines.into(), patience }
    }

    /// The lines up to the end. It panics once it has waited too long for them.
    fn iter(&self) -> impl Iterator<Item = Vec<u8>> {
        let began = Instant::now();
        std::iter::from_fn(move || {
            let line = self.lines.lock().unwrap().recv_timeout(self.patience.saturating_sub(began.elapsed()));
            assert!(line != Err(RecvTimeoutError::Timeout), "the process hangs");
            line.ok()
        })
    }

    fn texts(&self) -> impl Iterator<Item = String> {
        self.iter().map(|line| String::from_utf8(line).unwrap())
    }

    fn next_said(&self) -> Option<String> {
        self.texts().find_map(|line| Some(line.trim_end_matches('\n').split_once(MARK)?.1.to_owned()))
    }

    fn rest(&self) -> Vec<u8> {
        Vec::from_iter(self.iter()).concat()
    }
}

/// A child process. Dropping it sends SIGKILL, and waits.
pub struct Process {
    child: Child,
    stdout: Lines,
    stderr: Lines,
}

impl Process {
    fn new(command: &mut Command, patience: Duration) -> Self {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) =
            (Lines::of(child.stdout.take(), patience), Lines::of(child.stderr.take(), patience));
        Self { child, stdout, stderr }
    }

    /// Any program, with the streams that `command` gives it. It would outlive a test that aborts, so a wait
    /// for its output panics after a [`HANG`].
    pub fn start(command: &mut Command) -> Self {
        Self::new(command, HANG)
    }

    /// The running test once more, with a [`role`](crate::role). The test's deadline bounds each wait for it.
    pub fn spawn(role: impl AsRef<str>) -> Self {
        Self::under(&[], role)
    }

    /// The same through `wrapper`, a program and its arguments.
    pub fn under(wrapper: &[&str], role: impl AsRef<str>) -> Self {
        let mut command = this_test_under(wrapper, role.as_ref());
        Self::new(command.stdin(Stdio::piped()).stdout(Stdio::piped()), Duration::MAX)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it `signal`.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// Writes a line to its input.
    pub fn tell(&mut self, line: impl Display) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Takes its input away.
    pub fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Writes all of its input, from another thread.
    pub fn fed(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        let (mut input, bytes) = (self.input(), bytes.into());
        thread::spawn(move || input.write_all(&bytes));
        self
    }

    /// The next line of its output, with its newline.
    #[track_caller]
    pub fn line(&self) -> String {
        self.stdout.texts().next().expect("the process has ended")
    }

    /// The next thing that it [`say`](crate::say)s.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.stdout.next_said().expect("the process has ended")
    }

    /// All that it says from now on, for another thread to hear.
    pub fn take_voice(&mut self) -> impl Iterator<Item = String> + use<> {
        let voice = std::mem::replace(&mut self.stdout, Lines::of(None::<std::io::Empty>, HANG));
        std::iter::from_fn(move || voice.next_said())
    }

    /// Awaits a line of its error output that starts with `prefix`, and returns the rest.
    #[track_caller]
    pub fn message(&self, prefix: &str) -> String {
        let rest = self.stderr.texts().find_map(|line| Some(line.strip_prefix(prefix)?.trim().into()));
        rest.expect("the process has ended")
    }

    /// The address that the command announces after being given port 0.
    #[track_caller]
    pub fn address(&self) -> String {
        self.message("listening on ")
    }

    /// How it has ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Closes its input, and waits for it to pass. Its own children may keep its outputs open.
    #[track_caller]
    pub fn succeed(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the child ended with {status}");
    }

    /// Closes its input, and waits for it and for the rest of its outputs.
    pub fn end(mut self) -> Ended {
        drop(self.child.stdin.take());
        Ended {
            stdout: self.stdout.rest(),
            stderr: String::from_utf8(self.stderr.rest()).unwrap(),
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

/// What a [`Process`] has left.
pub struct Ended {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// The output that was not read before.
    pub stdout: Vec<u8>,
    /// The same for its error output.
    pub stderr: String,
}

impl Ended {
    /// Checks that it has passed, and returns its output.
    #[track_caller]
    pub fn ok(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    /// The same as text.
    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.ok()).unwrap()
    }

    /// The same as a value.
    #[track_caller]
    pub fn parse<T: FromStr<Err: Debug>>(self) -> T {
        self.text().parse().unwrap()
    }

    /// Checks its exit code and that its error output names `cause`, and returns its output.
    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Vec<u8> {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "{}", self.stderr);
        self.stdout
    }
}
