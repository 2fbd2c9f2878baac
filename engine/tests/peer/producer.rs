//! A faulty producer feeds channel 0 of a real gate.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use tidegate::{
    Address, CheckpointMode, Error, ErrorKind, Gate, Input, InputEvent, InputItem, Item, Node, Partition,
};
use tidegate_shm::{FlushMode, PoolConfig, ReadySet, Signal, Target, Writer};
use tidegate_testkit::{Deadline, deadline};
use tidegate_transport::proto::MIN_CREDIT_BYTES;
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::handshake::Role;
use tidegate_transport::proto::message::{Message, OpenRequest, Opening};
use tidegate_transport::record::tag;

use crate::assert_protocol_error;
use crate::common::{Got, Via, drain};
use crate::link::{Local, Remote, patient, poke, word};

const GOOD_RECORD: &[u8; 8] = b"\x04\0\0\0good";

struct Victim {
    gate: Gate,
    healthy: Partition,
    node: Node,
    _deadline: Deadline,
}

impl Victim {
    fn new(via: Via, address: &str) -> Self {
        let node = patient(via.builder()).start().unwrap();
        let healthy = node.partition("healthy").open().unwrap();
        let gate = node.gate().channel(address, "faulty", 0).channel(Address::this_node(), "healthy", 0);
        Self { gate: gate.open().unwrap(), healthy, node, _deadline: deadline() }
    }

    fn read_good_record(&mut self) {
        let Ok(Some(Item::Records(records))) = self.gate.next() else { panic!("the good record is missing") };
        assert_eq!(Vec::from_iter(records), [b"good"]);
    }

    /// Reads every byte up to the faulty channel's error, and then the healthy channel.
    fn error(mut self) -> Error {
        let error = loop {
            match self.gate.next() {
                Ok(Some(Item::Records(records))) => records.for_each(|record| drop(record.to_vec())),
                Ok(item) => assert!(item.is_some()),
                Err(error) => break error,
            }
        };
        self.healthy.write(0, b"fine").unwrap();
        let finish = self.healthy.finish();
        assert_eq!(drain(&mut self.gate), [vec![], vec![Got::record("fine"), Got::END]]);
        finish.wait().unwrap();
        error
    }
}

fn data(sequence: u32, remaining: u32) -> Kind {
    Kind::Data {
        alignment: 4,
        sequence,
        records: (remaining == 0).into(),
        remaining,
        backlog: 0,
        packed: false,
    }
}

fn event(tag: u8, sequence: u32) -> Kind {
    Kind::Event { tag, sequence, value: 0 }
}

/// What the gate makes of `fault`, which follows one good frame. The peer stays connected.
fn over_tcp(via: Via, fault: fn(&mut Remote, u64)) -> Error {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut victim = Victim::new(via, &format!("tcp://{}", listener.local_addr().unwrap()));
    let mut peer = Remote::new(listener.accept().unwrap().0, Role::Listener);
    let Message::Open { channel, .. } = peer.hear() else { panic!("the node did not ask") };
    peer.tell(&Message::Opened { channel, opening: Opening { memory: 0, ..Default::default() } });
    peer.send(data(0, 0), channel, GOOD_RECORD);
    victim.read_good_record();
    fault(&mut peer, channel);
    // Dropped after the peer, as a node that shuts down lingers for a peer that stays connected.
    let node = victim.node.clone();
    let error = victim.error();
    drop((peer, node));
    error
}

