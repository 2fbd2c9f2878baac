//! Opening a channel: late addresses, early requests, and the reasons that one is refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tidegate::{ErrorKind, Item, Node, ProducerState};
use tidegate_testkit::{deadline, unique_shm};

use crate::common::{Got, Via, drain, first_error, gate, on_every_transport};

#[test]
fn an_unknown_channel_is_located_later_while_the_others_are_read() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(2).open().unwrap();
        partition.broadcast(b"both").unwrap();
        let finish = partition.finish();
        let mut gate =
            pair.consumer.gate().unknown_channel("p", 0).channel(&pair.address, "p", 1).open().unwrap();
        assert!(matches!(gate.next(), Ok(Some(Item::Records(records))) if records.channel() == 1));
        assert!(matches!(gate.next(), Ok(Some(Item::Event { channel: 1, .. }))));
        assert!(gate.next_timeout(Duration::from_millis(2)).is_pending());

        let handle = gate.handle();
        std::thread::scope(|scope| {
            scope.spawn(|| handle.locate(0, &pair.address).unwrap());
            assert_eq!(drain(&mut gate), [vec![Got::record("both"), Got::END], vec![]]);
        });
        finish.wait().unwrap();
        assert_eq!(handle.metrics().channels[0].transport, Some(pair.via.transport()));
        assert!(handle.locate(0, &pair.address).is_ok());
        assert!(handle.locate(0, "elsewhere:1").is_err() && handle.locate(2, &pair.address).is_err());
    });
}

#[test]
fn a_consumer_may_start_before_the_node_and_before_the_partition() {
    let _deadline = deadline();
    let (address, asked) = (unique_shm(), Arc::new(AtomicUsize::new(0)));
    let (consumer, count) = (Node::builder().start().unwrap(), asked.clone());
    let pending = move |_: tidegate::ChannelSource<'_>| {
        count.fetch_add(1, Ordering::Relaxed);
        ProducerState::Pending
    };
    let backoff = Duration::from_millis(1);
    let mut gate = consumer
        .gate()
        .channel(&address, "p", 0)
        .backoff(backoff, backoff)
        .producer_state(pending)
        .open()
        .unwrap();
    let mut wait_for_checks = |count| {
        while asked.load(Ordering::Relaxed) < count {
            assert!(gate.next_timeout(backoff).is_pending());
        }
    };
    wait_for_checks(3);
    let producer = Node::builder().listen(&address).start().unwrap();
    wait_for_checks(20);
    let finish = producer.partition("p").open().unwrap().finish();
    assert_eq!(drain(&mut gate), [[Got::END]]);
    finish.wait().unwrap();
}

#[test]
fn the_host_application_can_end_the_wait_with_its_reason() {
    on_every_transport(|pair| {
        let gate = pair.consumer.gate().channel(&pair.address, "never", 3);
        let state = |source: tidegate::ChannelSource<'_>| {
            ProducerState::Failed(format!("{}/{} crashed", source.partition(), source.subpartition()))
        };
        let error = first_error(&mut gate.producer_state(state).open().unwrap());
        assert_eq!(error.reason(), Some("never/3 crashed"), "{error}");
    });
}

#[test]
fn an_address_where_nothing_listens_is_given_up_at_the_deadline() {
    let _deadline = deadline();
    let (node, address) = (Node::builder().start().unwrap(), unique_shm());
    let mut gate =
        node.gate().channel(&address, "p", 0).request_timeout(Duration::from_millis(30)).open().unwrap();
    let error = first_error(&mut gate);
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains(&address), "{error}");
}

#[test]
fn a_subpartition_has_one_consumer_and_a_name_is_free_after_its_wait() {
    on_every_transport(|pair| {
        for _ in 0..2 {
            let partition = pair.producer.partition("p").open().unwrap();
            assert_eq!(pair.producer.partition("p").open().unwrap_err().kind(), ErrorKind::InvalidArgument);
            let finish = partition.finish();
            let got = drain(&mut gate(&pair.consumer, &pair.address, "p", 2));
            assert_eq!(got[0], [Got::END]);
            // The second request is for a subpartition too many, and may find the partition gone.
            assert!(matches!(
                got[1][..],
                [Got::Error(ErrorKind::PartitionNotFound | ErrorKind::AlreadyConsumed)]
            ));
            finish.wait().unwrap();
            assert_eq!(first_error(&mut pair.gate("p", 1)).kind(), ErrorKind::AlreadyConsumed);
        }
    });
}

#[test]
fn a_consumer_that_leaves_the_moment_it_has_read_the_end_has_still_read_it() {
    let _deadline = deadline();
    let via = Via::Poll;
    let producer = via.listening().start().unwrap();
    for round in 0..100 {
        // The end is there before the request, so it can be read as soon as the channel opens.
        let name = format!("short-{round}");
        let finish = producer.partition(&name).open().unwrap().finish();
        let consumer = via.builder().start().unwrap();
        drain(&mut gate(&consumer, &producer.addresses()[0], &name, 1));
        drop(consumer);
        finish.wait().unwrap();
    }
}
