//! A peer that sends shared frames, and repeats of them.

use std::time::Duration;

use tidegate_shm::Lender;
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::{Connection, GateCredit, Inbound};
use tidegate_transport::{ErrorKind, Result};

use crate::parts::{ready_set, signal};
use crate::socket::Socket;

type Frame = (Kind, Vec<u8>);

/// What channel 0 gets of `frames`.
fn receive(frames: &[Frame]) -> Result<Vec<Vec<u8>>> {
    let (ready, timeout) = (ready_set(1), Duration::from_secs(10));
    let credit = GateCredit::new(&Lender::new(64 << 20), None);
    let (inbound, mut reader) = Inbound::new(signal(&ready, 0), signal(&ready, 0), credit);
    let (mut connection, mut socket) =
        (Connection::new("peer".into(), timeout, timeout), Socket::unbounded());
    connection.add_inbound(0, inbound);
    for (kind, body) in frames {
        let bytes =
            [&Header { kind: *kind, channel: 0, pad: 0, len: body.len() as u32 }.encode()[..], body].concat();
        socket.deliver(&mut connection, &bytes)?;
    }
    Ok(Vec::from_iter(std::iter::from_fn(|| reader.advance().map(|_| reader.bytes().to_vec()))))
}

fn retain(bytes: u64) -> Frame {
    (Kind::Retain { bytes }, Vec::new())
}

fn shared(body: &[u8]) -> Frame {
    (Kind::Shared { alignment: 4, packed: false }, body.into())
}

fn forget(bodies: u32) -> Frame {
    (Kind::Forget { bodies }, Vec::new())
}

fn repeat(sequence: u32, place: [u32; 3]) -> Frame {
    let kind = Kind::Repeat { alignment: 4, sequence, records: 1, remaining: 0, backlog: 0 };
    (kind, place.map(u32::to_le_bytes).concat())
}

#[test]
fn a_repeat_gives_the_bytes_that_it_names() {
    let frames = [
        retain(1000),
        shared(b"old!"),
        shared(b"tidegate"),
        repeat(0, [1, 4, 4]),
        forget(1),
        repeat(1, [0, 0, 8]),
    ];
    assert_eq!(receive(&frames).unwrap(), [&b"gate"[..], b"tidegate"]);
}

#[test]
fn a_peer_that_oversteps_what_is_retained_breaks_the_protocol() {
    let body = shared(&[0; 8000]);
    let after_one = |frame| vec![retain(10_000), body.clone(), frame];
    for (frames, fault) in [
        (vec![body.clone()], "beyond what is retained"),
        (after_one(body.clone()), "beyond what is retained"),
        (after_one(forget(2)), "forgets more"),
        (after_one(repeat(0, [1, 0, 4])), "names nothing"),
        (after_one(repeat(0, [0, 7996, 8])), "names nothing"),
        (after_one(repeat(0, [0, u32::MAX - 3, u32::MAX - 3])), "names nothing"),
        (after_one(repeat(0, [0, 0, 0])), "names nothing"),
        (after_one(repeat(0, [0, 2, 4])), "padded wrongly"),
        (after_one(repeat(1, [0, 0, 4])), "out of sequence"),
        (after_one(repeat(0, [0, 0, 8000])), "beyond its channel's credit"),
        (vec![(Kind::Retaining { bytes: 1 }, Vec::new())], "unasked"),
    ] {
        let error = receive(&frames).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(fault),
            "{error}, not {fault}"
        );
    }
}
