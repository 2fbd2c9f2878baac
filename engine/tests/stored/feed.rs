//! The `feed` example. Its subscribers check each tick, and fail unless they get them all.

#[expect(dead_code, reason = "the test stands in for its `main`")]
#[path = "../../examples/feed.rs"]
mod example;

use crate::common::{Child, child_role, deadline};

#[test]
fn a_late_and_a_slow_subscriber_get_every_tick_of_a_feed_that_crashes() {
    // A child must not outlive the test.
    let _ = child_role();
    let _deadline = deadline();
    example::run(|| Child::command("example")).unwrap();
}
