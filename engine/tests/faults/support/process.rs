//! Tests in a process of their own, and that process's surroundings.

use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tidegate_testkit::{Process, role};

use super::{deadline, each, via_named};
use crate::common::Via;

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

/// Sets `ulimit -n` as near to `count` as is allowed, and returns that.
pub fn limit_descriptors(count: u64) -> u64 {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, count.min(hard), hard).unwrap();
    count.min(hard)
}

/// Runs a command line that has no quoting.
pub fn run(line: &str) {
    let words = Vec::from_iter(line.split(' '));
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{line}");
}
