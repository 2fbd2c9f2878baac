//! A forked child inherits a node with open channels. It gets errors, and its parent notices nothing.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_executor::block_on;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use tidegate::{Bytes, ErrorKind, Event, Flush, Gate, Input, Message, Node, Partition, Result, Stage};
use tidegate_testkit::{Process, listen, role_as, say, until};

use crate::common::{Got, Pair, Via, await_open, drain, first_error, gate, pattern};
use crate::support::net::Port;
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, await_consumers, each, exchange, scaled, via_named};

/// Runs `child` in a forked copy of this process, on copies of all that it borrows.
fn start_child(child: impl FnOnce()) -> Pid {
    // SAFETY: glibc and musl keep their allocators usable in the child. The tests run one to a process,
    // so the only other locks that can be held are the library's, which are what they test.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let outcome = catch_unwind(AssertUnwindSafe(child));
            // SAFETY: it ends the process, without the harness's exit handlers.
            unsafe { nix::libc::_exit(outcome.is_err().into()) }
        }
    }
}

/// Gives a child its copy of `value`, and returns the parent's once the child has passed.
pub fn in_child<T>(value: T, child: impl FnOnce(T)) -> T {
    let mut value = Some(value);
    let pid = start_child(|| {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
        child(value.take().unwrap());
    });
    assert_eq!(waitpid(pid, None).unwrap(), WaitStatus::Exited(pid, 0));
    value.unwrap()
}

#[track_caller]
fn refused<T>(outcome: Result<T>) {
    assert_error(&outcome.map(drop).unwrap_err(), ErrorKind::Forked, &["fork", "start a new node"]);
}

/// A channel in mid-stream: the writer has an open buffer, and the reader keeps a record and has more to read.
struct Flowing {
    partition: Partition,
    gate: Gate,
    kept: Bytes,
    pair: Pair,
}

fn stream() -> Stream {
    Stream::new(5, 200)
}

impl Flowing {
    fn new(via: Via, broadcasts: bool) -> Self {
        let pair = Pair::new(via);
        let mut partition = pair.producer.partition("p").flush(Flush::Manual).open().unwrap();
        let (mut gate, mut sent) = (pair.gate("p", 1), stream());
        for _ in 0..10 {
            if broadcasts { partition.broadcast(sent.next()) } else { partition.write(0, sent.next()) }
                .unwrap();
        }
        partition.flush();
        let Some(Message::Record { bytes: kept, .. }) = gate.next_message().unwrap() else { panic!() };
        Self { partition, gate, kept, pair }
    }

    /// Checks that the stream goes on where it was, for long enough to reuse every buffer.
    fn complete(self) {
        let (Self { mut partition, mut gate, kept, pair }, mut sent, mut got) = (self, stream(), stream());
        (sent.count, got.count) = (10, 1);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                sent.write(&mut partition, 0, 60_000).unwrap();
                partition.finish().wait().unwrap();
            });
            assert_eq!(got.read(&mut gate).unwrap(), 60_010);
            stream().check(&kept);
            drop(kept);
        });
        exchange(&pair.producer, &pair.consumer, &pair.address);
    }
}

#[test]
fn a_child_that_drops_what_it_inherited_leaves_the_parents_stream_alone() {
    isolated(&[], Via::ALL, |via| {
        let flowing = in_child(Flowing::new(via, false), |flowing| {
            stream().check(&flowing.kept);
            drop(flowing);
        });
        in_child(flowing, |flowing| {
            flowing.pair.producer.shutdown();
            refused(flowing.pair.consumer.shutdown_timeout(Duration::MAX));
            flowing.partition.fail("by the child").abort("by the child");
        })
        .complete();
    });
}