#[test]
fn frames_that_break_the_protocol_fail_their_channel_with_the_cause() {
    type Fault = (&'static str, fn(&mut Remote, u64));
    let faults: [Fault; 14] = [
        ("out of sequence", |peer, channel| peer.send(data(0, 0), channel, GOOD_RECORD)),
        ("out of sequence", |peer, channel| peer.send(event(tag::END, 2), channel, &[])),
        // The header alone is refused, before any memory is set aside for a body.
        ("beyond its channel's credit", |peer, channel| {
            let len = 2 * MIN_CREDIT_BYTES as u32;
            peer.send_bytes(&Header { kind: data(1, 0), channel, pad: 0, len }.encode());
        }),
        ("beyond its channel's credit", |peer, channel| {
            let big = Header { kind: event(tag::USER, 1), channel, pad: 0, len: 16 << 10 };
            let next = Header { kind: event(tag::USER, 2), ..big };
            peer.send_bytes(&[&big.encode()[..], &[0; 16 << 10], &next.encode()].concat());
            // Reading the first would earn credit for the second, so the gate waits for the verdict.
            peer.skip_to(|kind| kind == Kind::Goodbye);
        }),
        ("over its size limit", |peer, channel| {
            peer.send_bytes(&Header { kind: data(1, 0), channel, pad: 0, len: 1 << 31 }.encode());
        }),
        ("a frame is of an unknown kind", |peer, _| peer.send_bytes(&[0xff; 32])),
        ("empty or misaligned", |peer, channel| peer.send(data(1, 0), channel, b"odd")),
        ("overruns its buffer", |peer, channel| peer.send(data(1, 0), channel, b"\xff\xff\xff\x7fbody")),
        ("do not add up", |peer, channel| {
            peer.send(data(1, 8), channel, GOOD_RECORD);
            peer.send(data(2, 8), channel, GOOD_RECORD);
        }),
        ("interrupts a record", |peer, channel| {
            peer.send(data(1, 8), channel, GOOD_RECORD);
            peer.send(event(tag::END, 2), channel, &[]);
        }),
        ("an event is of an unknown kind", |peer, channel| peer.send(event(15, 1), channel, &[])),
        ("barrier is cut short", |peer, channel| peer.send(event(tag::BARRIER, 1), channel, &[0; 15])),
        ("opened a channel twice", |peer, channel| {
            peer.tell(&Message::Opened { channel, opening: Opening { memory: 0, ..Default::default() } })
        }),
        ("control message is malformed", |peer, _| peer.send(Kind::Message, 0, &[0x7f])),
    ];
    for via in Via::TCP {
        for (cause, fault) in faults {
            assert_protocol_error(&over_tcp(via, fault), cause);
        }
    }
}

#[test]
fn a_part_of_a_record_over_the_limit_is_refused_at_once() {
    let error = over_tcp(Via::Poll, |peer, channel| peer.send(data(1, u32::MAX - 3), channel, GOOD_RECORD));
    assert_eq!(error.kind(), ErrorKind::RecordTooLarge);
}

#[test]
fn a_malformed_run_that_a_barrier_overtook_still_ends_in_its_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let Victim { gate, healthy: _healthy, node: _node, _deadline } =
        Victim::new(Via::Poll, &format!("tcp://{}", listener.local_addr().unwrap()));
    let mut input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1).open().unwrap();
    let mut peer = Remote::new(listener.accept().unwrap().0, Role::Listener);
    let Message::Open { channel, .. } = peer.hear() else { panic!("the node did not ask") };
    peer.tell(&Message::Opened { channel, opening: Opening { memory: 0, ..Default::default() } });
    peer.send(Kind::Announce { position: 16, flags: 0 }, channel, &[1; 16]);
    assert!(matches!(input.next(), Ok(Some(InputItem::Event(InputEvent::Snapshot(_))))));
    peer.send(data(0, 0), channel, &[&GOOD_RECORD[..], b"\xff\xff\xff\x7fbody"].concat());
    let mut good = 0;
    let error = loop {
        match input.next() {
            Ok(Some(InputItem::Records(mut records))) => {
                good += records.by_ref().count();
                records.put_back();
            }
            Ok(item) => assert!(item.is_some()),
            Err(error) => break error,
        }
    };
    assert_eq!(good, 1);
    assert_protocol_error(&error, "overruns its buffer");
}

