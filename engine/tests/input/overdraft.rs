//! A writer that asks for room first never waits, so it is always free to emit a barrier.

use crate::common::on_every_transport;
use crate::rig::{POOL_BYTES, RECORD_BYTES, Rig, barrier, unaligned};

const OVERDRAFT_BYTES: usize = 32 << 10;
/// A record's header takes 4 bytes.
const BURST: usize = OVERDRAFT_BYTES / (RECORD_BYTES + 4);

#[test]
fn a_burst_always_fits_once_there_was_room() {
    on_every_transport(|pair| {
        let partition = |partition: tidegate::PartitionBuilder| {
            partition.pool_bytes(POOL_BYTES).overdraft_bytes(OVERDRAFT_BYTES)
        };
        let mut rig = Rig::with(pair, 1, partition, unaligned);
        for id in 1..=20 {
            rig.input.hold_records(true);
            while rig.partition(0).has_room(0) {
                rig.write(0, fastrand::usize(1..=BURST));
            }
            rig.partition(0).try_emit(&barrier(id)).unwrap();
            rig.expect_checkpoint(id);
            rig.input.hold_records(false);
            while !rig.partition(0).has_room(0) {
                rig.step(usize::MAX).unwrap();
            }
        }
    });
}

#[test]
fn a_promised_burst_outlasts_a_checkpoint_that_holds_the_writer_back() {
    on_every_transport(|pair| {
        let mut rig = Rig::with(pair, 1, |partition| partition.overdraft_bytes(OVERDRAFT_BYTES), unaligned);
        rig.input.hold_records(true);
        rig.write(0, 10);
        assert!(rig.partition(0).has_room(0));
        rig.emit(0, barrier(1));
        rig.expect_checkpoint(1);
        rig.write(0, BURST);
        rig.input.hold_records(false);
        rig.read_all();
    });
}

#[test]
fn the_overdraft_is_bounded() {
    on_every_transport(|pair| {
        let partition = |partition: tidegate::PartitionBuilder| {
            partition.pool_bytes(POOL_BYTES).overdraft_bytes(OVERDRAFT_BYTES)
        };
        let mut partition = partition(pair.producer.partition("unread")).open().unwrap();
        let record = [0; RECORD_BYTES];
        while partition.has_room(0) {
            partition.write(0, &record).unwrap();
        }
        let extra =
            std::iter::repeat_with(|| partition.try_write(0, &record)).take_while(Result::is_ok).count();
        assert!((BURST - 1..2 * BURST).contains(&extra), "{extra}");
        partition.try_emit(&barrier(1)).unwrap();
    });
}
