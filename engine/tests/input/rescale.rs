//! The `rescale` example.

#[path = "../../examples/rescale/job.rs"]
mod job;
#[path = "../../examples/rescale/process.rs"]
mod process;
#[path = "../../examples/rescale/sink.rs"]
mod sink;
#[path = "../../examples/rescale/source.rs"]
mod source;
#[path = "../../examples/rescale/store.rs"]
mod store;
#[path = "../../examples/rescale/window.rs"]
mod window;

use tidegate_testkit::{deadline, this_test};

use crate::worker;

#[test]
fn a_job_that_is_killed_and_then_rescaled_under_running_sources_gives_exact_results() {
    if let Some(role) = worker::role() {
        return process::work(&role).unwrap();
    }
    let _deadline = deadline();
    let results = job::run(&|| this_test("stage")).unwrap();
    let expected = job::expected_results();
    assert_eq!(results.len(), expected.len());
    assert!(results == expected);
}
