//! Sends without a copy. A held-up link leaves them in the socket, where they still point into the pool,
//! so a buffer that is reused too early shows as a wrong record.

use std::thread::scope;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use tidegate::{ErrorKind, Node, Partition};
use tidegate_testkit::{become_user, report, until};

use crate::common::{Via, gate, lacks_uring};
use crate::support::process::isolated;
use crate::support::proxy::Proxy;
use crate::support::stream::Stream;
use crate::support::{await_backpressure, await_consumers, deadline};

const RECORDS: u64 = 400;

fn stream(seed: usize) -> Stream {
    Stream::new(seed, 60_000)
}

struct Rig {
    producer: Node,
    consumer: Node,
    proxy: Proxy,
}

impl Rig {
    /// `None` where the host has no io_uring.
    fn new() -> Option<Self> {
        if lacks_uring() {
            report("SKIPPED, as there is no io_uring");
            return None;
        }
        let producer = Via::Uring.listening().zero_copy_send(true).start().unwrap();
        let proxy = Proxy::new(&producer.addresses()[0]);
        Some(Self { producer, consumer: Node::builder().start().unwrap(), proxy })
    }

    fn partition(&self, subpartitions: usize) -> Partition {
        self.producer.partition("p").subpartitions(subpartitions).pool_bytes(1 << 20).open().unwrap()
    }

    /// Sends a stream, and holds the link up in the middle of it until the writer waits.
    fn send_with_a_hold_up(&self) {
        let (mut partition, mut gate) =
            (self.partition(1), gate(&self.consumer, &self.proxy.address, "p", 1));
        self.proxy.hold_at(Some(3 << 20));
        scope(|scope| {
            scope.spawn(move || {
                stream(0).write(&mut partition, 0, RECORDS).unwrap();
                partition.finish().wait().unwrap();
            });
            let reader = scope.spawn(|| stream(0).read(&mut gate).unwrap());
            self.await_hold_up();
            self.proxy.hold_at(None);
            assert_eq!(reader.join().unwrap(), RECORDS);
        });
    }

    fn await_hold_up(&self) {
        until(|| self.consumer.metrics().received_bytes >= (3 << 20) - 1000);
        await_backpressure(&self.producer);
    }
}

#[test]
fn records_stay_as_they_are_while_the_kernel_holds_them() {
    let _deadline = deadline();
    let Some(rig) = Rig::new() else { return };
    rig.send_with_a_hold_up();
    assert!(rig.producer.metrics().zero_copy_bytes > 1 << 20);
}

#[test]
fn a_cancelled_channel_gives_its_buffers_to_a_sibling_only_after_their_notices() {
    let _deadline = deadline();
    let Some(rig) = Rig::new() else { return };
    let mut partition = rig.partition(2);
    let open =
        |subpartition| rig.consumer.gate().channel(&rig.proxy.address, "p", subpartition).open().unwrap();
    let (mut leaving, mut staying) = (open(0), open(1));
    await_consumers(&partition);
    rig.proxy.hold_at(Some(3 << 20));
    scope(|scope| {
        scope.spawn(move || {
            assert_eq!(stream(0).flood(&mut partition, 0).kind(), ErrorKind::Cancelled);
            stream(1).write(&mut partition, 1, RECORDS).unwrap();
            drop(partition.finish());
        });
        let mut read = stream(0);
        while rig.consumer.metrics().received_bytes < (3 << 20) - 1000 {
            if let std::task::Poll::Ready(Ok(Some(tidegate::Item::Records(records)))) = leaving.try_next() {
                records.for_each(|record| read.check(record));
            }
        }
        await_backpressure(&rig.producer);
        drop(leaving);
        rig.proxy.hold_at(None);
        assert_eq!(stream(1).read(&mut staying).unwrap(), RECORDS);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_peer_that_is_lost_with_sends_in_flight_frees_them_and_raises_no_signal() {
    isolated(&[], [Via::Uring], |_| {
        // SAFETY: the default action runs no code of this process. The proxy's writes cannot raise it.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        for consumer_leaves in [true, false] {
            let Some(rig) = Rig::new() else { return };
            let (mut partition, mut gate) =
                (rig.partition(1), gate(&rig.consumer, &rig.proxy.address, "p", 1));
            rig.proxy.hold_at(Some(3 << 20));
            scope(|scope| {
                let writer = scope.spawn(|| stream(0).flood(&mut partition, 0).kind());
                scope.spawn(|| stream(0).read(&mut gate).unwrap_err());
                rig.await_hold_up();
                // The link stays held up, so what is in the socket can never be sent.
                if consumer_leaves {
                    rig.proxy.cut(0);
                } else {
                    rig.producer.shutdown();
                    rig.consumer.shutdown();
                }
                let expected = if consumer_leaves { ErrorKind::PeerLost } else { ErrorKind::Shutdown };
                assert_eq!(writer.join().unwrap(), expected);
            });
            drop(partition);
            until(|| rig.producer.metrics().used_bytes == 0);
        }
    });
}

#[test]
fn past_the_locked_memory_limit_sends_are_copied() {
    isolated(&[], [Via::Uring], |_| {
        setrlimit(Resource::RLIMIT_MEMLOCK, 256 << 10, 256 << 10).unwrap();
        if nix::unistd::geteuid().is_root() {
            become_user(61_234);
        }
        Rig::new().inspect(Rig::send_with_a_hold_up);
    });
}

#[test]
fn the_polling_driver_refuses_the_setting() {
    let refusal = Via::Poll.builder().zero_copy_send(true).start().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
}
