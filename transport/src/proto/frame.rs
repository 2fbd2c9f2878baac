//! The frames that follow the handshake.
//!
//! ```text
//! 0         1        2       3   4            8              16       20       24        32
//! | kind u8 | pad u8 | a: u8 | 0 | length u32 | channel u64  | b: u32 | c: u32 | d: u64  |
//! then `pad` bytes, then `length` bytes of body
//!
//! kind          a           b          c         d                          body
//! 1 data        alignment   sequence   records   backlog << 32 | remaining  records, or part of one
//! 2 event        tag         sequence             value                      the event's
//! 3 announce    flags                            position                   the barrier's
//! 4 backlog                            backlog
//! 5 credit      scarce                 window    limit
//! 6 message                                                                 a control message
//! 7 heartbeat
//! 8 goodbye                                                                 a reason
//! 9 refund                                       bytes
//! 10 packed     as for data                                                 size: u32, an LZ4 block
//! 11 shared     alignment                                                   as for data; 12 is packed
//! 13 repeat     as for data                                                 body, offset, length: u32
//! 14 retain                                      bytes
//! 15 retaining                                   bytes
//! 16 forget                            bodies
//! ```
//!
//! Integers are little-endian. The padding puts a data frame's body at a multiple of its alignment,
//! counted from the first frame's first byte.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::Fault;
use super::repeats::Repeat;
use crate::channel::ChannelId;
use crate::limits;
use crate::record::is_alignment;

/// The size of a header.
pub const HEADER_BYTES: usize = size_of::<HeaderFields>();

/// A header as the diagram above shows it.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct HeaderFields {
    kind: u8,
    pad: u8,
    a: u8,
    zero: u8,
    len: U32,
    channel: U64,
    b: U32,
    c: U32,
    d: U64,
}

/// What a frame says besides its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    /// `remaining` bytes of the last record are still to come, and `backlog` bytes wait behind. If
    /// `packed`, the body is compressed and has no padding, and credit counts what it unpacks to.
    Data {
        alignment: u8,
        sequence: u32,
        records: u32,
        remaining: u32,
        backlog: u32,
        packed: bool,
    },
    /// An event or an ending, in order with the data.
    Event {
        tag: u8,
        sequence: u32,
        value: u64,
    },
    /// A barrier waits behind the channel's first `position` bytes of data.
    Announce {
        position: u64,
        flags: u8,
    },
    /// The sender has `backlog` bytes and too little credit. It waits for a credit frame.
    Backlog {
        backlog: u32,
    },
    /// The sender may send up to `limit` in all. If `scarce`, waiting brings no more, so it must
    /// cut its data to fit. `window` limits the writer's own backlog.
    Credit {
        limit: u64,
        scarce: bool,
        window: Option<u32>,
    },
    Message,
    Heartbeat,
    /// The connection closes.
    Goodbye,
    /// The sender gives up `bytes` of its credit, which then count as spent.
    Refund {
        bytes: u64,
    },
    /// Data for several subscribers, which the receiver retains. It is for no channel, and takes no credit.
    Shared {
        alignment: u8,
        packed: bool,
    },
    /// As `Data`, whose bytes are retained. Its body says where.
    Repeat {
        alignment: u8,
        sequence: u32,
        records: u32,
        remaining: u32,
        backlog: u32,
    },
    /// Asks the receiver to forget all that it retains, and to retain up to `bytes` from now on.
    Retain {
        bytes: u64,
    },
    /// The answer, unless that was 0.
    Retaining {
        bytes: u64,
    },
    /// The oldest retained `bodies` will not be repeated again.
    Forget {
        bodies: u32,
    },
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Header {
    pub kind: Kind,
    pub channel: ChannelId,
    pub pad: u8,
    pub len: u32,
}

impl Header {
    /// The size of the whole frame.
    pub fn frame_bytes(&self) -> usize {
        HEADER_BYTES + usize::from(self.pad) + self.len as usize
    }

