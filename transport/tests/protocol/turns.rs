//! What a quiet channel's frame waits for, on a connection that other channels saturate.

use std::sync::Arc;
use std::time::Duration;

use tidegate_shm::{FlushMode, PoolConfig, Target, Writer};
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::{Connection, Outbound};

use crate::parts::{SMALL, framed, ready_set, signal, transmit};
use crate::socket::Socket;

const BATCH_BYTES: usize = 16 << 10;
const QUIET: usize = 2;

fn write(writer: &mut Writer, subpartition: usize, count: usize) {
    let record = framed(&[7; 56], None, SMALL.alignment);
    for _ in 0..count {
        let mut claim = writer.claim(Target::Subpartition(subpartition), record.len()).unwrap();
        claim.bytes().copy_from_slice(&record);
        claim.commit();
    }
    writer.flush();
}

/// Three channels with all the credit that they need. The first two have large buffers waiting.
fn saturated() -> (Connection, Writer) {
    let config = PoolConfig {
        subpartitions: 3,
        slots: 128,
        buffer_bytes: 132_480,
        buffers: 32,
        backlog_bytes: 1 << 20,
        ..SMALL
    };
    let (mut writer, ready) = (Writer::create(config, FlushMode::Manual).unwrap(), ready_set(3));
    let timeout = Duration::from_secs(3600);
    let (mut connection, mut socket) =
        (Connection::new("peer".into(), timeout, timeout), Socket::unbounded());
    connection.set_batch_bytes(BATCH_BYTES);
    for channel in 0..3 {
        let ring = writer.shared().lend(channel, signal(&ready, channel)).unwrap();
        connection.add_outbound(channel as u64, Outbound::new(ring.read(()), Arc::default()));
        let kind = Kind::Credit { limit: 1 << 30, scarce: false, window: None };
        let credit = Header { kind, channel: channel as u64, pad: 0, len: 0 }.encode();
        socket.deliver(&mut connection, &credit).unwrap();
    }
    (0..QUIET).for_each(|channel| write(&mut writer, channel, 10_000));
    (0..8).for_each(|_| drop(next_batch(&mut connection)));
    (connection, writer)
}

/// The channel and the length of each frame.
fn next_batch(connection: &mut Connection) -> Vec<(usize, usize)> {
    let bytes = transmit(connection, usize::MAX).unwrap();
    let mut rest = &bytes[..];
    Vec::from_iter(std::iter::from_fn(|| {
        let header = Header::decode(rest.first_chunk()?).unwrap();
        rest = &rest[header.frame_bytes()..];
        Some((header.channel as usize, header.len as usize))
    }))
}

#[test]
fn busy_channels_take_short_turns() {
    let (mut connection, _writer) = saturated();
    let mut sent_bytes = [0; QUIET];
    for (channel, len) in (0..30).flat_map(|_| next_batch(&mut connection)) {
        assert!(len <= 2 * BATCH_BYTES, "a frame of {len} bytes");
        sent_bytes[channel] += len;
    }
    assert!(sent_bytes.iter().all(|&bytes| bytes >= 12 * BATCH_BYTES), "{sent_bytes:?}");
}

#[test]
fn a_quiet_channel_goes_first_and_is_not_held_back() {
    let (mut connection, mut writer) = saturated();
    connection.hold_back();
    assert!(!connection.wants_to_send());
    write(&mut writer, QUIET, 1);
    connection.on_flushed(QUIET as u64);
    assert_eq!(next_batch(&mut connection), [(QUIET, 64)]);
    assert!(!connection.wants_to_send());
    connection.resume();
    assert!(next_batch(&mut connection)[0].1 >= BATCH_BYTES);
}

#[test]
fn a_channel_that_flushes_all_the_time_does_not_starve_the_busy_ones() {
    let (mut connection, mut writer) = saturated();
    let mut turns = [0; 3];
    for _ in 0..12 {
        write(&mut writer, QUIET, BATCH_BYTES / 64);
        connection.on_flushed(QUIET as u64);
        next_batch(&mut connection).into_iter().for_each(|(channel, _)| turns[channel] += 1);
    }
    assert!(turns.iter().all(|&count| count >= 3), "{turns:?}");
}
