//! Deadlines, and waits for other threads.

use std::fmt::{Debug, Display};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{report, test_name};

/// Only a hang takes this long.
pub const HANG: Duration = Duration::from_secs(180);

/// Aborts the whole test binary, and with it the children that have a role, if it is not dropped in time.
#[must_use]
pub struct Deadline {
    _guard: mpsc::Sender<()>,
}

impl Deadline {
    /// The limit is counted in single seconds, so that a process that was stopped for a while does not miss it.
    pub fn new(what: impl Display, limit: Duration) -> Self {
        let ((_guard, dropped), what) = (mpsc::channel(), what.to_string());
        let watch = move || {
            let is_held = |_| dropped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout);
            if (0..limit.as_secs()).all(is_held) {
                report(format_args!("{what} missed its deadline"));
                std::process::abort();
            }
        };
        thread::Builder::new().name("watchdog".into()).spawn(watch).unwrap();
        Self { _guard }
    }
}

/// A deadline for the running test that only a hang misses.
pub fn deadline() -> Deadline {
    deadline_after(HANG)
}

/// A deadline for a test that may run longer.
pub fn deadline_after(limit: Duration) -> Deadline {
    Deadline::new(test_name(), limit)
}

/// Polls for a state that nothing signals. The test's [`Deadline`] bounds it.
pub fn until(mut reached: impl FnMut() -> bool) {
    while !reached() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Polls until `check` gives something. It panics after a [`HANG`], so the test drops its processes.
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let (began, mut found) = (Instant::now(), None);
    until(|| {
        found = check();
        found.is_some() || began.elapsed() > HANG
    });
    found.expect("it never came about")
}

/// Runs `test` on all `cases` at the same time.
pub fn at_once<T: Copy + Send + Debug>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        let test = &test;
        // A child process finds its test by the name of the thread.
        let start =
            |case| (case, thread::Builder::new().name(test_name()).spawn_scoped(scope, move || test(case)));
        for (case, thread) in Vec::from_iter(cases.into_iter().map(start)) {
            assert!(thread.unwrap().join().is_ok(), "it failed for {case:?}");
        }
    });
}