#[test]
fn every_write_in_a_child_is_refused() {
    isolated(&[], Via::ALL, |via| {
        for broadcasts in [false, true] {
            in_child(Flowing::new(via, broadcasts), |Flowing { mut partition, pair, .. }| {
                refused(partition.write(0, b"by the child"));
                refused(partition.try_write(0, b"by the child"));
                refused(block_on(partition.write_async(0, b"by the child")));
                refused(partition.write_round_robin(b"by the child"));
                refused(partition.broadcast(b"by the child"));
                refused(partition.reserve(0, 8));
                refused(partition.emit(&Event::Watermark(1)));
                refused(partition.room_timeout(0, Duration::MAX));
                refused(partition.readiness_fd());
                refused(partition.finish_subpartition(0));
                partition.flush();
                assert!(partition.metrics().subpartitions.is_empty());
                refused(partition.finish().wait());
                refused(pair.producer.partition("new").open());
                refused(pair.consumer.inspect(&pair.address));
                assert!(pair.producer.metrics().partitions.is_empty());
            })
            .complete();
        }
    });
}

#[test]
fn every_read_in_a_child_is_refused() {
    isolated(&[], Via::ALL, |via| {
        let flowing = in_child(Flowing::new(via, false), |Flowing { mut gate, pair, .. }| {
            refused(gate.next_message());
            refused(gate.next());
            refused(block_on(gate.next_async()));
            assert!(matches!(gate.try_next(), std::task::Poll::Ready(Err(_))));
            refused(gate.cancel(0));
            refused(gate.limit_in_flight(0, Some(0)));
            refused(gate.readiness_fd());
            refused(gate.handle().send_task_event(0, b"by the child"));
            refused(gate.handle().add_channel(&pair.address, "p", 0));
            assert!(gate.metrics().channels.is_empty());
            refused(pair.consumer.gate().channel(&pair.address, "p", 0).open());
            refused(Input::builder(gate).open());
        });
        let other = flowing.pair.consumer.gate().open().unwrap();
        let (Flowing { partition, gate, kept, pair }, _) =
            in_child((flowing, other), |(flowing, other)| refused(Gate::union([flowing.gate, other])));
        let gate = in_child(gate, |gate| {
            assert!(Stage::open(Input::builder(gate), []).is_err());
        });
        let idle = pair.consumer.gate().unknown_channel("none", 0).open().unwrap();
        in_child(Stage::open(Input::builder(idle), []).unwrap(), |mut stage| refused(stage.next()));
        let input = in_child(Input::builder(gate).open().unwrap(), |mut input| {
            refused(input.next());
            refused(input.cancel(0));
            refused(input.into_gate().next());
        });
        Flowing { partition, gate: input.into_gate(), kept, pair }.complete();
    });
}

#[test]
fn a_child_that_drops_a_spilled_record_leaves_the_parents_copy_alone() {
    isolated(&[], [Via::Shm], |via| {
        let pair = Pair::with(via, |node| node.spill_threshold_bytes(1000));
        let (mut partition, record) =
            (pair.producer.partition("p").pool_bytes(0).open().unwrap(), pattern(1, 1 << 20));
        let message = std::thread::scope(|scope| {
            scope.spawn(|| partition.write(0, &record).unwrap());
            pair.gate("p", 1).next_message().unwrap()
        });
        assert!(matches!(in_child(message, drop), Some(Message::Record { bytes, .. }) if bytes == record));
    });
}

#[test]
fn a_child_cannot_touch_a_stored_partition() {
    isolated(&[], [Via::Shm], |via| {
        let (pair, folder, mut sent) = (Pair::new(via), tempfile::tempdir().unwrap(), stream());
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        sent.write(&mut partition, 0, 1_000).unwrap();
        let stored = pair.producer.stored("p").unwrap();
        let (mut partition, _, pair) =
            in_child((partition, stored, pair), |(mut partition, stored, pair)| {
                refused(stored.delete());
                refused(stored.free_before_checkpoint(1));
                refused(partition.write(0, b"by the child"));
                refused(pair.producer.serve(folder.path()));
                assert!(stored.metrics().files == 0 && pair.producer.stored("p").is_none());
            });
        sent.write(&mut partition, 0, 1_000).unwrap();
        partition.finish().wait().unwrap();
        assert_eq!(stream().read(&mut pair.gate("p", 1)).unwrap(), 2_000);
    });
}

