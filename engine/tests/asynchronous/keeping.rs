//! Records that are kept past the next read.

use std::thread;

use tidegate::{Bytes, Gate, Item};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, on_every_transport};
use crate::{POOL_BYTES, RECORDS, record, small_partition};

/// Reads `gate` to its end, and keeps the records whose number `keeps` says yes to.
fn keep(gate: &mut Gate, keeps: impl Fn(usize) -> bool) -> Vec<(usize, Bytes)> {
    let (mut kept, mut numbers) = (Vec::new(), 0..);
    while let Some(item) = gate.next().unwrap() {
        if let Item::Records(records) = item {
            let numbered = records.iter().zip(&mut numbers).filter(|(_, number)| keeps(*number));
            kept.extend(numbered.map(|(record, number)| (number, records.keep(record))));
        }
    }
    kept
}

#[test]
fn a_kept_record_stays_in_place_after_its_gate_and_both_nodes_are_gone() {
    for via in Via::ALL {
        let (_deadline, pair) = (deadline(), Pair::new(via));
        let mut partition = pair.producer.partition("p").alignment(64).open().unwrap();
        partition.write(0, &record(99)).unwrap();
        partition.flush();
        let mut gate = pair.gate("p", 1);
        let Ok(Some(Item::Records(mut records))) = gate.next() else { panic!("no record via {via:?}") };
        let lent = records.next().unwrap();
        let kept = records.keep(lent);
        assert_eq!(kept.as_ptr(), lent.as_ptr(), "{via:?}");
        assert!(kept.as_ptr().addr().is_multiple_of(64));
        drop((gate, partition, pair));
        thread::spawn(move || assert_eq!(kept, record(99))).join().unwrap();
    }
}

#[test]
fn a_consumer_makes_progress_whatever_it_keeps_and_drops_it_anywhere_in_any_order() {
    on_every_transport(|pair| {
        for every in [1, 7] {
            let name = format!("every-{every}");
            let mut partition =
                pair.producer.partition(&name).alignment(32).pool_bytes(POOL_BYTES).open().unwrap();
            let writer = thread::spawn(move || {
                (0..5 * RECORDS).for_each(|number| partition.write(0, &record(number)).unwrap());
                partition.finish().wait().unwrap();
            });
            let mut kept = keep(&mut pair.gate(&name, 1), |number| number % every == 0);
            // The wait is over although every record is still held.
            writer.join().unwrap();
            assert_eq!(kept.len(), (5 * RECORDS).div_ceil(every));

            fastrand::Rng::with_seed(1).shuffle(&mut kept);
            let halves = [kept.split_off(kept.len() / 2), kept];
            let check = |(number, bytes): (usize, Bytes)| {
                assert!(bytes == record(number), "record {number} changed");
                assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(32));
            };
            for checker in halves.map(|half| thread::spawn(move || half.into_iter().for_each(check))) {
                checker.join().unwrap();
            }
        }
    });
}

#[test]
fn a_dropped_record_gives_its_allowance_back() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        for _ in 0..RECORDS {
            partition.write(0, &record(99)).unwrap();
            partition.flush();
            let Ok(Some(Item::Records(mut records))) = gate.next() else { panic!("no record") };
            let lent = records.next().unwrap();
            assert_eq!(records.keep(lent).as_ptr(), lent.as_ptr());
        }
    });
}
