//! The wire and the shared memory, as recorded bytes. A change to a recording since the last release
//! needs a new version, so that nodes on either side of it refuse each other. The recording `records`
//! never changes, as stored partitions and checkpointed states hold those bytes.
//!
//! Each test checks both ways: today's code writes these bytes, and reads them as it did then.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidegate_shm::{
    DATA, EventRoom, FlushMode, Memory, PoolConfig, RawEvent, Reader, ReadySet, Target, Writer,
};
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::handshake::{Hello, Purpose, Role, Status, Transcript, Welcome, choice};
use tidegate_transport::proto::message::{Message, OpenRequest, Opening, Refusal};
use tidegate_transport::proto::{Connection, GateCredit, Inbound, Outbound};
use tidegate_transport::record::{self, tag};

use crate::parts::{SMALL, doorbell, event, framed, ready_set, sealed_region, signal, transmit};
use crate::socket::Socket;

/// Checks that `bytes` are the recording of `name`, and returns them.
#[track_caller]
fn recorded(name: &str, bytes: &[u8]) -> Vec<u8> {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let lines = include_str!("../data/formats.txt").lines();
    let recording: String = lines.filter_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).collect();
    if hex != recording && name != "records" && std::env::var_os("TIDEGATE_RECORD").is_some() {
        record_anew(name, &hex);
    } else {
        assert_eq!(hex, recording, "the format of {name} has changed");
    }
    bytes.to_vec()
}

fn record_anew(name: &str, hex: &str) {
    static FILE: Mutex<&str> = Mutex::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/formats.txt"));
    let path = FILE.lock().unwrap();
    let mut lines = Vec::from_iter(std::fs::read_to_string(*path).unwrap().lines().map(str::to_owned));
    let name_of = |line: &String| line.split(' ').next().unwrap().to_owned();
    lines.retain(|line| name_of(line) != name);
    lines.extend(hex.as_bytes().chunks(64).map(|part| format!("{name} {}", part.escape_ascii())));
    lines.sort_by_key(name_of);
    std::fs::write(*path, lines.join("\n") + "\n").unwrap();
}

#[test]
fn the_handshake() {
    let hello = |purpose, seed: u8| Hello {
        purpose,
        connections: 0,
        has_secret: true,
        liveness_timeout: Duration::from_secs(10),
        incarnation: 0x1112_1314_1516_1718_191a_1b1c_1d1e_1f00 + u128::from(seed),
        nonce: std::array::from_fn(|at| at as u8 + seed),
        token: 0x2122 * u128::from(seed),
    };
    let hellos = [hello(Purpose::Channels, 0), hello(Purpose::Upgrade, 1), hello(Purpose::Inspect, 2)];
    let [listener, dialer, _] = hellos.map(|hello| {
        let bytes = recorded(&format!("hello.{:?}", hello.purpose), &hello.encode()).try_into().unwrap();
        assert_eq!(Hello::decode(&bytes, "peer").unwrap(), hello);
        bytes
    });
    let transcript = Transcript { dialer, listener };
    let proof = recorded("proof", &transcript.prove(Role::Dialer, b"secret")).try_into().unwrap();
    assert!(transcript.verify(Role::Dialer, b"secret", &proof));

    let proof = transcript.prove(Role::Listener, b"secret");
    let welcome = Welcome { status: Status::Accepted, pid: 0x3132, token: 0x4142_4344, proof };
    let bytes = recorded("welcome", &welcome.encode()).try_into().unwrap();
    assert_eq!(Welcome::decode(&bytes, "peer").unwrap(), welcome);
    use Status::*;
    recorded("statuses", &[WrongSecret, WrongUser, WrongToken, TooManyPeers, NotObservable].map(|s| s as u8));
    recorded("choices", &[choice::KEEP, choice::DROP]);
}

