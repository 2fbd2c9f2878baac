//! A faulty consumer takes subpartition 0 of a real partition.

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use tidegate::{Address, Error, ErrorKind, Node, NodeBuilder, Partition};
use tidegate_shm::{Memory, ReadySet};
use tidegate_testkit::{Deadline, deadline};
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::handshake::Role;
use tidegate_transport::proto::message::{Message, OpenRequest};

use crate::assert_protocol_error;
use crate::common::{Got, Via, drain, pattern};
use crate::link::{Local, Remote, patient, poke, word};

const CHANNEL: u64 = 7;

fn open() -> Message {
    Message::Open {
        channel: CHANNEL,
        partition: "p".into(),
        request: OpenRequest { gate: 1, ..Default::default() },
    }
}

struct Victim {
    partition: Partition,
    node: Node,
    _deadline: Deadline,
}

impl Victim {
    fn new(node: NodeBuilder) -> Self {
        let node = patient(node).start().unwrap();
        let partition = node.partition("p").subpartitions(2).pool_bytes(256 << 10).open().unwrap();
        Self { partition, node, _deadline: deadline() }
    }

    /// Writes to the faulty consumer until that fails, and then serves the healthy one.
    fn error(mut self) -> Error {
        let error = std::iter::repeat_with(|| self.partition.write(0, &[0; 1000])).find_map(Result::err);
        self.serve_sibling();
        error.unwrap()
    }

    /// Sends several pools' worth, and returns how the partition ended.
    fn serve_sibling(mut self) -> Error {
        let mut gate = self.node.gate().channel(Address::this_node(), "p", 1).open().unwrap();
        let reading = std::thread::spawn(move || drain(&mut gate));
        let records = Vec::from_iter((0..100).map(|seed| pattern(seed, 10_000)));
        records.iter().for_each(|record| self.partition.write(1, record).unwrap());
        let finish = self.partition.finish();
        let expected = Vec::from_iter(records.into_iter().map(Got::Record).chain([Got::END]));
        assert!(reading.join().unwrap() == [expected]);
        finish.wait().unwrap_err()
    }
}

#[test]
fn frames_that_break_the_protocol_fail_the_subpartition_with_the_cause() {
    type Fault = (&'static str, fn(&mut Remote));
    let faults: [Fault; 5] = [
        ("an end that was not sent", |peer| peer.tell(&Message::Close { channel: CHANNEL, finished: true })),
        ("asked for a channel twice", |peer| peer.tell(&open())),
        ("of an unknown kind", |peer| peer.send_bytes(&[0; 32])),
        ("over its size limit", |peer| {
            peer.send_bytes(&Header { kind: Kind::Message, channel: 0, pad: 0, len: u32::MAX }.encode());
        }),
        ("a name is over its limit", |peer| {
            peer.tell(&Message::Open {
                channel: 8,
                partition: "n".repeat(1025),
                request: OpenRequest::default(),
            });
        }),
    ];
    for via in Via::TCP {
        for (cause, fault) in faults {
            let mut victim = Victim::new(via.listening());
            let address = victim.node.addresses()[0].to_string();
            let stream = TcpStream::connect(address.strip_prefix("tcp://").unwrap()).unwrap();
            let mut peer = Remote::new(stream, Role::Dialer);
            peer.tell(&open());
            victim.partition.write(0, b"first").unwrap();
            // Once data comes, the I/O thread has the channel.
            peer.skip_to(|kind| matches!(kind, Kind::Data { .. }));
            fault(&mut peer);
            assert_protocol_error(&victim.error(), cause);
        }
    }
}

/// A local consumer that has been granted its channel.
struct Vandal {
    link: Local,
    control: File,
    payload: File,
    memory: Memory,
}

impl Vandal {
    fn new() -> (Self, Victim) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("node");
        let victim = Victim::new(Node::builder().listen(format!("shm://{}", path.display())));
        let mut link = Local::new(UnixStream::connect(path).unwrap(), Role::Dialer);
        link.tell(&Message::Gate { id: 1 }, &ReadySet::new(1).unwrap().descriptors().unwrap());
        link.tell(&open(), &[]);
        let (_, descriptors) = link.hear::<3>();
        assert!(matches!(link.hear(), (Message::Opened { .. }, [])));
        let [control, payload] = [0, 1].map(|index| descriptors[index].try_clone().unwrap().into());
        (Self { link, control, payload, memory: Memory::attach(descriptors).unwrap() }, victim)
    }
}

#[test]
fn nonsense_in_the_readers_words_fails_the_subpartition() {
    for word in [(word::RELEASED, 1), (word::RELEASED, u64::MAX), (word::STATE, 2), (word::STATE, u64::MAX)] {
        let (vandal, victim) = Vandal::new();
        poke(vandal.control.as_fd(), &[word]);
        assert_protocol_error(&victim.error(), "its ring");
    }
}

#[test]
fn a_release_of_more_than_was_written_is_no_acknowledgement() {
    let (vandal, victim) = Vandal::new();
    poke(vandal.control.as_fd(), &[(word::RELEASED, 2)]);
    assert_protocol_error(&victim.serve_sibling(), "its ring");
}

#[test]
fn messages_that_break_the_protocol_fail_the_subpartition_with_the_cause() {
    type Fault = (&'static str, fn(&mut Local));
    let faults: [Fault; 4] = [
        ("asked for a channel twice", |link| link.tell(&open(), &[])),
        ("descriptors are missing", |link| link.tell(&Message::Gate { id: 2 }, &[])),
        ("over its size limit", |link| link.send_bytes(&[0xff; 4], &[])),
        ("malformed", |link| link.send_bytes(&[1, 0, 0, 0, 0x7f], &[])),
    ];
    for (cause, fault) in faults {
        let (mut vandal, victim) = Vandal::new();
        fault(&mut vandal.link);
        assert_protocol_error(&victim.error(), cause);
    }
}

#[test]
fn a_consumer_that_pins_every_buffer_starves_nobody() {
    let (vandal, mut victim) = Vandal::new();
    poke(vandal.control.as_fd(), &[(word::PINS, u64::MAX)]);
    for slot in 0..64 {
        // A watermark seals the slot of the record before it.
        victim.partition.write(0, &[0; 20_000]).unwrap();
        victim.partition.emit_to(0, &tidegate::Event::Watermark(0)).unwrap();
        let facts = word::SLOTS_OF_TWO + 4 * slot + 1;
        poke(vandal.control.as_fd(), &[(facts, (slot + 1) << 57), (word::RELEASED, 2 * slot + 2)]);
    }
    vandal.memory.cancel(tidegate_shm::ReaderId { subpartition: 0, subscriber: None });
    assert_eq!(victim.serve_sibling().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_consumer_cannot_write_to_the_payload_or_resize_a_region() {
    let (vandal, _victim) = Vandal::new();
    assert!(vandal.payload.write_at(b"x", 0).is_err());
    assert!(vandal.payload.set_len(0).is_err());
    assert!(vandal.control.set_len(0).is_err());
}
