//! What the counters say, from this thread, another one and another node.

use std::time::Duration;

use tidegate::{ErrorKind, Flush, Node, Resume, Transport};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, drain, first_error, on_every_transport};

#[test]
fn both_ends_count_the_same_records_and_their_waits() {
    on_every_transport(|pair| {
        let mut partition =
            pair.producer.partition("p").subpartitions(2).flush(Flush::Manual).open().unwrap();
        let mut gate = pair.gate("p", 2);
        assert!(gate.next_timeout(Duration::from_millis(20)).is_pending());
        partition.write(0, b"one").unwrap();
        let written = std::iter::from_fn(|| partition.try_write(1, &[0; 996]).ok()).count() as u64;
        std::thread::sleep(Duration::from_millis(5));

        let snapshot = std::thread::scope(|scope| scope.spawn(|| pair.producer.metrics()).join().unwrap());
        let [one, full] = &snapshot.partitions[0].subpartitions[..] else { panic!("{snapshot:?}") };
        assert_eq!((one.records, one.bytes, one.backpressured), (1, 8, Duration::ZERO));
        assert_eq!((full.records, full.bytes), (written, written * 1000));
        assert!(full.buffers > 1 && full.backpressured >= Duration::from_millis(5));
        assert!(pair.via.transport() == Transport::Tcp || full.queued_bytes == full.bytes);
        assert!((1..=snapshot.partitions[0].pool_bytes).contains(&snapshot.partitions[0].pool_used_bytes));
        assert!(
            (snapshot.partitions[0].pool_used_bytes..=snapshot.budget_bytes).contains(&snapshot.used_bytes)
        );

        let finish = partition.finish();
        drain(&mut gate);
        finish.wait().unwrap();
        let (metrics, total) = (gate.metrics(), 8 + written * 1000);
        assert_eq!(Vec::from_iter(metrics.channels.iter().map(|channel| channel.records)), [1, written]);
        let remote = pair.via.transport() == Transport::Tcp;
        assert_eq!((metrics.local_bytes, metrics.remote_bytes), if remote { (0, total) } else { (total, 0) });
        assert!(metrics.idle > Duration::ZERO);
    });
}

#[test]
fn a_node_is_found_and_inspected_unless_it_opts_out() {
    let _deadline = deadline();
    for via in [Via::Shm, Via::Poll] {
        let pair = Pair::new(via);
        let name = format!("seen-{via:?}");
        let _partition = pair.producer.partition(&name).open().unwrap();
        assert_eq!(pair.consumer.inspect(&pair.address).unwrap().partitions[0].name, name);
        let own = format!("shm://node/{}/", std::process::id());
        let found =
            Node::discover().unwrap().into_iter().filter(|address| address.to_string().starts_with(&own));
        let mut partitions =
            found.filter_map(|address| pair.consumer.inspect(address).ok()).flat_map(|node| node.partitions);
        assert!(partitions.any(|partition| partition.name == name));

        let hidden = via.listening().observable(false).start().unwrap();
        assert_eq!(pair.consumer.inspect(&hidden.addresses()[0]).unwrap_err().kind(), ErrorKind::Denied);
    }
}

#[test]
fn bytes_stay_remote_when_their_channel_gets_a_local_producer() {
    let (pair, _deadline) = (Pair::new(Via::Poll), deadline());
    let (mut remote, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
    remote.write(0, "far").unwrap();
    remote.flush();
    gate.next_message().unwrap();
    let _failed = remote.fail("it moves");
    first_error(&mut gate);

    let mut local = pair.consumer.partition("p").open().unwrap();
    local.write(0, "from nearby").unwrap();
    let _finish = local.finish();
    gate.handle().replace_channel(0, tidegate::Address::this_node(), "p", 0, Resume::AcceptGap).unwrap();
    drain(&mut gate);
    assert_eq!((gate.metrics().remote_bytes, gate.metrics().local_bytes), (8, 16));
}
