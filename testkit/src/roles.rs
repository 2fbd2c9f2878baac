//! The running test once more, in another process. The test begins by asking for its [`role`].

use std::env;
use std::process::Command;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Uid, geteuid, setuid};

use crate::{report, test_name};

const ROLE: &str = "TIDEGATE_TEST_ROLE";
/// Sets a child's lines apart from those of the test harness.
pub(crate) const MARK: &str = "@@ ";

/// The command for a child with `role`. Call it on the test's own thread.
pub fn this_test(role: &str) -> Command {
    this_test_under(&[], role)
}

pub(crate) fn this_test_under(wrapper: &[&str], role: &str) -> Command {
    // If Cargo runs the tests in an emulator, their children need it too.
    let library = if cfg!(target_env = "musl") { "MUSL" } else { "GNU" };
    let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_{library}_RUNNER", env::consts::ARCH.to_uppercase());
    let (runner, program) = (env::var(runner).unwrap_or_default(), env::current_exe().unwrap());
    let mut words = wrapper.iter().copied().chain(runner.split_whitespace()).chain(program.to_str());
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", &test_name(), "--nocapture", "--include-ignored"]).env(ROLE, role);
    command.stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null());
    command
}

/// In a child: the words of its role. From now on it dies with the thread that started it.
pub fn role() -> Option<Vec<String>> {
    let role = env::var(ROLE).ok()?;
    set_pdeathsig(Signal::SIGKILL).unwrap();
    Some(role.split(' ').map(str::to_owned).collect())
}

/// In a child that was started as `name`: the rest of its role.
pub fn role_as(name: &str) -> Option<Vec<String>> {
    role().filter(|role| role[0] == name).map(|role| role[1..].to_vec())
}

/// In a child: a line for [`Process::hear`](crate::Process::hear).
pub fn say(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

/// In a child: the next line of [`Process::tell`](crate::Process::tell).
pub fn listen() -> Option<String> {
    std::io::stdin().lines().next().map(Result::unwrap)
}

/// In a child of root: gives up root.
pub fn become_user(uid: u32) {
    setuid(Uid::from_raw(uid)).unwrap();
    // The change has cleared it.
    set_pdeathsig(Signal::SIGKILL).unwrap();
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

/// Whether the test runs as root. If not, says that it is skipped.
pub fn has_root() -> bool {
    let is_root = geteuid().is_root();
    if !is_root {
        report("SKIPPED, as it needs root");
    }
    is_root
}
