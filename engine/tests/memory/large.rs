//! Large records are read in place on the defaults.

use tidegate::Item;
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, pattern};

#[test]
fn records_of_up_to_an_eighth_of_the_budget_are_not_copied_while_the_one_before_is_kept() {
    const BUDGET_BYTES: usize = 256 << 20;
    let _deadline = deadline();
    let block = pattern(1, 512 << 10);
    for (subpartitions, blocks) in [(1, &[3; 12][..]), (8, &[3; 12]), (1, &[12, 38, 12, 64, 64, 64, 1])] {
        let pair = Pair::with(Via::Shm, |node| node.memory_budget_bytes(BUDGET_BYTES));
        let mut partition = pair.producer.partition("p").subpartitions(subpartitions).open().unwrap();
        let mut gate = pair.gate("p", 1);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                blocks
                    .iter()
                    .for_each(|&count| partition.write_vectored(0, &vec![&block[..]; count]).unwrap());
                partition.flush();
            });
            let mut _kept = None;
            for &count in blocks {
                let Ok(Some(Item::Records(records))) = gate.next() else { panic!("the stream ended") };
                let record = records.iter().next().unwrap();
                assert!(record.len() == count * block.len() && record.ends_with(&block));
                _kept = Some(records.keep(record));
            }
        });
        assert_eq!(gate.metrics().copied_bytes, 0, "{blocks:?} to one of {subpartitions}");
        assert!(pair.producer.metrics().used_bytes < BUDGET_BYTES as u64 / 2);
    }
}

#[test]
fn subpartitions_that_fill_in_place_share_one_block_for_large_records() {
    const SUBPARTITIONS: usize = 11;
    let _deadline = deadline();
    let (pair, record) = (Pair::new(Via::Shm), pattern(1, 8 << 20));
    let mut partition = pair.producer.partition("p").subpartitions(SUBPARTITIONS).open().unwrap();
    let mut gate = pair.gate("p", SUBPARTITIONS);
    drop(partition.reserve(0, 1).unwrap());
    for subpartition in 0..SUBPARTITIONS {
        partition.write(subpartition, &record).unwrap();
        partition.flush();
        assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
        assert!(gate.try_next().is_pending());
    }
    let used_bytes = pair.producer.metrics().used_bytes;
    assert!(used_bytes < 4 * record.len() as u64, "{used_bytes}");
}
