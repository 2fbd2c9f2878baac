//! A gate's readiness descriptor.

use std::os::fd::AsFd;
use std::task::Poll;
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{Gate, Item};

use crate::common::on_every_transport;
use crate::{RECORDS, finished, note, record, small_partition};

#[test]
fn an_event_loop_reads_a_gate_or_a_union_by_its_descriptor_alone() {
    on_every_transport(|pair| {
        for names in [&["gate"][..], &["left", "right"]] {
            let mut gate = Gate::union(names.iter().map(|name| pair.gate(name, 1))).unwrap();
            let fd = gate.readiness_fd().unwrap();
            let mut got = vec![Vec::new(); names.len()];
            thread::scope(|scope| {
                for name in names {
                    scope.spawn(move || {
                        let mut partition = small_partition(pair, name, 1);
                        (0..RECORDS).for_each(|number| partition.write(0, &record(number)).unwrap());
                        partition.finish().wait().unwrap();
                    });
                }
                'events: loop {
                    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
                    while let Poll::Ready(item) = gate.try_next() {
                        let Some(item) = item.unwrap() else { break 'events };
                        note(&mut got, item);
                    }
                }
            });
            assert!(got.iter().all(|got| *got == finished(0..RECORDS)));
        }
    });
}

#[test]
fn the_descriptor_of_an_idle_gate_is_not_readable() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let fd = gate.readiness_fd().unwrap();
        let readable =
            |timeout| poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], timeout).unwrap() == 1;
        for _ in 0..3 {
            partition.write(0, b"tide").unwrap();
            while readable(PollTimeout::NONE) && gate.try_next().is_pending() {}
            // A late signal may ring it once more, but not for ever.
            assert!((0..1000).any(|_| gate.try_next().is_pending() && !readable(PollTimeout::ZERO)));
        }
    });
}

#[test]
fn resuming_or_cancelling_a_channel_makes_the_descriptor_readable() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let fd = gate.readiness_fd().unwrap();
        let readable = || poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        partition.write(0, b"tide").unwrap();
        let Ok(Some(Item::Records(records))) = gate.next() else { panic!("no record") };
        records.put_back();
        for change in [Gate::resume, Gate::cancel] {
            gate.pause(0).unwrap();
            assert!((0..1000).any(|_| gate.try_next().is_pending() && !readable()));
            change(&mut gate, 0).unwrap();
            assert!(readable() && gate.try_next().is_ready());
        }
    });
}
