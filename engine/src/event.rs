//! What travels in order with the records, and its encoding for the transport.

use std::borrow::Cow;

use bytes::Bytes;
use tidegate_shm::RawEvent;
use tidegate_transport::record::{barrier_flags, raw_event, tag};
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, limits};

/// Travels in order with a channel's records.
///
/// With the feature `serde` it can be stored, for example with the output that a stage has queued.
// Stored events identify a variant by its position, so a new one goes last.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Event {
    /// A checkpoint's barrier. It needs no buffer and no credit.
    Barrier(Barrier),
    /// The checkpoint with this id is given up. It needs no buffer and no credit, and an input that
    /// has paused the channel at a barrier still learns of it.
    CancelCheckpoint(u64),
    /// No record with an earlier timestamp follows.
    Watermark(i64),
    /// The producer has nothing to say for now, and must not hold watermarks back.
    Idle,
    /// The producer is no longer idle.
    Active,
    /// No more records follow, but barriers may, for a final checkpoint.
    EndOfData,
    /// The application's own event, of at most 16 KiB.
    User(Bytes),
    /// The channel is finished. [`Partition::finish`](crate::Partition::finish) sends it.
    End,
    /// A subscriber that [skips](crate::WhenBehind::Skip) has missed this many records here, and any events
    /// among them. Only a gate makes it.
    Gap(u64),
}

/// Divides a stream into what belongs to a checkpoint and what follows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Barrier {
    id: u64,
    timestamp: i64,
    payload: Bytes,
    #[cfg_attr(feature = "serde", serde(default))]
    aligned: bool,
}

impl Barrier {
    /// The barrier of checkpoint `id`. Ids must rise. The timestamp is the application's own.
    pub fn new(id: u64, timestamp: i64) -> Self {
        Self { id, timestamp, payload: Bytes::new(), aligned: false }
    }

    /// Attaches up to 16 KiB for the consumers, such as where to store the checkpoint.
    #[must_use]
    pub fn with_payload(self, payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), ..self }
    }

    /// Asks every input to align this checkpoint, whatever its mode, as for a savepoint. It then
    /// overtakes nothing, so its states hold no records and fit any number of consumers.
    #[must_use]
    pub fn aligned(self) -> Self {
        Self { aligned: true, ..self }
    }

    /// The checkpoint's id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The checkpoint's timestamp.
    pub fn timestamp(&self) -> i64 {
        self.timestamp
    }

    /// What the producer attached.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Whether it asks to be [`aligned`](Self::aligned).
    pub fn is_aligned(&self) -> bool {
        self.aligned
    }

    fn decode(body: &[u8], flags: u8) -> Result<Self, &'static str> {
        let ([id, timestamp], payload) =
            (body.as_chunks().0.first_chunk().ok_or("a barrier is cut short")?, &body[16..]);
        Ok(Self {
            id: u64::from_le_bytes(*id),
            timestamp: i64::from_le_bytes(*timestamp),
            payload: Bytes::copy_from_slice(payload),
            aligned: flags & barrier_flags::ALIGNED != 0,
        })
    }
}

pub(crate) fn check_payload(payload: &[u8]) -> Result<()> {
    if payload.len() <= limits::EVENT_BYTES {
        return Ok(());
    }
    let message =
        format!("an event's payload of {} bytes is over the limit of {}", payload.len(), limits::EVENT_BYTES);
    Err(Error::new(ErrorKind::RecordTooLarge, message))
}

pub(crate) struct Encoded<'a> {
    tag: u8,
    value: u64,
    body: Cow<'a, [u8]>,
}

impl Encoded<'_> {
    pub(crate) fn raw(&self) -> RawEvent<'_> {
        raw_event(self.tag, self.value, &self.body)
    }
}

impl Event {
    pub(crate) fn encode(&self) -> Result<Encoded<'_>> {
        let plain = |tag, value| Encoded { tag, value, body: Cow::Borrowed(&[]) };
        Ok(match self {
            Self::Barrier(Barrier { id, timestamp, payload, aligned }) => {
                check_payload(payload)?;
                let body = [&id.to_le_bytes()[..], &timestamp.to_le_bytes(), payload].concat();
                let value = barrier_flags::to_value(if *aligned { barrier_flags::ALIGNED } else { 0 });
                Encoded { tag: tag::BARRIER, value, body: body.into() }
            }
            Self::User(payload) => {
                check_payload(payload)?;
                Encoded { tag: tag::USER, value: 0, body: payload[..].into() }
            }
            Self::CancelCheckpoint(id) => plain(tag::CANCEL, *id),
            Self::Watermark(timestamp) => plain(tag::WATERMARK, timestamp.cast_unsigned()),
            Self::Idle => plain(tag::IDLE, 0),
            Self::Active => plain(tag::ACTIVE, 0),
            Self::EndOfData => plain(tag::END_OF_DATA, 0),
            Self::End => return Err(Error::invalid("the end is sent by `finish`, not as an event")),
            Self::Gap(_) => return Err(Error::invalid("a gap is reported by a gate, and cannot be sent")),
        })
    }

    /// The barrier or the cancel marker that an announcement stands for.
    pub(crate) fn announced(body: &[u8], flags: u8) -> Result<Self, &'static str> {
        if flags & barrier_flags::CANCEL == 0 {
            return Barrier::decode(body, flags).map(Self::Barrier);
        }
        let id = body.first_chunk().ok_or("a cancel marker is cut short")?;
        Ok(Self::CancelCheckpoint(u64::from_le_bytes(*id)))
    }

    pub(crate) fn decode(tag: u8, value: u64, body: &[u8]) -> Result<Self, &'static str> {
        Ok(match tag {
            _ if body.len() > limits::EVENT_BODY_BYTES => return Err("an event is over its size limit"),
            tag::BARRIER => Self::Barrier(Barrier::decode(body, barrier_flags::from_value(value))?),
            tag::USER => Self::User(Bytes::copy_from_slice(body)),
            tag::CANCEL => Self::CancelCheckpoint(value),
            tag::WATERMARK => Self::Watermark(value.cast_signed()),
            tag::IDLE => Self::Idle,
            tag::ACTIVE => Self::Active,
            tag::END_OF_DATA => Self::EndOfData,
            tag::END => Self::End,
            tag::GAP => Self::Gap(value),
            _ => return Err("an event is of an unknown kind"),
        })
    }
}
