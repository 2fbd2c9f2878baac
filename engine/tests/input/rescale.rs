//! The `rescale` example.

#[path = "../../examples/rescale/job.rs"]
mod job;
#[path = "../../examples/rescale/process.rs"]
mod process;
#[path = "../../examples/rescale/rescaling.rs"]
mod rescaling;
#[path = "../../examples/rescale/sink.rs"]
mod sink;
#[path = "../../examples/rescale/source.rs"]
mod source;
#[path = "../../examples/rescale/store.rs"]
mod store;
#[path = "../../examples/rescale/window.rs"]
mod window;

use crate::common::{Child, deadline};
use crate::worker;

#[test]
fn a_job_that_is_killed_rescaled_and_restarted_in_part_gives_exact_results() {
    if let Some(role) = worker::role() {
        return process::work(&role).unwrap();
    }
    let _deadline = deadline();
    let outcome = job::run(&|| Child::command("stage")).unwrap();
    assert!(outcome.moved_records > 0);
    let expected = job::expected_results();
    assert_eq!(outcome.results.len(), expected.len());
    assert!(outcome.results == expected);
}
