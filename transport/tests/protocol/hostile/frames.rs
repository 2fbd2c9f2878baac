//! A whole connection, which receives two channels and may serve a third.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{DATA, EventRoom, FlushMode, Lender, Target, Writer};
use tidegate_transport::proto::frame::{HEADER_BYTES, Header, Kind};
use tidegate_transport::proto::message::Message;
use tidegate_transport::proto::{
    Connection, ConnectionCommand, GateCredit, Inbound, MIN_CREDIT_BYTES, Outbound, RecvBuffer, RemoteReader,
};
use tidegate_transport::record::tag;
use tidegate_transport::{ErrorKind, Result, SlabPool};

use super::Choices;
use crate::parts::{EVENT_OVERDRAFT_BYTES, SMALL, event, framed, ready_set, signal, transmit};

const SERVED: u64 = 2;

struct Bench<'a> {
    choices: Choices<'a>,
    connection: Connection,
    now: Instant,
    recv_buffer: RecvBuffer,
    slabs: Option<SlabPool>,
    receivers: [RemoteReader; 2],
    writer: Option<Writer>,
    /// Every byte of the peer's, and how many of them were read.
    stream: Vec<u8>,
    read_bytes: usize,
    sequences: [u32; 2],
    /// The peer has asked to retain, and has sent a shared frame. A repeat before that is refused at once.
    retains: bool,
    has_shared: bool,
    sent: Vec<u8>,
    /// Each channel's bodies and tags, as delivered.
    delivered: [VecDeque<(u8, Vec<u8>)>; 2],
}

pub fn run(input: &[u8]) -> usize {
    let mut choices = Choices::new(input);
    let budget_bytes = choices.number(26);
    let lender = Lender::new(budget_bytes as usize);
    let (ready, timeout) = (ready_set(1), Duration::from_secs(10));
    let mut connection = Connection::new("peer".into(), timeout, timeout);
    let receivers = [0, 1].map(|channel| {
        let (inbound, receiver) =
            Inbound::new(signal(&ready, 0), signal(&ready, 0), GateCredit::new(&lender, None));
        connection.add_inbound(channel, inbound);
        receiver
    });
    let writer = choices.one_in(2).then(|| {
        let writer = Writer::create(SMALL, FlushMode::EveryCommit).unwrap();
        let reader = writer.shared().lend(0, signal(&ready, 0)).unwrap().read(());
        connection.add_outbound(SERVED, Outbound::new(reader, Arc::default()));
        writer
    });
    let mut slabs =
        choices.one_in(2).then(|| SlabPool::new(&lender, 32 << 10, 2 + choices.below(7), false).unwrap());
    slabs.iter_mut().for_each(|slabs| slabs.set_most_whole_slabs(choices.below(2)));
    let mut bench = Bench {
        choices,
        connection,
        now: Instant::now(),
        recv_buffer: RecvBuffer::default(),
        slabs,
        receivers,
        writer,
        stream: Vec::new(),
        read_bytes: 0,
        sequences: [0; 2],
        retains: false,
        has_shared: false,
        sent: Vec::new(),
        delivered: Default::default(),
    };
    while bench.choices.are_left() && bench.stream.len() < 4 << 20 {
        if let Err(error) = bench.step() {
            assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost), "{error:?}");
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            break;
        }
        let queued_bytes: u64 = bench.receivers.iter().map(|receiver| receiver.queue().queued_bytes()).sum();
        assert!(queued_bytes <= lender.used_bytes() as u64 + 2 * (MIN_CREDIT_BYTES + EVENT_OVERDRAFT_BYTES));
    }
    let accepted = bench.check_deliveries();
    assert!(frames(&bench.sent).all(|frame| frame.is_ok()), "the connection sent a malformed frame");
    drop(bench);
    assert_eq!(lender.used_bytes(), 0);
    accepted
}

/// The whole frames at the front of `bytes`. An error is the last item.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Result<(Header, &[u8]), &'static str>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut bytes);
        let header = match Header::decode(rest.first_chunk()?) {
            Ok(header) => header,
            Err(fault) => return Some(Err(fault)),
        };
        let (frame, rest) = rest.split_at_checked(header.frame_bytes())?;
        bytes = rest;
        Some(Ok((header, &frame[frame.len() - header.len as usize..])))
    })
}

