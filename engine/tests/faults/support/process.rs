//! Child processes that talk in lines, and what `/proc` says of a process.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, Uid, sysconf};

use super::{deadline, each, report, via_named};
use crate::common::{Child, Via, child_role};

/// Sets a child's lines apart from those of the test harness.
const MARK: &str = "@@ ";

/// In a child: the words of its role.
pub fn role() -> Option<Vec<String>> {
    child_role().map(|role| role.split(' ').map(str::to_owned).collect())
}

/// In a child: a line for [`Process::hear`].
pub fn say(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

/// In a child: the next line of [`Process::tell`].
pub fn listen() -> Option<String> {
    std::io::stdin().lines().next().map(Result::unwrap)
}

/// What a child says.
pub struct Voice(BufReader<ChildStdout>);

impl Iterator for Voice {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        (&mut self.0).lines().find_map(|line| Some(line.unwrap().split_once(MARK)?.1.to_owned()))
    }
}

/// The running test once more, in another process. Dropping it sends SIGKILL, and waits.
pub struct Process {
    child: Child,
    voice: Option<Voice>,
}

impl Process {
    pub fn spawn(role: impl AsRef<str>) -> Self {
        Self::under(&[], role)
    }

    /// Starts it through `wrapper`, a program and its arguments.
    pub fn under(wrapper: &[&str], role: impl AsRef<str>) -> Self {
        let mut command = Child::command(role.as_ref());
        if let [program, arguments @ ..] = wrapper {
            let test = std::mem::replace(&mut command, Command::new(program));
            command.args(arguments).arg(test.get_program()).args(test.get_args());
            command.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
        }
        let mut child = Child(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        Self { voice: child.0.stdout.take().map(BufReader::new).map(Voice), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.voice.as_mut().unwrap().next().expect("the child has ended")
    }

    pub fn take_voice(&mut self) -> Voice {
        self.voice.take().unwrap()
    }

    pub fn tell(&mut self, line: impl std::fmt::Display) {
        self.child.0.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// Closes its input, and waits for it to pass.
    #[track_caller]
    pub fn succeed(self) {
        let status = self.child.wait();
        assert!(status.success(), "the child ended with {status}");
    }
}

/// Runs `test` for each of `vias` in a process of its own, started through `wrapper`.
pub fn isolated(wrapper: &[&str], vias: impl IntoIterator<Item = Via>, test: impl FnOnce(Via)) {
    match role() {
        Some(role) => {
            let _deadline = deadline();
            test(via_named(&role[0]));
        }
        None => each(vias, |via| Process::under(wrapper, format!("{via:?}")).succeed()),
    }
}

/// In a child that was started as `name`: the rest of its role.
pub fn role_as(name: &str) -> Option<Vec<String>> {
    role().filter(|role| role[0] == name).map(|role| role[1..].to_vec())
}

/// Sets `ulimit -n` as near to `count` as is allowed, and returns that.
pub fn limit_descriptors(count: u64) -> u64 {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, count.min(hard), hard).unwrap();
    count.min(hard)
}

/// Whether `wrapper` works here. If not, says that the test is skipped.
pub fn can_run(wrapper: &[&str]) -> bool {
    let refusal = match Command::new(wrapper[0]).args(&wrapper[1..]).arg("true").output() {
        Ok(output) if output.status.success() => return true,
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    report(format_args!("SKIPPED, as `{}` fails here: {refusal}", wrapper.join(" ")));
    false
}

/// Likewise, for a test that also starts processes of other users.
pub fn can_run_as_root(wrapper: &[&str]) -> bool {
    if !nix::unistd::geteuid().is_root() {
        report("SKIPPED, as only root can start a process of another user");
        return false;
    }
    can_run(wrapper)
}

/// Runs a command line that has no quoting.
pub fn run(line: &str) {
    let words = Vec::from_iter(line.split(' '));
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{line}");
}

/// In a child of root: gives up root.
pub fn become_user(uid: u32) {
    nix::unistd::setuid(Uid::from_raw(uid)).unwrap();
    // The change has cleared it.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
}

/// One process, as `/proc` shows it.
#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    fn entries(self, folder: &str) -> Vec<std::path::PathBuf> {
        let entries = std::fs::read_dir(format!("/proc/{}/{folder}", self.0)).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    pub fn descriptors(self) -> usize {
        self.entries("fd").len()
    }

    pub fn threads(self) -> usize {
        self.entries("task").len()
    }

    /// Resident heap, stacks and shared memory.
    pub fn memory_bytes(self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        (field(&status, "RssAnon:") + field(&status, "RssShmem:")) << 10
    }

    /// How often its living threads have gone to sleep.
    pub fn sleeps(self) -> usize {
        self.sleeps_of("")
    }

    /// The same for those whose name starts with `name`.
    pub fn sleeps_of(self, name: &str) -> usize {
        let statuses =
            self.entries("task").into_iter().map(|task| std::fs::read_to_string(task.join("status")));
        let named = statuses.flatten().filter(|status| status.starts_with(&format!("Name:\t{name}")));
        named.map(|status| field(&status, "voluntary_ctxt_switches:")).sum()
    }

    /// Its CPU time, and that of the children that it has waited for.
    pub fn cpu(self) -> Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = fields.skip(11).take(4).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_secs(1) * ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as u32
    }
}

fn field(status: &str, name: &str) -> usize {
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}
