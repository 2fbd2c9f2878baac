//! What the wait on `finish` learns from a consumer that has read its end.

use std::time::Duration;

use tidegate::{ErrorKind, Event, Input, InputEvent, InputItem, Item};
use tidegate_testkit::{Process, role};

use crate::common::{Got, Pair, Via, drain, gate};
use crate::support::{APART, each, scaled, via_named};

#[test]
fn a_consumer_that_exits_at_its_last_end_has_acknowledged_every_end() {
    if let Some(role) = role() {
        let node = via_named(&role[0]).builder().start().unwrap();
        let (mut gate, mut ends) = (gate(&node, &role[1].parse().unwrap(), &role[2], 2), 0);
        if role[3] == "true" {
            let mut input = Input::builder(gate).open().unwrap();
            while ends < 2 {
                let item = input.next().unwrap();
                ends += usize::from(matches!(item, Some(InputItem::Event(InputEvent::Finished { .. }))));
            }
            std::process::exit(0);
        }
        while ends < 2 {
            ends += usize::from(matches!(gate.next(), Ok(Some(Item::Event { event: Event::End, .. }))));
        }
        std::process::exit(0);
    }
    each(APART, |via: Via| {
        let node = via.listening().start().unwrap();
        for round in 0..scaled(10, 200) {
            let mut partition = node.partition(format!("p{round}")).subpartitions(2).open().unwrap();
            let has_input = round % 2 == 0;
            let consumer = Process::spawn(format!("{via:?} {} p{round} {has_input}", node.addresses()[0]));
            partition.broadcast(b"record").unwrap();
            partition.finish().wait().unwrap();
            consumer.succeed();
        }
    });
}

#[test]
fn a_deferred_end_is_acknowledged_on_request_and_cancelled_otherwise() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let [mut kept, dropped] =
            ["kept", "dropped"].map(|name| pair.producer.partition(name).open().unwrap().finish());
        let [mut first, mut second] = ["kept", "dropped"].map(|name| {
            pair.consumer.gate().channel(&pair.address, name, 0).defer_acknowledgements(true).open().unwrap()
        });
        assert_eq!([drain(&mut first), drain(&mut second)], [[[Got::END]], [[Got::END]]]);
        drop(second);
        assert_eq!(dropped.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(kept.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        first.acknowledge().unwrap();
        assert_eq!(drain(&mut first), [[]]);
        kept.wait().unwrap();
    });
}