#[test]
fn every_kind_of_frame() {
    let data = Kind::Data {
        alignment: 16,
        sequence: 0x21,
        records: 0x31,
        remaining: 0x40,
        backlog: 0x50,
        packed: false,
    };
    let frames = [
        ("data", data, 8, 0x60),
        ("note", Kind::Event { tag: tag::WATERMARK, sequence: 0x21, value: 0x4142_4344_4546 }, 0, 0),
        ("announce", Kind::Announce { position: 0x4142_4344_4546, flags: 0 }, 0, 16),
        ("backlog", Kind::Backlog { backlog: 0x3132 }, 0, 0),
        ("credit", Kind::Credit { limit: 0x4142_4344_4546, scarce: false, window: None }, 0, 0),
        ("scarce", Kind::Credit { limit: 0x41, scarce: true, window: Some(0x3132) }, 0, 0),
        ("message", Kind::Message, 0, 2),
        ("heartbeat", Kind::Heartbeat, 0, 0),
        ("goodbye", Kind::Goodbye, 0, 7),
        ("shared", Kind::Shared { alignment: 16, packed: false }, 8, 0x60),
        (
            "repeat",
            Kind::Repeat { alignment: 16, sequence: 0x21, records: 0x31, remaining: 0x40, backlog: 0x50 },
            0,
            12,
        ),
        ("retain", Kind::Retain { bytes: 0x4142_4344 }, 0, 0),
        ("retaining", Kind::Retaining { bytes: 0x4142_4344 }, 0, 0),
        ("forget", Kind::Forget { bodies: 0x3132 }, 0, 0),
    ];
    for (name, kind, pad, len) in frames {
        let header = Header { kind, channel: 0x1112_1314_1516, pad, len };
        let bytes = recorded(&format!("frame.{name}"), &header.encode());
        assert_eq!(Header::decode(&bytes.try_into().unwrap()), Ok(header));
    }
    use tag::*;
    recorded(
        "tags",
        &[DATA, END, FAIL, ABANDON, BARRIER, CANCEL, WATERMARK, IDLE, ACTIVE, END_OF_DATA, USER],
    );
}

#[test]
fn every_control_message() {
    let (channel, id) = (300, 7);
    let refused = |refusal| Message::Refused { channel, refusal };
    let messages = [
        (
            "open",
            Message::Open {
                channel,
                partition: "words".into(),
                request: OpenRequest { subpartition: 2, gate: 3, entry: 4, ..Default::default() },
            },
        ),
        ("parked", Message::Parked { channel }),
        ("opened", Message::Opened { channel, opening: Opening { memory: id, ..Default::default() } }),
        ("no-such-subpartition", refused(Refusal::NoSuchSubpartition(2))),
        ("consumed", refused(Refusal::Consumed)),
        ("failed", refused(Refusal::Failed("why".into()))),
        ("limit", refused(Refusal::Limit("what".into()))),
        ("not-listening", refused(Refusal::NotListening)),
        ("close", Message::Close { channel, finished: true }),
        ("task-event", Message::TaskEvent { channel, payload: vec![1, 2, 255] }),
        ("task-event-handled", Message::TaskEventHandled { channel }),
        ("gate", Message::Gate { id }),
        ("gate-forwarded", Message::GateForwarded { id, to: 8, entry: 9 }),
        ("gate-gone", Message::GateGone { id }),
        ("memory", Message::Memory { id }),
        ("memory-gone", Message::MemoryGone { id }),
        (
            "announce",
            Message::Announce {
                channel,
                announcement: tidegate_transport::proto::Announcement {
                    body: vec![7; 8],
                    position: 9,
                    flags: 4,
                },
            },
        ),
        (
            "hold",
            Message::Hold {
                channel,
                hold: tidegate_transport::Hold {
                    checkpoint: 7,
                    position: tidegate_transport::ExactPosition { log: 1, records: 2, events: 3 },
                },
            },
        ),
        (
            "held",
            Message::Held {
                channel,
                checkpoint: 7,
                durability: tidegate_transport::Durability { below: 8, has_stopped: false },
            },
        ),
        ("seeking", Message::Seeking { channel }),
        (
            "durable",
            Message::Durable {
                channel,
                durability: tidegate_transport::Durability { below: 9, has_stopped: true },
            },
        ),
    ];
    for (name, message) in messages {
        assert_eq!(Message::decode(&recorded(&format!("message.{name}"), &message.encode())), Ok(message));
    }
}

