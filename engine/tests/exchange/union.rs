//! Gates over mixed channels, and unions of them.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_executor::block_on;
use tidegate::{Address, Barrier, Event, Flush, Gate, Item, Node, Partition, Transport};
use tidegate_testkit::{deadline, unparker};

use crate::common::{Got, drain, gate, on_every_transport};

/// A consumer, and a producer that it can reach by each transport.
struct Mixed {
    consumer: Node,
    producers: [(Node, Address); 3],
}

impl Mixed {
    fn new() -> Self {
        let (consumer, other) =
            (Node::builder().start().unwrap(), Node::builder().listen("127.0.0.1:0").start().unwrap());
        let address = other.addresses()[0].clone();
        let producers = [
            (consumer.clone(), Address::this_node()),
            (other.clone(), address.clone()),
            (other, address.tcp_only()),
        ];
        Self { consumer, producers }
    }

    /// A gate of `count` channels, from the next transport in turn for each, and their writers.
    fn open(&self, first: usize, count: usize) -> (Gate, Vec<Partition>) {
        let (mut gate, mut partitions) = (self.consumer.gate(), Vec::new());
        for channel in first..first + count {
            let (node, address) = &self.producers[channel % 3];
            partitions.push(node.partition(channel.to_string()).open().unwrap());
            gate = gate.channel(address, channel.to_string(), 0);
        }
        (gate.open().unwrap(), partitions)
    }
}

#[test]
fn a_union_of_unions_numbers_its_channels_after_those_before() {
    let _deadline = deadline();
    let mixed = Mixed::new();
    let (gates, partitions): (Vec<_>, Vec<_>) =
        [(0, 2), (2, 3), (5, 0), (5, 1)].map(|(first, count)| mixed.open(first, count)).into_iter().unzip();
    let [two, three, none, one] = <[Gate; 4]>::try_from(gates).unwrap();
    let mut union =
        Gate::union([Gate::union([two, three]).unwrap(), none, Gate::union([one]).unwrap()]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (channel, mut partition) in partitions.into_iter().flatten().enumerate() {
                // The union is asleep by then, so each member's doorbell is tried.
                std::thread::sleep(Duration::from_millis(5));
                partition.write(0, &[channel as u8]).unwrap();
                partition.finish().wait().unwrap();
            }
        });
        assert_eq!(
            drain(&mut union),
            Vec::from_iter((0..6).map(|channel| vec![Got::record([channel]), Got::END]))
        );
    });
    let transports =
        Vec::from_iter(union.metrics().channels.iter().map(|channel| channel.transport.unwrap()));
    assert_eq!(transports, [Transport::Thread, Transport::Shm, Transport::Tcp].repeat(2));
    assert_eq!(mixed.consumer.metrics().gates.len(), 1);
}

#[test]
fn three_buffers_of_a_gate_that_then_goes_silent_are_all_read() {
    on_every_transport(|pair| {
        for asynchronous in [false, true] {
            let name = format!("busy-{asynchronous}");
            let mut union = Gate::union([pair.gate("silent", 1), pair.gate(&name, 1)]).unwrap();
            assert!(union.try_next().is_pending());
            let mut busy = pair.producer.partition(name).flush(Flush::Manual).open().unwrap();
            (0..3).for_each(|_| busy.write(0, &[0; 100_000]).unwrap());
            busy.flush();
            for _ in 0..3 {
                let item = if asynchronous { block_on(union.next_async()) } else { union.next() };
                let Ok(Some(Item::Records(records))) = item else { panic!("{item:?}") };
                assert_eq!((records.channel(), records.len()), (1, 1));
            }
            assert!(union.next_timeout(Duration::from_millis(1)).is_pending());
        }
    });
}

#[test]
fn a_barrier_is_seen_within_one_round_of_flooding_channels() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(4).flush(Flush::Manual).open().unwrap();
    let mut quiet = node.partition("quiet").open().unwrap();
    let gates = [("p", 4), ("quiet", 1)].map(|(name, count)| gate(&node, &Address::this_node(), name, count));
    let mut union = Gate::union(gates).unwrap();
    quiet.write(0, b"attached").unwrap();
    assert!(matches!(union.next(), Ok(Some(Item::Records(records))) if records.channel() == 4));
    for id in 0..20 {
        while (0..4).filter(|&channel| partition.try_write(channel, &[0; 60_000]).is_ok()).count() > 0 {}
        assert!(matches!(union.next(), Ok(Some(Item::Records(_)))));
        quiet.emit(&Event::Barrier(Barrier::new(id, 0))).unwrap();
        let runs = (0..).take_while(|_| matches!(union.next(), Ok(Some(Item::Records(_))))).count();
        assert!(runs <= 4, "{runs} runs came first");
    }
}

#[test]
fn a_paused_channel_holds_back_its_writer_and_not_its_sibling() {
    on_every_transport(|pair| {
        let [mut paused, mut flowing] =
            ["paused", "flowing"].map(|name| pair.producer.partition(name).open().unwrap());
        let mut union = Gate::union([pair.gate("paused", 1), pair.gate("flowing", 1)]).unwrap();
        union.pause(0).unwrap();
        let mut written = 0;
        for _ in 0..2000 {
            written += std::iter::from_fn(|| paused.try_write(0, &[1; 10_000]).ok()).count();
            flowing.write(0, &[2; 10_000]).unwrap();
            flowing.flush();
            assert!(matches!(union.next(), Ok(Some(Item::Records(records))) if records.channel() == 1));
        }
        assert!(written * 10_000 < 8 << 20, "{written} records were taken");
        let _finishes = (paused.finish(), flowing.finish());
        union.resume(0).unwrap();
        assert_eq!(drain(&mut union)[0].len(), written + 1);
    });
}

/// The members' producers hold the members' own ready sets when the union is made.
#[test]
fn a_sleeping_union_hears_members_that_were_open_before_it() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(6).open().unwrap();
        let member = |subpartition| {
            let mut gate = pair.consumer.gate().channel(&pair.address, "p", subpartition).open().unwrap();
            // A channel that has given something is polled, and any other is signalled.
            while subpartition % 2 == 0 && gate.metrics().channels[0].records == 0 {
                gate.next().unwrap();
            }
            gate
        };
        [0, 2, 4].into_iter().for_each(|subpartition| partition.write(subpartition, "early").unwrap());
        let [a, b, c, d, e, f] = std::array::from_fn(member);
        let nested = [a, Gate::union([b, c]).unwrap(), Gate::union([d, e, f]).unwrap()];
        let mut union = Gate::union(nested).unwrap();
        for channel in (0..6).chain((0..6).rev()) {
            let woken = unparker();
            let mut is_written = false;
            let got = loop {
                match union.poll_next(&mut Context::from_waker(&woken)) {
                    Poll::Ready(Ok(Some(Item::Records(records)))) => break records.channel(),
                    Poll::Pending if !std::mem::replace(&mut is_written, true) => {
                        partition.write(channel, "late").unwrap();
                    }
                    Poll::Pending => {}
                    other => panic!("unexpected {other:?}"),
                }
                std::thread::park();
            };
            assert_eq!(got, channel);
        }
    });
}
