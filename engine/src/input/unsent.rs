//! What a [`Stage`](crate::Stage) has accepted for an output that had no room. A barrier that
//! overtakes it makes it part of the checkpoint's state.
//!
//! Records lie end to end in blocks, each with its own destination:
//!
//! ```text
//! | subpartition: u32, or all ones for all | length: u32 | timestamp: i64, if bit 31 of the length is set | payload |
//! ```

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::{Event, Record};

const TIMESTAMPED: u32 = 1 << 31;

/// One subpartition, or with `None` all of them.
pub(crate) type Recipient = Option<usize>;

pub(super) fn encode_recipient(to: Recipient) -> u32 {
    to.map_or(u32::MAX, |subpartition| subpartition as u32)
}

pub(super) fn decode_recipient(word: u32) -> Recipient {
    (word != u32::MAX).then_some(word as usize)
}

/// Writes a record's length, timestamp and payload, as both a block and a stored run hold them.
pub(super) fn put_record(out: &mut impl BufMut, record: &Record<'_>) {
    out.put_u32_le(record.len() as u32 | record.timestamp().map_or(0, |_| TIMESTAMPED));
    record.timestamp().into_iter().for_each(|timestamp| out.put_i64_le(timestamp));
    record.parts().for_each(|part| out.put_slice(part));
}

/// Undoes [`put_record`], and returns the timestamp and the payload.
pub(super) fn get_record<'a>(bytes: &mut &'a [u8]) -> Result<(Option<i64>, &'a [u8]), TryGetError> {
    let header = bytes.try_get_u32_le()?;
    let timestamp = (header & TIMESTAMPED != 0).then(|| bytes.try_get_i64_le()).transpose()?;
    Ok((timestamp, take(bytes, (header & !TIMESTAMPED) as usize)?))
}

pub(super) fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], TryGetError> {
    let available = bytes.len();
    bytes.split_off(..len).ok_or(TryGetError { requested: len, available })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Unsent {
    /// One or more whole records.
    Records(Bytes),
    Event(Recipient, Event),
}

impl Unsent {
    /// The memory that it takes.
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Records(bytes) | Self::Event(_, Event::User(bytes)) => bytes.len(),
                Self::Event(_, Event::Barrier(barrier)) => barrier.payload().len(),
                Self::Event(..) => 0,
            }
    }

    pub fn records(&self) -> impl Iterator<Item = UnsentRecord<'_>> {
        let mut block = if let Self::Records(block) = self { &block[..] } else { &[] };
        std::iter::from_fn(move || UnsentRecord::split_off(&mut block))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct UnsentRecord<'a> {
    pub to: Recipient,
    pub timestamp: Option<i64>,
    pub payload: &'a [u8],
}

impl<'a> UnsentRecord<'a> {
    /// Adds `record` to a block.
    pub fn append(block: &mut impl BufMut, to: Recipient, record: &Record<'_>) {
        block.put_u32_le(encode_recipient(to));
        put_record(block, record);
    }

    /// Takes a block's first record. `None` if it holds no whole one.
    pub fn split_off(block: &mut &'a [u8]) -> Option<Self> {
        let to = decode_recipient(block.try_get_u32_le().ok()?);
        get_record(block).ok().map(|(timestamp, payload)| Self { to, timestamp, payload })
    }

    pub fn record(&self) -> Record<'a> {
        Record::new(self.payload).with_optional_timestamp(self.timestamp)
    }
}

/// One output's part of a state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SavedOutput {
    /// How many its partition had. It is 0 in a redistributed state, which names no number.
    pub subpartitions: usize,
    /// Oldest first. Never a barrier, a cancel marker or an end.
    pub entries: Vec<Unsent>,
}

impl SavedOutput {
    /// Why these entries cannot go to a partition of `subpartitions`, if they cannot.
    pub fn misfit(&self, subpartitions: usize) -> Option<String> {
        if ![0, subpartitions].contains(&self.subpartitions) {
            return Some(format!("had {} subpartitions, and now has {subpartitions}", self.subpartitions));
        }
        let highest = |entry: &Unsent| match entry {
            Unsent::Event(to, _) => *to,
            records => records.records().filter_map(|record| record.to).max(),
        };
        let missing = self.entries.iter().filter_map(highest).find(|&to| to >= subpartitions)?;
        Some(format!("has no subpartition {missing}"))
    }
}