    /// Its bytes.
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let (kind, a, b, c, d): (u8, u8, u32, u32, u64) = match self.kind {
            Kind::Data { alignment, sequence, records, remaining, backlog, packed } => (
                if packed { 10 } else { 1 },
                alignment,
                sequence,
                records,
                u64::from(backlog) << 32 | u64::from(remaining),
            ),
            Kind::Event { tag, sequence, value } => (2, tag, sequence, 0, value),
            Kind::Announce { position, flags } => (3, flags, 0, 0, position),
            Kind::Backlog { backlog } => (4, 0, 0, backlog, 0),
            Kind::Credit { limit, scarce, window } => {
                (5, scarce.into(), 0, window.unwrap_or(u32::MAX), limit)
            }
            Kind::Message => (6, 0, 0, 0, 0),
            Kind::Heartbeat => (7, 0, 0, 0, 0),
            Kind::Goodbye => (8, 0, 0, 0, 0),
            Kind::Refund { bytes } => (9, 0, 0, 0, bytes),
            Kind::Shared { alignment, packed } => (11 + u8::from(packed), alignment, 0, 0, 0),
            Kind::Repeat { alignment, sequence, records, remaining, backlog } => {
                (13, alignment, sequence, records, u64::from(backlog) << 32 | u64::from(remaining))
            }
            Kind::Retain { bytes } => (14, 0, 0, 0, bytes),
            Kind::Retaining { bytes } => (15, 0, 0, 0, bytes),
            Kind::Forget { bodies } => (16, 0, 0, bodies, 0),
        };
        let (len, channel) = (self.len.into(), self.channel.into());
        transmute!(HeaderFields {
            kind,
            pad: self.pad,
            a,
            zero: 0,
            len,
            channel,
            b: b.into(),
            c: c.into(),
            d: d.into()
        })
    }

    /// Reads a header, and refuses a length over its kind's limit.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, Fault> {
        let HeaderFields { kind, pad, a, len, channel, b, c, d, .. } = transmute!(*bytes);
        let (len, channel, b, c, d) = (len.get(), channel.get(), b.get(), c.get(), d.get());
        let (packed, remaining, backlog) = (matches!(kind, 10 | 12), d as u32, (d >> 32) as u32);
        let is_aligned =
            is_alignment(a.into()) && len > 0 && (packed || kind == 13 || len.is_multiple_of(a.into()));
        let (kind, limit_bytes) = match kind {
            1 | 10..=13 if !is_aligned => return Err("a data frame is empty or misaligned"),
            1 | 10 => (
                Kind::Data { alignment: a, sequence: b, records: c, remaining, backlog, packed },
                limits::FRAME_BYTES,
            ),
            2 => (Kind::Event { tag: a, sequence: b, value: d }, limits::EVENT_BODY_BYTES),
            3 => (Kind::Announce { position: d, flags: a }, limits::EVENT_BODY_BYTES),
            4 => (Kind::Backlog { backlog: c }, 0),
            5 => (Kind::Credit { limit: d, scarce: a != 0, window: (c != u32::MAX).then_some(c) }, 0),
            6 => (Kind::Message, limits::MESSAGE_BYTES),
            7 => (Kind::Heartbeat, 0),
            8 => (Kind::Goodbye, limits::REASON_BYTES),
            9 => (Kind::Refund { bytes: d }, 0),
            11 | 12 => (Kind::Shared { alignment: a, packed }, limits::FRAME_BYTES),
            13 => (Kind::Repeat { alignment: a, sequence: b, records: c, remaining, backlog }, Repeat::BYTES),
            14 => (Kind::Retain { bytes: d }, 0),
            15 => (Kind::Retaining { bytes: d }, 0),
            16 => (Kind::Forget { bodies: c }, 0),
            _ => return Err("a frame is of an unknown kind"),
        };
        if len as usize > limit_bytes || pad >= 64 {
            return Err("a frame is over its size limit");
        }
        Ok(Self { kind, channel, pad, len })
    }
}
