//! Several subscribers on one remote node.

use tidegate::{Compression, Item, WhenBehind};
use tidegate_testkit::{deadline, until};

use crate::common::{Pair, Via};
use crate::{Tally, join, subscriber, write};

const RECORDS: u64 = 40_000;
const RECORD_BYTES: usize = 1000;

#[test]
fn they_share_one_stream_and_one_that_stalls_stops_no_other() {
    for (via, compression) in
        Via::TCP.into_iter().zip([Compression::None, Compression::Lz4].into_iter().cycle())
    {
        let (_deadline, pair) = (deadline(), Pair::new(via));
        let mut feed = pair.producer.partition("feed").shared(true).compression(compression).open().unwrap();
        let gates = [(); 8].map(|()| join(subscriber(&pair, WhenBehind::Wait)));
        let mut stalled = join(subscriber(&pair, WhenBehind::Skip));
        let reading = gates.map(|mut gate| std::thread::spawn(move || Tally::from(0).read_to_end(&mut gate)));
        write(&mut feed, 0..1, RECORD_BYTES);
        let Ok(Some(Item::Records(held))) = stalled.next() else { panic!("a record was written") };
        write(&mut feed, 1..RECORDS, RECORD_BYTES);
        let finish = feed.finish();
        assert_eq!(reading.map(|reading| reading.join().unwrap().delivered), [RECORDS; 8]);
        let copies = pair.consumer.metrics().received_bytes as f64 / (RECORDS as f64 * RECORD_BYTES as f64);
        assert!(copies < 1.1, "{via:?} carried {copies} copies");

        held.put_back();
        let tally = Tally::from(0).read_to_end(&mut stalled);
        assert!(tally.skipped > 0 && tally.delivered + tally.skipped == RECORDS);
        finish.wait().unwrap();
    }
}

#[test]
fn their_node_borrows_for_that_only_while_there_are_two() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Poll));
    let _feed = pair.producer.partition("feed").shared(true).open().unwrap();
    let has_borrowed = || pair.consumer.metrics().used_bytes >= 8 << 20;
    let _first = join(subscriber(&pair, WhenBehind::Wait));
    assert!(!has_borrowed());
    let second = join(subscriber(&pair, WhenBehind::Wait));
    until(has_borrowed);
    drop(second);
    until(|| !has_borrowed());
}
