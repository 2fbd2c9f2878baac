//! What the tests of Tidegate's crates share. It uses none of those crates, so each of them can use it.

mod process;
mod roles;
mod usage;
mod waiting;
mod wakers;

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use process::{Ended, Process};
pub use roles::{become_user, can_run, has_root, listen, role, role_as, say, this_test};
pub use usage::Usage;
pub use waiting::{Deadline, HANG, at_once, deadline, deadline_after, eventually, until};
pub use wakers::{Flag, unparker};

/// The harness names each test's thread after the test.
fn test_name() -> String {
    std::thread::current().name().unwrap_or("a test").to_owned()
}

/// Prints past the harness, which would hide the output of a test that passes or aborts.
pub fn report(text: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("{}: {text}\n", test_name()).as_bytes());
}

/// A `shm://` address that nothing else on the host uses.
pub fn unique_shm() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!(
        "shm://test-{}-{}-{:x}",
        std::process::id(),
        NEXT.fetch_add(1, Ordering::Relaxed),
        fastrand::u32(..)
    )
}

/// The seeds that `TIDEGATE_SEEDS` names, as `N` or `FROM..TO`.
pub fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("TIDEGATE_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("TIDEGATE_SEEDS is N or FROM..TO");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}
