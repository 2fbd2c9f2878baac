//! The `feed` example. Its subscribers check each tick, and fail unless they get them all.

use tidegate_testkit::{deadline, role, this_test};

#[expect(dead_code, reason = "the test stands in for its `main`")]
#[path = "../../examples/feed.rs"]
mod example;

#[test]
fn a_late_and_a_slow_subscriber_get_every_tick_of_a_feed_that_crashes() {
    // A child must not outlive the test.
    let _ = role();
    let _deadline = deadline();
    example::run(|| this_test("example")).unwrap();
}