#[test]
fn a_final_checkpoint_that_was_announced_without_its_flag_is_aborted_and_the_next_is_aligned() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (node, _deadline) = (patient(Node::builder()).start().unwrap(), deadline());
    let gate =
        node.gate().channel(format!("tcp://{}", listener.local_addr().unwrap()), "p", 0).open().unwrap();
    let mut input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1).open().unwrap();
    let mut peer = Remote::new(listener.accept().unwrap().0, Role::Listener);
    let Message::Open { channel, .. } = peer.hear() else { panic!("the node did not ask") };
    peer.tell(&Message::Opened { channel, opening: Opening { memory: 0, ..Default::default() } });
    let announce = Kind::Announce { position: 8, flags: 0 };
    peer.send(announce, channel, &[1; 16]);
    assert!(matches!(input.next(), Ok(Some(InputItem::Event(InputEvent::Snapshot(_))))));
    peer.send(data(0, 0), channel, GOOD_RECORD);
    peer.send(event(tag::END_OF_DATA, 1), channel, &[]);
    peer.send(event(tag::BARRIER, 2), channel, &[1; 16]);
    let mut next_outcome = || loop {
        match input.next().unwrap().unwrap() {
            InputItem::Event(InputEvent::Aborted { reason, .. }) => return Err(reason),
            InputItem::Event(InputEvent::Completed(done)) => return Ok(done.state().has_data_ended()),
            _ => {}
        }
    };
    assert_eq!(next_outcome(), Err(tidegate::AbortReason::MustNotOvertake { channel: 0 }));
    peer.send(announce, channel, &[2; 16]);
    peer.send(event(tag::BARRIER, 3), channel, &[2; 16]);
    assert_eq!(next_outcome(), Ok(true));
}

/// A local producer that has been asked for its channel.
struct Forger {
    link: Local,
    writer: Writer,
    gate: Signal,
    channel: u64,
}

impl Forger {
    fn new() -> (Self, Victim) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("peer");
        let listener = UnixListener::bind(&path).unwrap();
        let victim = Victim::new(Via::Shm, &format!("shm://{}", path.display()));
        let mut link = Local::new(listener.accept().unwrap().0, Role::Listener);
        let ready = Arc::new(ReadySet::attach(link.hear().1).unwrap());
        let (Message::Open { channel, request: OpenRequest { entry, .. }, .. }, []) = link.hear() else {
            panic!("the node did not ask")
        };
        let config = PoolConfig {
            subpartitions: 1,
            subscribers: 0,
            is_shared: false,
            slots: 8,
            reserved_slots: 2,
            buffer_bytes: 4096,
            buffers: 2,
            max_claim_bytes: 64,
            backlog_bytes: 8192,
            overdraft_bytes: 0,
            alignment: 4,
            huge_pages: false,
        };
        let writer = Writer::create(config, FlushMode::EveryCommit).unwrap();
        (Self { link, writer, gate: Signal::new(&ready, entry as usize).unwrap(), channel }, victim)
    }

    fn grant(&mut self) {
        self.link.tell(&Message::Memory { id: 1 }, &self.writer.shared().descriptors());
        self.link.tell(
            &Message::Opened { channel: self.channel, opening: Opening { memory: 1, ..Default::default() } },
            &[],
        );
    }

    fn write(&mut self, bytes: &[u8]) {
        let mut claim = self.writer.claim(Target::Subpartition(0), bytes.len()).unwrap();
        claim.bytes().copy_from_slice(bytes);
        claim.commit();
        self.gate.raise();
    }

    fn poke(&self, words: &[(u64, u64)]) {
        poke(self.writer.shared().descriptors()[0], words);
        self.gate.raise();
    }

    /// One that has sent a good record, which lies in its open slot 0.
    fn running() -> (Self, Victim) {
        let (mut forger, mut victim) = Self::new();
        forger.grant();
        forger.write(GOOD_RECORD);
        victim.read_good_record();
        (forger, victim)
    }
}