fn contents(region: BorrowedFd<'_>) -> Vec<u8> {
    let file = File::from(region.try_clone_to_owned().unwrap());
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn a_ready_set() {
    let set = ready_set(70);
    let descriptors = set.descriptors().unwrap();
    let attached = ReadySet::attach(descriptors.map(|fd| fd.try_clone_to_owned().unwrap())).unwrap();
    signal(&Arc::new(attached), 69).raise();
    set.doorbell().prepare(None);
    let bytes = recorded("ready", &contents(descriptors[0]));
    assert!(ReadySet::attach([sealed_region(&bytes).into(), doorbell()]).is_ok());
    let mut found = Vec::new();
    set.collect(|entry| found.push(entry));
    assert_eq!(found, [69]);
}

/// Two records, a barrier, a watermark, a record in two parts, and a last record in an open slot.
fn writer_with_records() -> Writer {
    let config = PoolConfig { subpartitions: 1, buffer_bytes: 256, reserved_slots: 2, ..SMALL };
    let (mut writer, subpartition) =
        (Writer::create(config, FlushMode::EveryCommit).unwrap(), Target::Subpartition(0));
    let write = |writer: &mut Writer, record: Vec<u8>| {
        let mut claim = writer.claim(subpartition, record.len()).unwrap();
        claim.bytes().copy_from_slice(&record);
        claim.commit();
    };
    write(&mut writer, framed(b"tide", None, 8));
    write(&mut writer, framed(b"gate", Some(-2), 8));
    writer.write_event(subpartition, event(tag::BARRIER, &[7; 16], EventRoom::Reserved)).unwrap();
    writer
        .write_event(subpartition, RawEvent { value: 99, ..event(tag::WATERMARK, &[], EventRoom::Ordinary) })
        .unwrap();
    for (part, remaining) in framed(b"in parts", None, 8).chunks(8).zip([8, 0]) {
        let mut claim = writer.claim_part(subpartition, 8).unwrap();
        claim.bytes().copy_from_slice(part);
        claim.commit_part(remaining);
    }
    write(&mut writer, framed(b"", None, 8));
    writer
}

/// Checks the tags, values and bytes of what [`writer_with_records`] wrote.
fn check_stream(chunks: &[(u8, u64, Vec<u8>)]) {
    let facts = Vec::from_iter(chunks.iter().map(|(tag, value, bytes)| (*tag, *value, bytes.len())));
    let (barrier, watermark) = ((tag::BARRIER, 0, 16), (tag::WATERMARK, 99, 0));
    assert_eq!(facts, [(DATA, 0, 40), barrier, watermark, (DATA, 8, 8), (DATA, 0, 8), (DATA, 0, 8)]);
    let data = chunks.iter().filter(|(tag, ..)| *tag == DATA).flat_map(|(.., bytes)| bytes.clone());
    let data = recorded("records", &Vec::from_iter(data));
    let records = std::iter::successors(record::split(&data, 8), |record| record::split(record.rest, 8));
    let expected = [(&b"tide"[..], None), (b"gate", Some(-2)), (b"in parts", None), (b"", None)];
    assert_eq!(Vec::from_iter(records.map(|record| (record.payload, record.timestamp))), expected);
}

/// The recording also holds the offsets that the pool chose, which no reader depends on.
#[test]
fn a_ring_with_records() {
    let writer = writer_with_records();
    let [control, payload, _] = writer.shared().descriptors();
    let control = sealed_region(&recorded("ring.written", &contents(control)));
    let regions = [control.try_clone().unwrap().into(), sealed_region(&contents(payload)).into(), doorbell()];
    let mut reader =
        Reader::attach(Arc::new(Memory::attach(regions).unwrap()), Default::default(), ()).unwrap();
    while reader.scan_event().unwrap().is_some() {}
    let (mut chunks, mut first) = (Vec::new(), None);
    while let Some(chunk) = reader.advance_holding().unwrap() {
        chunks.push((chunk.tag, chunk.value, reader.bytes().to_vec()));
        first = first.or_else(|| reader.pin());
    }
    check_stream(&chunks);

    // Every word that a reader writes.
    reader.release_earlier();
    let last = reader.pin();
    reader.set_window(Some(1000));
    reader.want_signal();
    drop(reader);
    assert!(first.is_some() && last.is_some());
    recorded("ring.read", &contents(std::os::fd::AsFd::as_fd(&control)));
}

#[test]
fn a_channel_on_the_wire() {
    let (writer, ready, timeout) = (writer_with_records(), ready_set(1), Duration::from_secs(10));
    let [mut sender, mut receiver] = [(); 2].map(|()| Connection::new("peer".into(), timeout, timeout));
    let reader = writer.shared().lend(0, signal(&ready, 0)).unwrap().read(());
    sender
        .send_message(&Message::Opened { channel: 5, opening: Opening { memory: 1, ..Default::default() } });
    sender.add_outbound(5, Outbound::new(reader, Arc::default()));
    let stream = recorded("stream", &transmit(&mut sender, usize::MAX).unwrap());

    let (inbound, mut gate) = Inbound::new(
        signal(&ready, 0),
        signal(&ready, 0),
        GateCredit::new(&tidegate_shm::Lender::new(0), None),
    );
    receiver.add_inbound(5, inbound);
    // A sender starts on this much credit without being told.
    assert_eq!(gate.queue().gauges().credit_bytes, 6144);
    Socket::unbounded().deliver(&mut receiver, &stream).unwrap();
    // Each frame costs its body and 64 bytes.
    assert_eq!(gate.queue().queued_bytes(), 80 + 6 * 64);
    assert_eq!(gate.announcement().map(|barrier| barrier.position), Some(40));
    let next = || gate.advance().map(|chunk| (chunk.tag, chunk.value, gate.bytes().to_vec()));
    check_stream(&Vec::from_iter(std::iter::from_fn(next)));
}