/// About what a peer sends for `body` with compression.
fn pack(choices: &mut Choices<'_>, mut body: Vec<u8>) -> Vec<u8> {
    body.iter_mut().skip(64).for_each(|byte| *byte &= 1);
    let declared = choices.nearly(body.len() as u64) as u32;
    let mut packed = [&declared.to_le_bytes()[..], &lz4_flex::block::compress(&body)].concat();
    choices.damage(&mut packed, 4);
    packed
}

impl Bench<'_> {
    fn step(&mut self) -> Result<()> {
        let channel = self.choices.below(2);
        self.now += Duration::from_millis(1);
        match self.choices.below(16) {
            0..=3 => self.forge_frame(channel),
            4..=8 => return self.read(),
            9..=11 => {
                self.deliver(channel);
                self.connection.on_consumed(channel as u64, self.now);
            }
            12 | 13 => {
                let room_bytes = self.choices.number(16) as usize;
                self.sent.extend(transmit(&mut self.connection, room_bytes)?);
            }
            14 => self.write(),
            _ => match self.choices.below(8) {
                0 => self.stream.extend_from_slice(self.choices.bytes(255)),
                1 => self.connection.apply(ConnectionCommand::Close {
                    channel: channel as u64,
                    finished: false,
                    receipt: None,
                }),
                2 => self.connection.remove_outbound(SERVED),
                3 | 4 => self.receivers[channel].set_window(Some(self.choices.number(64))),
                _ => return self.connection.tick(self.now),
            },
        }
        Ok(())
    }

    fn forge_frame(&mut self, index: usize) {
        let choices = &mut self.choices;
        let sequence = choices.nearly(self.sequences[index].into()) as u32;
        let (mut channel, mut pad, mut body) = (choices.nearly(index as u64), 0, Vec::new());
        let filler = |len: u64| (0..len).map(|at| (at as u32 ^ at as u32 >> 8 ^ sequence) as u8).collect();
        let kind = match choices.below(20) {
            0..=6 => {
                let alignment = choices.alignment();
                let credit_bytes = self.receivers[index].queue().gauges().credit_bytes;
                let bits = if choices.one_in(16) { 20 } else { (credit_bytes / 2).max(1).ilog2() as usize };
                body = filler((choices.number(bits) + 1).next_multiple_of(alignment as u64));
                pad = (self.stream.len() + HEADER_BYTES).wrapping_neg() % alignment;
                let [records, remaining, backlog] = [(); 3].map(|()| choices.number(32) as u32);
                let packed = choices.one_in(4);
                if packed {
                    body = pack(choices, body);
                }
                Kind::Data { alignment: alignment as u8, sequence, records, remaining, backlog, packed }
            }
            7 | 8 => {
                body = filler(choices.number(14));
                Kind::Event { tag: choices.below(17) as u8, sequence, value: choices.number(64) }
            }
            9 => {
                body = filler(choices.number(14));
                Kind::Announce { position: choices.number(64), flags: choices.below(256) as u8 }
            }
            10 if choices.one_in(4) => Kind::Refund { bytes: choices.number(14) },
            10 => Kind::Backlog { backlog: choices.number(32) as u32 },
            11..=13 => {
                channel = choices.nearly(SERVED);
                let window = choices.one_in(4).then(|| choices.number(32) as u32);
                Kind::Credit { limit: choices.number(64), scarce: choices.one_in(2), window }
            }
            14 => {
                body =
                    Message::Close { channel: choices.below(4) as u64, finished: choices.one_in(2) }.encode();
                choices.damage(&mut body, 8);
                Kind::Message
            }
            16 => match choices.below(8) {
                0 => Kind::Retaining { bytes: choices.number(24) },
                1 => Kind::Forget { bodies: choices.number(2) as u32 },
                _ => Kind::Retain { bytes: 4096 * choices.number(10) },
            },
            17 if self.retains => {
                let alignment = choices.alignment();
                body = filler((choices.number(12) + 1).next_multiple_of(alignment as u64));
                pad = (self.stream.len() + HEADER_BYTES).wrapping_neg() % alignment;
                let packed = choices.one_in(4);
                if packed {
                    body = pack(choices, body);
                }
                self.has_shared = true;
                Kind::Shared { alignment: alignment as u8, packed }
            }
            18 | 19 if self.has_shared => {
                let (alignment, [offset, len]) =
                    (choices.alignment() as u64, [(); 2].map(|()| choices.number(2)));
                let place = [choices.number(1), offset * alignment, (len + 1) * alignment];
                body = place.map(|field| (choices.nearly(field) as u32).to_le_bytes()).concat();
                let [records, remaining, backlog] = [(); 3].map(|()| choices.number(32) as u32);
                Kind::Repeat { alignment: alignment as u8, sequence, records, remaining, backlog }
            }
            _ if choices.one_in(4) => {
                body = choices.bytes(32).to_vec();
                Kind::Goodbye
            }
            _ => Kind::Heartbeat,
        };
        self.retains |= matches!(kind, Kind::Retain { .. });
        self.sequences[index] +=
            u32::from(matches!(kind, Kind::Data { .. } | Kind::Repeat { .. } | Kind::Event { .. }));
        let mut header = Header { kind, channel, pad: pad as u8, len: body.len() as u32 }.encode();
        choices.damage(&mut header, 32);
        self.stream.extend(header.into_iter().chain(std::iter::repeat_n(0, pad)).chain(body));
    }

    fn read(&mut self) -> Result<()> {
        let unread = &self.stream[self.read_bytes..];
        let cut = if self.choices.one_in(2) { 1 + self.choices.number(12) as usize } else { usize::MAX };
        let (space, _) = self.recv_buffer.space(self.slabs.as_mut());
        assert!(!space.is_empty());
        let len = space.len().min(unread.len()).min(cut);
        space[..len].copy_from_slice(&unread[..len]);
        self.recv_buffer.filled(len);
        self.read_bytes += len;
        self.connection.receive(&mut self.recv_buffer, self.now, |_, _| Ok(())).map(drop)
    }

    fn write(&mut self) {
        let Some(writer) = &mut self.writer else { return };
        let subpartition = Target::Subpartition(0);
        let record = framed(&vec![1; self.choices.number(13) as usize], None, SMALL.alignment);
        match self.choices.below(16) {
            0 => _ = writer.write_event(subpartition, event(tag::END, &[], EventRoom::Last)),
            1 | 2 => _ = writer.write_event(subpartition, event(tag::BARRIER, &record, EventRoom::Reserved)),
            _ => {
                if let Ok(mut claim) = writer.claim(subpartition, record.len()) {
                    claim.bytes().copy_from_slice(&record);
                    claim.commit();
                }
            }
        }
        self.connection.on_flushed(SERVED);
    }

    fn deliver(&mut self, channel: usize) -> bool {
        self.receivers[channel].announcement();
        let Some(chunk) = self.receivers[channel].advance() else { return false };
        let bytes = self.receivers[channel].bytes();
        assert!(
            chunk.tag != DATA || bytes.as_ptr().addr().is_multiple_of(self.receivers[channel].alignment())
        );
        self.delivered[channel].push_back((chunk.tag, bytes.to_vec()));
        true
    }

    /// Checks that each channel got a prefix of its frames in the stream, however that was cut.
    fn check_deliveries(&mut self) -> usize {
        (0..2).for_each(|channel| while self.deliver(channel) {});
        let accepted = self.delivered.iter().map(VecDeque::len).sum();
        for (header, body) in frames(&self.stream[..self.read_bytes]).flatten() {
            let tag = match header.kind {
                Kind::Data { .. } | Kind::Repeat { .. } => DATA,
                Kind::Event { tag, .. } => tag,
                _ => continue,
            };
            if let Some(got) = self.delivered.get_mut(header.channel as usize).and_then(VecDeque::pop_front) {
                let is_packed = matches!(header.kind, Kind::Data { packed: true, .. });
                let unpacked = is_packed.then(|| lz4_flex::block::decompress_size_prepended(body).unwrap());
                let body = unpacked.as_deref().unwrap_or(body);
                let is_repeat = matches!(header.kind, Kind::Repeat { .. });
                assert!(got.0 == tag && (got.1 == body || is_repeat), "a frame changed on its way");
            }
        }
        assert!(self.delivered.iter().all(VecDeque::is_empty), "a frame was delivered that was never sent");
        accepted
    }
}
