//! What a remote channel's unread frames cost in heap, however small they are.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{ReadySet, Signal};
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::{Connection, GateCredit, Inbound, MIN_CREDIT_BYTES, RecvBuffer};
use tidegate_transport::record::tag;

use crate::counting::heap_bytes;

/// The queue's first block, and frames that are too few to share a page.
const FIXED_BYTES: isize = 4 << 10;
const EVENT_OVERDRAFT_BYTES: u64 = 20 << 10;

/// Receives frames of `len` bytes up to `limit`, with no slab to leave them in. Returns the credit and
/// the heap that they take, and the heap that stays once they are read.
fn unread(len: usize, limit: u64, kind: impl Fn(u32) -> Kind) -> [isize; 3] {
    let (ready, timeout, now) =
        (Arc::new(ReadySet::new(1).unwrap()), Duration::from_secs(10), Instant::now());
    let signal = || Signal::new(&ready, 0).unwrap();
    let (inbound, mut gate) =
        Inbound::new(signal(), signal(), GateCredit::new(&tidegate_shm::Lender::new(0), None));
    let (mut connection, mut buffer) =
        (Connection::new("peer".into(), timeout, timeout), RecvBuffer::default());
    connection.add_inbound(1, inbound);
    let before_bytes = heap_bytes();
    for sequence in 0..(limit / (len as u64 + 64)) as u32 {
        let header = Header { kind: kind(sequence), channel: 1, pad: 0, len: len as u32 }.encode();
        for part in [&header[..], &vec![sequence as u8; len]] {
            buffer.space(None).0[..part.len()].copy_from_slice(part);
            buffer.filled(part.len());
            connection.receive(&mut buffer, now, |_, _| Ok(())).unwrap();
        }
    }
    let (credit_bytes, unread_bytes) = (gate.queue().queued_bytes() as isize, heap_bytes() - before_bytes);
    for sequence in 0.. {
        let Some(_) = gate.advance() else { break };
        assert_eq!(gate.bytes(), vec![(sequence % 256) as u8; len]);
    }
    connection.on_consumed(1, now);
    [credit_bytes, unread_bytes, heap_bytes() - before_bytes]
}

#[test]
fn unread_frames_take_little_more_heap_than_their_credit() {
    let event = |sequence| Kind::Event { tag: tag::USER, sequence, value: 0 };
    let data =
        |sequence| Kind::Data { alignment: 4, sequence, records: 1, remaining: 0, backlog: 0, packed: false };
    for len in (0..40).chain((40..2000).step_by(37)) {
        let events = unread(len, MIN_CREDIT_BYTES + EVENT_OVERDRAFT_BYTES, event);
        for [credit_bytes, unread_bytes, read_bytes] in
            [events, unread(len / 4 * 4 + 4, MIN_CREDIT_BYTES, data)]
        {
            assert!(
                unread_bytes <= credit_bytes * 5 / 4 + FIXED_BYTES,
                "{len} B: {unread_bytes} for {credit_bytes}"
            );
            assert!(read_bytes <= 2 << 10, "{len} B: {read_bytes} stay");
        }
    }
}
