//! The means of causing faults, and of checking what came through.

pub mod distance;
pub mod log;
pub mod net;
pub mod process;
pub mod proxy;
pub mod seccomp;
pub mod stream;

use std::time::{Duration, Instant};

use tidegate::{Address, Error, ErrorKind, Node, Partition, Transport};
use tidegate_testkit::{Deadline, at_once, deadline_after, report, until};

use crate::common::{Via, gate};
use stream::Stream;

/// Whether this is the long run.
pub fn is_full() -> bool {
    std::env::var_os("TIDEGATE_FULL").is_some()
}

pub fn scaled<T>(quick: T, full: T) -> T {
    if is_full() { full } else { quick }
}

pub fn deadline() -> Deadline {
    deadline_after(Duration::from_secs(scaled(180, 3600)))
}

/// Reports how long `what` took, and holds it to `limit`. A loaded machine cannot be held to any, so a
/// test whose point is a time must be `#[ignore]`d, which leaves it to the long run.
pub fn assert_time(what: impl std::fmt::Display, took: Duration, limit: Duration) {
    report(format_args!("{what}: {took:.1?}"));
    assert!(took <= limit, "{what} took {took:?}, over {limit:?}");
}

/// [`assert_time`] in the long run, and nothing in the quick one. For a test whose point is an outcome.
pub fn assert_time_if_full(what: impl std::fmt::Display, took: Duration, limit: Duration) {
    if is_full() {
        assert_time(what, took, limit);
    }
}

/// Runs `test` on all `cases` at once, under a deadline.
pub fn each<T: Copy + Send + std::fmt::Debug>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let _deadline = deadline();
    at_once(cases, test);
}

/// The ways between two nodes.
pub const APART: [Via; 4] = [Via::Shm, Via::Uring, Via::Poll, Via::CallerDriven];

/// The inverse of `{via:?}`.
pub fn via_named(name: &str) -> Via {
    Via::ALL.into_iter().find(|via| format!("{via:?}") == name).unwrap()
}

/// Returns once every subpartition has a consumer.
pub fn await_consumers(partition: &Partition) {
    until(|| partition.metrics().subpartitions.iter().all(|subpartition| subpartition.peer.is_some()));
}

/// Returns once the writer of the node's first partition is waiting for room.
pub fn await_backpressure(node: &Node) {
    let waited = || node.metrics().partitions[0].backpressured;
    until(|| {
        let (before, start) = (waited(), Instant::now());
        std::thread::sleep(Duration::from_millis(20));
        let span = start.elapsed();
        waited() >= before + span
    });
}

/// Checks an error's kind, and that its message has all `words`.
#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    let message = error.to_string();
    assert!(error.kind() == kind && words.iter().all(|word| message.contains(word)), "{error:?}");
}

/// Sends a stream of about 200 KB through a new partition, and returns what carried it.
pub fn exchange(producer: &Node, consumer: &Node, address: &Address) -> Transport {
    let name = format!("exchange-{}", fastrand::u64(..));
    let mut partition = producer.partition(&name).pool_bytes(64 << 10).open().unwrap();
    let mut gate = gate(consumer, address, &name, 1);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            Stream::new(7, 4000).write(&mut partition, 0, 100).unwrap();
            partition.finish().wait().unwrap();
        });
        assert_eq!(Stream::new(7, 4000).read(&mut gate).unwrap(), 100);
    });
    gate.metrics().channels[0].transport.unwrap()
}

/// Panics past the hook, which keeps the output of a passing test clean.
pub fn explode() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}