#[test]
fn nonsense_in_the_cursor_or_a_slot_fails_the_channel_with_the_cause() {
    const RECORD: u64 = 1 << 26;
    // Seals the good slot, and one more that has these two words.
    let slot = |value, facts| {
        let words = [(word::SLOTS + 1, 1 << 32 | 8), (word::SLOTS + 2, value), (word::SLOTS + 3, facts)];
        [&words[..], &[(word::CURSOR, 2 << 44)]].concat()
    };
    let faults = [
        ("outside the ring", vec![(word::CURSOR, u64::MAX)]),
        ("outside the ring", vec![(word::CURSOR, 9 << 44)]),
        ("outside the pool", vec![(word::CURSOR, RECORD | 1 << 25)]),
        ("a slot shrank", vec![(word::CURSOR, RECORD | 4)]),
        ("empty or misaligned", vec![(word::CURSOR, RECORD | 9)]),
        ("outside the pool", slot(u32::MAX as u64 - 3, 8)),
        ("outside the pool", slot(0, u32::MAX as u64 - 3)),
        ("empty or misaligned", slot(2, 8)),
        ("empty or misaligned", slot(0, 0)),
        ("overruns its buffer", slot(4, 1 << 32 | 4)),
        ("of an unknown kind", slot(0, 15 << 52)),
        ("over its size limit", slot(0, u64::from(tag::USER) << 52 | 64 << 10)),
    ];
    for (cause, words) in faults {
        let (forger, victim) = Forger::running();
        forger.poke(&words);
        assert_protocol_error(&victim.error(), cause);
    }
}

#[test]
fn a_region_that_cannot_be_right_is_refused() {
    let faults = [
        ("no Tidegate header", (0, 0)),
        ("another format version", (word::VERSION, 1)),
        ("does not fit its region", (word::SUBPARTITIONS, 2)),
        ("does not fit its region", (word::SLOT_COUNT, 4096)),
        ("no such ring", (word::SUBPARTITIONS, 0)),
    ];
    for (cause, word) in faults {
        let (mut forger, victim) = Forger::new();
        forger.poke(&[word]);
        forger.grant();
        assert_protocol_error(&victim.error(), cause);
    }
}

#[test]
fn descriptors_that_could_fault_or_block_are_refused() {
    let (file, (_, pipe)) = (tempfile::tempfile().unwrap(), std::io::pipe().unwrap());
    file.set_len(1 << 20).unwrap();
    for (cause, index, wrong) in [("not sealed", 1, file.as_fd()), ("not an eventfd", 2, pipe.as_fd())] {
        let (Forger { mut link, writer, channel, .. }, victim) = Forger::new();
        let mut descriptors = writer.shared().descriptors();
        descriptors[index] = wrong;
        link.tell(&Message::Memory { id: 1 }, &descriptors);
        link.tell(&Message::Opened { channel, opening: Opening { memory: 1, ..Default::default() } }, &[]);
        assert_protocol_error(&victim.error(), cause);
    }
}

#[test]
fn random_words_in_a_ring_end_in_an_error_and_never_in_a_crash() {
    for seed in 0..50 {
        println!("seed {seed}");
        let (mut rng, (forger, victim)) = (fastrand::Rng::with_seed(seed), Forger::running());
        let mut words = Vec::new();
        for slot in 1..8 {
            let mut field = |bits: u32| (rng.u64(..1 << bits) >> rng.u32(..bits)) & !3;
            let (value, len) = (field(17), field(17));
            let tag = if rng.bool() { 0 } else { rng.u64(3..16) };
            words.extend([(word::SLOTS + 2 * slot, value), (word::SLOTS + 2 * slot + 1, tag << 52 | len)]);
        }
        words.extend([(word::SLOTS + 1, 1 << 32 | 8), (word::CURSOR, 8 << 44)]);
        forger.poke(&words);
        // Some nonsense is a lawful stream, which then ends with the peer.
        drop(forger);
        let error = victim.error();
        assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost), "{error:?}");
    }
}
