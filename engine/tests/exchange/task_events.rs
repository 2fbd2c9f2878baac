//! Events that travel from a consumer back to its producers.

use std::sync::{Arc, Mutex, mpsc};

use tidegate::{Address, ErrorKind, Event};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, on_every_transport};

#[test]
fn they_are_bounded_held_for_an_unknown_channel_and_need_no_credit() {
    on_every_transport(|pair| {
        let (heard, events) = mpsc::channel();
        let handler =
            move |subpartition, payload: &[u8]| heard.send((subpartition, payload.to_vec())).unwrap();
        let mut partition =
            pair.producer.partition("p").subpartitions(2).on_task_event(handler).open().unwrap();
        // Nothing reads the gate, so its channels stay full.
        while partition.try_broadcast(&[0; 10_000]).is_ok() {}
        let mut gate =
            pair.consumer.gate().channel(&pair.address, "p", 0).unknown_channel("p", 1).open().unwrap();
        let handle = gate.handle();

        handle.broadcast_task_event(b"all").unwrap();
        assert_eq!(events.recv().unwrap(), (0, b"all".to_vec()));
        (1..64u8).for_each(|number| handle.send_task_event(1, [number]).unwrap());
        let refused = handle.broadcast_task_event(b"to none").unwrap_err();
        assert_eq!((refused.kind(), refused.channel()), (ErrorKind::Full, Some(1)));
        assert_eq!(handle.send_task_event(0, [0; 16_385]).unwrap_err().kind(), ErrorKind::RecordTooLarge);

        handle.locate(1, &pair.address).unwrap();
        let expected = [b"all".to_vec()]
            .into_iter()
            .chain((1..64).map(|number| vec![number]))
            .map(|payload| (1, payload));
        assert!(events.iter().take(64).eq(expected));
        handle.send_task_event(0, [9; 16_384]).unwrap();
        assert_eq!(events.recv().unwrap(), (0, vec![9; 16_384]));

        let finish = partition.finish();
        assert!(drain(&mut gate).iter().all(|channel| channel.last() == Some(&Got::END)));
        finish.wait().unwrap();
    });
}

#[test]
fn all_that_many_channels_may_send_arrive_behind_a_busy_handler() {
    const CHANNELS: usize = 160;
    let _deadline = deadline();
    for via in [Via::Shm, Via::Uring] {
        let (pair, busy) = (Pair::new(via), Arc::new(Mutex::new(())));
        let ((heard, events), lock) = (mpsc::channel(), busy.clone());
        let handler = move |subpartition, payload: &[u8]| {
            drop(lock.lock().unwrap());
            heard.send((subpartition, payload[0])).unwrap();
        };
        let partition = pair.producer.partition("p").subpartitions(CHANNELS).on_task_event(handler);
        let (mut partition, mut gate) = (partition.open().unwrap(), pair.gate("p", CHANNELS));
        partition.emit(&Event::Idle).unwrap();
        (0..CHANNELS).for_each(|_| _ = gate.next().unwrap());

        let blocked = busy.lock().unwrap();
        (0..64).for_each(|number| gate.handle().broadcast_task_event([number; 16 << 10]).unwrap());
        // The node answers in order, so it has taken up every event when this channel has opened.
        let _own = pair.consumer.partition("own").open().unwrap().finish();
        drain(&mut pair.consumer.gate().channel(Address::this_node(), "own", 0).open().unwrap());
        drop(blocked);

        for expected in (0..64).flat_map(|number| (0..CHANNELS).map(move |channel| (channel, number))) {
            assert!(gate.try_next().map(Result::unwrap).is_pending());
            assert_eq!(events.recv().unwrap(), expected, "{via:?}");
        }
        let finish = partition.finish();
        drain(&mut gate);
        finish.wait().unwrap();
    }
}
