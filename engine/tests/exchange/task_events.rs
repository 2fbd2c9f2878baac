//! Events that travel from a consumer back to its producers.

use std::sync::mpsc;

use tidegate::ErrorKind;

use crate::common::{Got, drain, on_every_transport};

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
