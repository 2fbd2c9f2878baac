//! The `exactly_once` example.

use std::collections::BTreeMap;

use tidegate_testkit::{deadline, this_test};

use crate::{consumer, job, producer, worker};

fn counts_without_tidegate() -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for source in 0..job::PRODUCERS {
        for (time, key) in (0..producer::EVENTS).map(|offset| producer::event(source, offset)) {
            *counts.entry((time / consumer::WINDOW * consumer::WINDOW, key)).or_default() += 1;
        }
    }
    counts.iter().map(|((start, key), count)| format!("{start} {key} {count}\n")).collect()
}

#[test]
fn a_job_whose_consumer_is_killed_gives_the_counts_of_an_undisturbed_one() {
    if let Some(role) = worker::role() {
        return job::work(&role).unwrap();
    }
    let _deadline = deadline();
    let launch = || this_test("worker");
    let undisturbed = job::run(&launch, 0).unwrap();
    assert!(undisturbed.counts == counts_without_tidegate());
    let disturbed = job::run(&launch, 5).unwrap();
    assert!(disturbed.restarts[0] > 0, "{:?}", disturbed.restarts);
    assert!(disturbed.counts == undisturbed.counts, "after restarts from {:?}", disturbed.restarts);
}
