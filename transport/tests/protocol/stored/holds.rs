//! A checkpoint that needs the log before its barrier, across a power cut.

use std::sync::mpsc;
use std::task::Poll;

use fastrand::Rng;
use tidegate_transport::store::{DiskLimits, StoreCommand};
use tidegate_transport::{Hold, Position, PositionKind};

use super::disk::{Disk, Wreck};
use super::rig::Rig;
use super::slow_store::SlowStore;

const RECORDS: u32 = 3;

/// Serves `wreck`, frees what checkpoint 1 replaces, and counts the records that a restore at `position` gets.
fn restored_records(wreck: Wreck, position: Position) -> Option<u32> {
    let mut disk = Disk::holding(wreck.segments);
    disk.is_held = wreck.is_held;
    let (mut rig, (reply, answer)) = (Rig::serving_disk(64 << 20, disk, true).unwrap(), mpsc::channel());
    rig.pump.entry().post(StoreCommand::FreeBefore(1, reply));
    rig.settle();
    answer.try_recv().unwrap().unwrap();
    let (mut reader, mut records) = (rig.open(1, position), 0);
    while rig.settle() {
        reader.apply_update();
        while records < RECORDS
            && let Some(chunk) = reader.advance().ok()?
        {
            records += chunk.records;
        }
    }
    Some(records)
}

#[test]
fn a_hold_that_was_confirmed_survives_a_power_cut() {
    // The barrier is durable before the hold comes, or its sync has begun without the note.
    for is_barrier_durable in [true, false] {
        let mut store = SlowStore::new(DiskLimits::default());
        store.write_records(RECORDS as usize);
        store.write_barrier(0, 1);
        let mut reader = store.rig.open(1, Position::START);
        store.rig.settle();
        reader.apply_update();
        let position = reader.position_less(0, 0).unwrap();
        let PositionKind::Exact(exact) = position.into() else { panic!("{position} is not exact") };
        store.write_barrier(1, 1);

        let files = store.files.clone();
        let restore =
            |seed| restored_records(files.0.lock().unwrap().cut_power(&mut Rng::with_seed(seed)), position);
        if is_barrier_durable {
            store.rig.settle();
            assert_eq!(restore(0), None, "nothing holds the records yet, so they are freed");
        }
        reader.handle().hold(Hold { checkpoint: 1, position: exact });
        // The disk moves last, and the power is cut as soon as the consumer has its answer.
        while reader.handle().is_durable(1).is_pending() {
            let rig = &mut store.rig;
            assert!(rig.step_control() || rig.step_store() || rig.step_disk(), "the hold is never answered");
        }
        assert_eq!(reader.handle().is_durable(1), Poll::Ready(true));
        for seed in 0..20 {
            assert_eq!(
                restore(seed),
                Some(RECORDS),
                "cut {seed}, with a durable barrier: {is_barrier_durable}"
            );
        }
    }
}
