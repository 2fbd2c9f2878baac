//! Thousands of consumers at once.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tidegate::{ErrorKind, Node};
use tidegate_testkit::{Process, Usage, listen, report, role_as, say, until};

use crate::common::{Via, first_error, gate};
use crate::support::distance::distant;
use crate::support::process::{isolated, limit_descriptors};
use crate::support::stream::Stream;
use crate::support::{assert_error, exchange, is_full, scaled};

const NODES_PER_PROCESS: usize = 250;

fn stream(subpartition: usize) -> Stream {
    Stream::new(subpartition, 100)
}

/// Starts its nodes, and when it is told to, has each read a subpartition of its own.
fn be_a_crowd(address: &str, first: usize) {
    let start = || Via::Poll.builder().memory_budget_bytes(512 << 10).observable(false).start().unwrap();
    let nodes = [(); NODES_PER_PROCESS].map(|()| start());
    say("ready");
    listen();
    let open =
        |(node, index): (&Node, usize)| (node.gate().channel(address, "p", index).open().unwrap(), index);
    for (mut gate, index) in Vec::from_iter(nodes.iter().zip(first..).map(open)) {
        assert_eq!(stream(index).read(&mut gate).unwrap(), 1);
    }
    say("read");
    // The nodes stay until the producer has every acknowledgement, and are then killed.
    listen();
}

#[test]
fn consumers_that_arrive_together_from_afar_are_all_served() {
    if let Some(role) = role_as("crowd") {
        return be_a_crowd(&role[0], role[1].parse().unwrap());
    }
    isolated(&[], [Via::Uring], |via| {
        let count = scaled(1000, 2000);
        // Each consumer takes one of the producer's, and two of the proxy's.
        let needed = 3 * count as u64 + 1000;
        if limit_descriptors(needed) < needed {
            return report(format_args!("SKIPPED, as `ulimit -Hn` is under {needed}"));
        }
        let producer = via.listening().start().unwrap();
        let mut partition = producer.partition("p").subpartitions(count).open().unwrap();
        (0..count).for_each(|index| stream(index).write(&mut partition, index, 1).unwrap());
        let address = distant(&producer.addresses()[0], Duration::from_millis(40));
        let spawn = |first| Process::spawn(format!("crowd {address} {first}"));
        let mut crowds = Vec::from_iter((0..count).step_by(NODES_PER_PROCESS).map(spawn));
        crowds.iter_mut().for_each(|crowd| _ = crowd.hear());
        let start = Instant::now();
        crowds.iter_mut().for_each(|crowd| crowd.tell("go"));
        partition.finish().wait_timeout(Duration::from_secs(90)).unwrap();
        if is_full() {
            report(format_args!("{count} consumers were served in {:.1?}", start.elapsed()));
        }
        crowds.iter_mut().for_each(|crowd| assert_eq!(crowd.hear(), "read"));
    });
}

#[test]
fn gates_that_give_up_on_a_stopped_producer_leave_no_descriptors_behind() {
    if role_as("producer").is_some() {
        let node = Via::Shm.listening().start().unwrap();
        let _finishes = ["before", "after"].map(|name| node.partition(name).open().unwrap().finish());
        say(&node.addresses()[0]);
        return drop(listen());
    }
    isolated(&[], [Via::Shm], |via| {
        let (mut producer, node) = (Process::spawn("producer"), via.listening().start().unwrap());
        let address = producer.hear().parse().unwrap();
        stream(0).read(&mut gate(&node, &address, "before", 1)).unwrap();
        producer.signal(Signal::SIGSTOP);
        let before = Usage::own().descriptors();
        limit_descriptors(1024);
        for _ in 0..40 {
            let open =
                |()| node.gate().channel(&address, "never", 0).request_timeout(Duration::from_millis(10));
            for mut gate in [(); 50].map(|()| open(()).open().unwrap()) {
                assert_error(&first_error(&mut gate), ErrorKind::PartitionNotFound, &[]);
            }
        }
        until(|| Usage::own().descriptors() <= before);
        exchange(&node, &node, &node.addresses()[0]);
        producer.signal(Signal::SIGCONT);
        assert_eq!(stream(0).read(&mut gate(&node, &address, "after", 1)).unwrap(), 0);
    });
}
