//! The format of a channel's bytes: how records are framed, and the tags of its events.
//!
//! ```text
//! | length: u32 | pad | payload | timestamp: i64, if bit 31 of the length is set | pad |
//! ^ a multiple of the alignment ^ and so is this                                      ^ and this
//! ```
//!
//! Integers are little-endian. Writers make the padding zero, and readers ignore it.

use tidegate_shm::{EventRoom, RawEvent};

/// Set in a record's length when a timestamp follows the payload.
pub const HAS_TIMESTAMP: u32 = 1 << 31;
/// The least alignment of records, which is also the default.
pub const DEFAULT_ALIGNMENT: usize = 4;
/// The size of a timestamp.
pub const TIMESTAMP_BYTES: usize = 8;
/// The most that framing adds to a payload.
pub const MAX_OVERHEAD_BYTES: usize = 64 + TIMESTAMP_BYTES + 63;

/// The tags of events, in a ring and on the wire alike.
pub mod tag {
    /// The channel is finished.
    pub const END: u8 = 1;
    /// The producer failed. Body: its reason. Value: 0 or [`OVERTAKEN`](super::OVERTAKEN).
    pub const FAIL: u8 = 2;
    /// The spanning record in progress will not be completed.
    pub const ABANDON: u8 = 3;
    /// Body: id `u64`, timestamp `i64`, payload. Value: its [flags](super::barrier_flags). Also
    /// announced out of band.
    pub const BARRIER: u8 = 4;
    /// Value: the checkpoint's id. Also announced out of band.
    pub const CANCEL: u8 = 5;
    /// Value: the timestamp.
    pub const WATERMARK: u8 = 6;
    /// The producer is idle.
    pub const IDLE: u8 = 7;
    /// The producer is active again.
    pub const ACTIVE: u8 = 8;
    /// No more records follow.
    pub const END_OF_DATA: u8 = 9;
    /// Body: the user's payload.
    pub const USER: u8 = 10;

    /// The consumer may ask for the channel again: the writer has lapped it, or its store moves it.
    pub const LAPPED: u8 = 15;
    /// Only from a channel's reader to its gate. Value: the records that a subscriber has missed.
    pub const GAP: u8 = 16;

    /// Whether nothing may follow an event with this tag.
    pub fn is_last(tag: u8) -> bool {
        tag == END || tag == FAIL || tag == LAPPED
    }

    /// Whether this is the tag of an event that the application sent, which a position counts.
    #[inline]
    pub fn is_applications(tag: u8) -> bool {
        (BARRIER..=USER).contains(&tag)
    }
}

/// An event for a ring, with the part of the reserve that its kind may use.
pub fn raw_event(tag: u8, value: u64, body: &[u8]) -> RawEvent<'_> {
    let room = match tag {
        _ if tag::is_last(tag) => EventRoom::Last,
        tag::ABANDON => EventRoom::AfterData,
        tag::BARRIER | tag::CANCEL | tag::END_OF_DATA => EventRoom::Reserved,
        _ => EventRoom::Ordinary,
    };
    RawEvent { tag, value, body, room }
}

/// The checkpoint's id in the body of a barrier.
pub(crate) fn barrier_id(body: &[u8]) -> Option<u64> {
    body.first_chunk().copied().map(u64::from_le_bytes)
}

/// What keeps a barrier from overtaking records. A reader ignores the bits that it does not know.
pub mod barrier_flags {
    /// The producer asks for an aligned checkpoint.
    pub const ALIGNED: u8 = 1;
    /// It follows the channel's end of data. Only an announcement needs to say so.
    pub const AFTER_END_OF_DATA: u8 = 2;
    /// The announcement is of a cancel marker, and its body is the checkpoint's id.
    pub const CANCEL: u8 = 4;

    /// The value of a barrier's event. In a ring, the lower half of that holds the body's offset.
    pub fn to_value(flags: u8) -> u64 {
        u64::from(flags) << 32
    }

    /// Undoes [`to_value`].
    pub fn from_value(value: u64) -> u8 {
        (value >> 32) as u8
    }
}

/// The value of a failure's event when the producer is well, and has freed what the consumer was to read next.
/// In a ring, the lower half of a value holds the body's offset.
pub const OVERTAKEN: u64 = 1 << 32;

/// Whether records can have this alignment.
#[inline]
pub fn is_alignment(bytes: usize) -> bool {
    bytes.is_power_of_two() && (DEFAULT_ALIGNMENT..=64).contains(&bytes)
}

/// The framed size of `body_bytes` of payload and timestamp. The header takes `alignment` bytes.
#[inline(always)]
pub const fn stride(body_bytes: usize, alignment: usize) -> usize {
    (body_bytes + 2 * alignment - 1) & alignment.wrapping_neg()
}

/// One record at the front of some framed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framed<'a> {
    /// Its payload.
    pub payload: &'a [u8],
    /// Its timestamp.
    pub timestamp: Option<i64>,
    /// What follows it.
    pub rest: &'a [u8],
}

/// Walks over framed records.
///
/// It remembers the last header. While records keep their size, the processor predicts where the
/// next one starts, and need not wait for each header before it loads the one after.
#[derive(Clone, Copy, Debug)]
pub struct Splitter {
    alignment: usize,
    header: u32,
    stride: usize,
}

impl Splitter {
    /// For records of this alignment.
    #[inline(always)]
    pub fn new(alignment: usize) -> Self {
        Self { alignment, header: 0, stride: alignment }
    }

    /// Splits off the first record. `None` if `bytes` is empty or does not hold a whole one.
    #[inline(always)]
    pub fn split<'a>(&mut self, bytes: &'a [u8]) -> Option<Framed<'a>> {
        let header = u32::from_le_bytes(*bytes.first_chunk()?);
        let (len, stamped) = ((header & !HAS_TIMESTAMP) as usize, header & HAS_TIMESTAMP != 0);
        if header != self.header {
            // Keeps this a branch, which a conditional move would not be.
            std::hint::cold_path();
            self.header = header;
            self.stride = stride(len + usize::from(stamped) * TIMESTAMP_BYTES, self.alignment);
        }
        let (record, rest) = bytes.split_at_checked(self.stride)?;
        let (payload, trailer) = record.get(self.alignment..)?.split_at_checked(len)?;
        let timestamp = trailer.first_chunk().filter(|_| stamped).map(|bytes| i64::from_le_bytes(*bytes));
        Some(Framed { payload, timestamp, rest })
    }
}

/// [`Splitter::split`] for one record.
#[inline]
pub fn split(bytes: &[u8], alignment: usize) -> Option<Framed<'_>> {
    Splitter::new(alignment).split(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_splits_off_with_its_timestamp_and_padding() {
        let bytes =
            [&(3 | HAS_TIMESTAMP).to_le_bytes()[..], b"abc", &(-5i64).to_le_bytes(), b"?next"].concat();
        assert_eq!(split(&bytes, 4), Some(Framed { payload: b"abc", timestamp: Some(-5), rest: b"next" }));
        assert_eq!(split(&bytes[..15], 4), None);
    }

    #[test]
    fn a_payload_starts_at_its_alignment() {
        let mut bytes = vec![7; 128];
        bytes[..4].copy_from_slice(&1u32.to_le_bytes());
        let record = split(&bytes, 64).unwrap();
        assert_eq!((record.payload.as_ptr(), record.rest.len()), (bytes[64..].as_ptr(), 0));
    }
}