#[test]
fn a_child_and_its_own_child_can_start_new_nodes() {
    isolated(&[], APART, |via| {
        let read_from_parent = |pair: &Pair, name| {
            let own = Pair::new(via);
            exchange(&own.producer, &own.consumer, &own.address);
            assert_eq!(drain(&mut gate(&own.consumer, &pair.address, name, 1)), [[Got::END]]);
            own
        };
        let pair = Pair::new(via);
        let finishes =
            ["child", "grandchild"].map(|name| pair.producer.partition(name).open().unwrap().finish());
        let _pair = in_child(pair, |pair| {
            let own = in_child(read_from_parent(&pair, "child"), |inherited| {
                refused(inherited.producer.partition("new").open());
                read_from_parent(&pair, "grandchild");
            });
            exchange(&own.producer, &own.consumer, &own.address);
        });
        finishes.into_iter().for_each(|finish| finish.wait().unwrap());
    });
}

#[test]
fn forks_amid_busy_threads_never_hang_the_child() {
    isolated(&[], [Via::Shm, Via::CallerDriven], |via| {
        let (flowing, stop) = (Flowing::new(via, false), AtomicBool::new(false));
        let (producer, consumer) = (flowing.pair.producer.clone(), flowing.pair.consumer.clone());
        let flowing = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    exchange(&producer, &consumer, &producer.addresses()[0]);
                    (0..100).for_each(|_| drop([&producer, &consumer].map(Node::metrics)));
                }
            });
            let fork_once = |flowing, _| {
                in_child(flowing, |flowing: Flowing| {
                    drop(flowing.pair.consumer.metrics());
                    drop(flowing.gate.metrics());
                })
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| (0..scaled(100, 5000)).fold(flowing, fork_once)));
            stop.store(true, Ordering::Relaxed);
            outcome.unwrap()
        });
        flowing.complete();
    });
}

#[test]
fn a_child_that_lives_on_hides_neither_its_parents_death_nor_its_address() {
    const DAY: Duration = Duration::from_secs(86_400);
    if let Some(role) = role_as("parent") {
        let node = via_named(&role[0]).builder().liveness_timeout(DAY).listen(&role[1]).start().unwrap();
        let partition = node.partition("p").open().unwrap();
        await_consumers(&partition);
        let (mut started, mut tell) = std::io::pipe().unwrap();
        // It ends when the test closes the standard input that both share.
        start_child(|| {
            tell.write_all(b"!").unwrap();
            listen();
        });
        started.read_exact(&mut [0]).unwrap();
        say("forked");
        return drop(listen());
    }
    each(APART, |via| {
        let port = Port::reserve();
        let address = port.address(via);
        let mut parent = Process::spawn(format!("parent {via:?} {address}"));
        let consumer = via.builder().liveness_timeout(DAY).start().unwrap();
        let mut gate = gate(&consumer, &address.parse().unwrap(), "p", 1);
        parent.hear();
        // A gate that has had no answer yet would dial again.
        await_open(&gate);
        // A consumer that sent anything after the death would be told of it by a reset.
        std::thread::sleep(Duration::from_millis(50));
        parent.signal(Signal::SIGKILL);
        assert_error(&first_error(&mut gate), ErrorKind::PeerLost, &[]);
        // The kernel closes a dead process's sockets one at a time.
        until(|| via.builder().listen(&address).start().is_ok());
    });
}

#[test]
fn a_child_does_not_hold_the_lock_of_its_parents_stored_partition() {
    if let Some(role) = role_as("writer") {
        let node = Node::builder().start().unwrap();
        let _partition = node.partition("p").store(&role[0]).open().unwrap();
        start_child(|| {
            say("forked");
            listen();
        });
        listen();
        return;
    }
    let (_deadline, folder) = (crate::support::deadline(), tempfile::tempdir().unwrap());
    let mut writer = Process::spawn(format!("writer {}", folder.path().display()));
    writer.hear();
    // The child lives until the input that it shares with its parent is closed.
    writer.signal(Signal::SIGKILL);
    let node = Node::builder().start().unwrap();
    until(|| node.partition("p").store(tidegate::Store::new(folder.path()).append(true)).open().is_ok());
}
