//! The loom model of the hand-off between a gate and an I/O thread, on the real code. It needs no
//! special build, and so runs with the other tests.

use std::sync::Arc;

use loom::sync::atomic;

#[path = "../src/channel/consumed.rs"]
mod consumed;

#[test]
fn a_counter_that_meets_its_mark_is_noticed_by_one_side() {
    loom::model(|| {
        let counter = Arc::new(consumed::ConsumedCounter::default());
        assert!(counter.want(10));
        let raised = counter.clone();
        let raising = loom::thread::spawn(move || raised.raise_to(5));
        let waits = counter.want(5);
        assert!(raising.join().unwrap() || !waits);
    });
}
