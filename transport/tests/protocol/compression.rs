//! Packed frames from a faulty sender, and their recorded form.

use std::time::Duration;

use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::{Connection, GateCredit, Inbound, MIN_CREDIT_BYTES};

use crate::parts::{ready_set, signal};
use crate::socket::Socket;

/// An LZ4 block for 1,024 sevens: one literal, a match of 1,011 at offset 1, and twelve literals.
const BLOCK: [u8; 21] = [0x1f, 7, 1, 0, 255, 255, 255, 227, 0xc0, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7];

/// What a new channel delivers for one packed frame, and the credit that the frame took.
fn receive(declared: u32, block: &[u8]) -> Result<(Vec<u8>, u64), String> {
    let (ready, timeout) = (ready_set(1), Duration::from_secs(10));
    let mut connection = Connection::new("peer".into(), timeout, timeout);
    let (inbound, mut gate) = Inbound::new(
        signal(&ready, 0),
        signal(&ready, 0),
        GateCredit::new(&tidegate_shm::Lender::new(0), None),
    );
    connection.add_inbound(5, inbound);
    let kind = Kind::Data { alignment: 8, sequence: 0, records: 1, remaining: 0, backlog: 0, packed: true };
    let header = Header { kind, channel: 5, pad: 0, len: 4 + block.len() as u32 }.encode();
    assert_eq!(header[..4], [10, 0, 8, 0]);
    let frame = [&header[..], &declared.to_le_bytes(), block].concat();
    let outcome = Socket::unbounded().deliver(&mut connection, &frame);
    let queued_bytes = gate.queue().queued_bytes();
    let delivered = gate.advance().map(|_| gate.bytes().to_vec());
    assert_eq!(outcome.is_ok(), delivered.is_some());
    outcome.map(|()| (delivered.unwrap(), queued_bytes)).map_err(|error| error.to_string())
}

#[test]
fn credit_counts_the_unpacked_size() {
    assert_eq!(receive(1024, &BLOCK), Ok((vec![7; 1024], 1024 + 64)));
}

#[test]
fn a_frame_that_is_not_what_it_declares_is_refused() {
    let cases: [(u32, &[u8], &str); 7] = [
        (1016, &BLOCK, "more than it declared"),
        (1032, &BLOCK, "less than it declared"),
        (1024, &BLOCK[..6], "damaged"),
        (MIN_CREDIT_BYTES as u32, &BLOCK, "beyond its channel's credit"),
        (u32::MAX - 7, &BLOCK, "a size that none can have"),
        (1028, &BLOCK, "a size that none can have"),
        (8, &BLOCK, "a size that none can have"),
    ];
    for (declared, block, fault) in cases {
        let error = receive(declared, block).unwrap_err();
        assert!(error.contains(fault), "{declared}: {error}");
    }
}
