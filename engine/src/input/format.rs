//! The stored form of an [`InputState`]. `docs/state-format.md` specifies it.
//!
//! ```text
//! state    | "TGINPUT\0" | version: u32 | checkpoint: u64 | watermark: i64 | consumers: u32 |
//!          | channels: u32 | channel... | outputs, from version 2 |
//!          | origin, from version 3 | CRC-32 of all before: u32 |
//! channel  | subpartition: u32 | watermark: i64 | flags: u8 | entries: u64 | entry... |
//! entry    | kind: u8 | by kind: a run, a watermark: i64, a length: u32 and a payload, or nothing |
//! run      | alignment: u8 | records: u32 | record... |
//! record   | length: u32 | timestamp: i64, if bit 31 of the length is set | payload |
//! outputs  | dealt: u8 | count: u32 | output... |
//! output   | subpartitions: u32 | entries: u64 | unsent... |
//! origin   | id: u64 | key groups: u32 | a feed for each channel | logs: u32 | a channel and its feed... |
//! feed     | flags: u8 | length: u32 | partition's name | length: u32 | position, as text |
//! unsent   | kind 0, a length: u64 and a block of records, or another entry and its subpartition: u32 |
//! ```
//!
//! It does not depend on how channels frame records, so that can change under stored states.

use std::num::NonZeroU64;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use tidegate_transport::record::is_alignment;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Position, Result};

use super::saved_channel::{Feed, InFlight, LogPosition, SavedChannel};
use super::state::{Dealt, InputState};
use super::time::ChannelTime;
use super::unsent::{
    SavedOutput, Unsent, UnsentRecord, decode_recipient, encode_recipient, get_record, put_record, take,
};
use crate::gate::{SavedRun, aligned_copy};
use crate::{Event, Record};

const MAGIC: &[u8; 8] = b"TGINPUT\0";
/// The version that is written. Every earlier one is read.
const VERSION: u32 = 3;

const FLAG_IDLE: u8 = 1;
const FLAG_DATA_ENDED: u8 = 2;

const FLAG_FINISHED: u8 = 1;
const FLAG_BEHIND: u8 = 2;
const FLAG_REPEATS: u8 = 4;

const RUN: u8 = 0;
const WATERMARK: u8 = 1;
const IDLE: u8 = 2;
const ACTIVE: u8 = 3;
const END_OF_DATA: u8 = 4;
const USER: u8 = 5;

#[derive(Debug, thiserror::Error)]
enum Unreadable {
    #[error("it does not start as an input's state does")]
    Foreign,
    #[error("it has format version {0}, and this release reads up to version {VERSION}")]
    Version(u32),
    #[error("it is damaged or cut short: its checksum does not match")]
    Checksum,
    #[error("it is cut short")]
    Cut(#[from] TryGetError),
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
}

impl InputState {
    /// Its versioned, checksummed form, which every later release can read.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.size_bytes() + 128 * (1 + self.channels.len()));
        out.put_slice(MAGIC);
        out.put_u32_le(VERSION);
        out.put_u64_le(self.checkpoint_id);
        out.put_i64_le(self.watermark);
        out.put_u32_le(self.consumers.unwrap_or(0) as u32);
        out.put_u32_le(self.channels.len() as u32);
        self.channels.iter().for_each(|channel| put_channel(&mut out, channel));
        let (dealt, logs) = match &self.dealt {
            Dealt::Not => (0, &[][..]),
            Dealt::ByRecord { logs } => (1, &logs[..]),
            Dealt::ByChannel => (2, &[][..]),
        };
        out.put_u8(dealt);
        out.put_u32_le(self.outputs.len() as u32);
        self.outputs.iter().for_each(|output| put_output(&mut out, output));
        out.put_u64_le(self.id.map_or(0, NonZeroU64::get));
        out.put_u32_le(self.key_groups.unwrap_or(0) as u32);
        self.channels.iter().for_each(|channel| put_feed(&mut out, &channel.feed));
        out.put_u32_le(logs.len() as u32);
        for log in logs {
            put_channel(&mut out, log);
            put_feed(&mut out, &log.feed);
        }
        out.put_u32_le(crc32fast::hash(&out));
        out
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Anything damaged, cut short or of a later
    /// version is refused with [`InvalidState`](ErrorKind::InvalidState).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        unwrap_body(bytes).and_then(|(version, body)| get_state(version, body)).map_err(|fault| {
            Error::new(ErrorKind::InvalidState, format!("cannot read the stored state: {fault}"))
        })
    }
}

fn put_channel(out: &mut Vec<u8>, SavedChannel { feed, time, data_ended, in_flight }: &SavedChannel) {
    out.put_u32_le(feed.subpartition as u32);
    out.put_i64_le(time.watermark);
    out.put_u8(u8::from(time.idle) * FLAG_IDLE + u8::from(*data_ended) * FLAG_DATA_ENDED);
    out.put_u64_le(in_flight.len() as u64);
    in_flight.iter().for_each(|entry| put_entry(out, entry));
}

fn put_feed(out: &mut Vec<u8>, feed: &Feed) {
    out.put_u8(
        u8::from(feed.finished) * FLAG_FINISHED
            + u8::from(feed.is_behind()) * FLAG_BEHIND
            + u8::from(feed.repeats) * FLAG_REPEATS,
    );
    for text in [&*feed.partition, &feed.log.map(|log| log.position.to_string()).unwrap_or_default()] {
        out.put_u32_le(text.len() as u32);
        out.put_slice(text.as_bytes());
    }
}

fn put_entry(out: &mut Vec<u8>, entry: &InFlight) {
    match entry {
        InFlight::Records(run) => {
            out.put_slice(&[RUN, run.alignment as u8]);
            out.put_u32_le(run.records);
            for (timestamp, payload) in run.iter() {
                put_record(out, &Record::new(payload).with_optional_timestamp(timestamp));
            }
        }
        InFlight::Event(event) => put_event(out, event),
    }
}

fn put_event(out: &mut Vec<u8>, event: &Event) {
    match event {
        Event::Watermark(watermark) => {
            out.put_u8(WATERMARK);
            out.put_i64_le(*watermark);
        }
        Event::Idle => out.put_u8(IDLE),
        Event::Active => out.put_u8(ACTIVE),
        Event::EndOfData => out.put_u8(END_OF_DATA),
        Event::User(payload) => {
            out.put_u8(USER);
            out.put_u32_le(payload.len() as u32);
            out.put_slice(payload);
        }
        event => unreachable!("a state holds no {event:?}"),
    }
}

fn put_output(out: &mut Vec<u8>, output: &SavedOutput) {
    out.put_u32_le(output.subpartitions as u32);
    out.put_u64_le(output.entries.len() as u64);
    for entry in &output.entries {
        match entry {
            Unsent::Records(block) => {
                out.put_u8(RUN);
                out.put_u64_le(block.len() as u64);
                out.put_slice(block);
            }
            Unsent::Event(to, event) => {
                put_event(out, event);
                out.put_u32_le(encode_recipient(*to));
            }
        }
    }
}

/// Checks the envelope. Returns the version, and what lies between that and the checksum.
fn unwrap_body(bytes: &[u8]) -> Result<(u32, &[u8]), Unreadable> {
    let mut rest = bytes;
    if take(&mut rest, MAGIC.len())? != MAGIC {
        return Err(Unreadable::Foreign);
    }
    let version = rest.try_get_u32_le()?;
    if !(1..=VERSION).contains(&version) {
        return Err(Unreadable::Version(version));
    }
    let (body, checksum) = rest.split_last_chunk().ok_or(Unreadable::Checksum)?;
    if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]) != u32::from_le_bytes(*checksum) {
        return Err(Unreadable::Checksum);
    }
    Ok((version, body))
}

/// A count from the file never sizes an allocation, so a false one cannot exhaust memory.
fn get_state(version: u32, mut body: &[u8]) -> Result<InputState, Unreadable> {
    let (checkpoint_id, watermark) = (body.try_get_u64_le()?, body.try_get_i64_le()?);
    let consumers = Some(body.try_get_u32_le()? as usize).filter(|&count| count > 0);
    let channels = (0..body.try_get_u32_le()?).map(|_| get_channel(&mut body)).collect::<Result<_, _>>()?;
    let mut state = InputState { id: None, ..InputState::new(checkpoint_id, watermark, consumers, channels) };
    let (mut dealt, mut logs) = (0, Vec::new());
    if version >= 2 {
        dealt = body.try_get_u8()?;
        let outputs = (0..body.try_get_u32_le()?).map(|_| get_output(&mut body));
        state.set_outputs(outputs.collect::<Result<_, _>>()?);
    }
    if version >= 3 {
        state.id = NonZeroU64::new(body.try_get_u64_le()?);
        state.key_groups = Some(body.try_get_u32_le()? as usize).filter(|&groups| groups > 0);
        state.channels.iter_mut().try_for_each(|channel| get_feed(&mut body, &mut channel.feed))?;
        for _ in 0..body.try_get_u32_le()? {
            let mut log = get_channel(&mut body)?;
            get_feed(&mut body, &mut log.feed)?;
            logs.push(log);
        }
    }
    state.dealt = match (dealt, logs.is_empty()) {
        (0, true) => Dealt::Not,
        (1, _) => Dealt::ByRecord { logs: logs.into() },
        (2, true) if version >= 3 => Dealt::ByChannel,
        _ => return Err(Unreadable::Malformed("it has an unknown flag")),
    };
    if !body.is_empty() {
        return Err(Unreadable::Malformed("bytes follow its last entry"));
    }
    Ok(state)
}

fn get_channel(body: &mut &[u8]) -> Result<SavedChannel, Unreadable> {
    let feed = Feed { subpartition: body.try_get_u32_le()? as usize, ..Feed::default() };
    let (watermark, flags) = (body.try_get_i64_le()?, body.try_get_u8()?);
    if flags & !(FLAG_IDLE | FLAG_DATA_ENDED) != 0 {
        return Err(Unreadable::Malformed("a channel has an unknown flag"));
    }
    let in_flight = (0..body.try_get_u64_le()?).map(|_| get_entry(body)).collect::<Result<_, _>>()?;
    let time = ChannelTime { watermark, idle: flags & FLAG_IDLE != 0 };
    Ok(SavedChannel { feed, time, data_ended: flags & FLAG_DATA_ENDED != 0, in_flight })
}

/// Reads all but the subpartition, which is the channel's.
fn get_feed(body: &mut &[u8], feed: &mut Feed) -> Result<(), Unreadable> {
    let (flags, partition, text) = (body.try_get_u8()?, get_text(body)?, get_text(body)?);
    let position = text.parse().ok().filter(|position: &Position| position.to_string() == text);
    let is_behind = flags & FLAG_BEHIND != 0;
    if flags & !(FLAG_FINISHED | FLAG_BEHIND | FLAG_REPEATS) != 0
        || (position.is_none() && (is_behind || !text.is_empty()))
    {
        return Err(Unreadable::Malformed("a channel has an unknown flag or position"));
    }
    (feed.partition, feed.finished) = (partition.into(), flags & FLAG_FINISHED != 0);
    feed.repeats = flags & FLAG_REPEATS != 0;
    feed.log = position.map(|position| LogPosition { position, is_behind });
    Ok(())
}

fn get_text<'a>(body: &mut &'a [u8]) -> Result<&'a str, Unreadable> {
    let len = body.try_get_u32_le()? as usize;
    str::from_utf8(take(body, len)?).map_err(|_| Unreadable::Malformed("a text is not UTF-8"))
}

fn get_output(body: &mut &[u8]) -> Result<SavedOutput, Unreadable> {
    let subpartitions = body.try_get_u32_le()? as usize;
    let entries = (0..body.try_get_u64_le()?).map(|_| get_unsent(body)).collect::<Result<_, _>>()?;
    Ok(SavedOutput { subpartitions, entries })
}

fn get_unsent(body: &mut &[u8]) -> Result<Unsent, Unreadable> {
    let kind = body.try_get_u8()?;
    if kind != RUN {
        let event = get_event(kind, body)?;
        return Ok(Unsent::Event(decode_recipient(body.try_get_u32_le()?), event));
    }
    let len = body.try_get_u64_le()? as usize;
    let block = take(body, len)?;
    let mut rest = block;
    loop {
        UnsentRecord::split_off(&mut rest)
            .ok_or(Unreadable::Malformed("a block does not hold whole records"))?;
        if rest.is_empty() {
            return Ok(Unsent::Records(Bytes::copy_from_slice(block)));
        }
    }
}

fn get_entry(body: &mut &[u8]) -> Result<InFlight, Unreadable> {
    match body.try_get_u8()? {
        RUN => get_run(body).map(InFlight::Records),
        kind => get_event(kind, body).map(InFlight::Event),
    }
}

fn get_event(kind: u8, body: &mut &[u8]) -> Result<Event, Unreadable> {
    Ok(match kind {
        WATERMARK => Event::Watermark(body.try_get_i64_le()?),
        IDLE => Event::Idle,
        ACTIVE => Event::Active,
        END_OF_DATA => Event::EndOfData,
        USER => {
            let len = body.try_get_u32_le()? as usize;
            Event::User(Bytes::copy_from_slice(take(body, len)?))
        }
        _ => return Err(Unreadable::Malformed("an entry is of an unknown kind")),
    })
}

fn get_run(body: &mut &[u8]) -> Result<SavedRun, Unreadable> {
    let (alignment, records) = (usize::from(body.try_get_u8()?), body.try_get_u32_le()?);
    if !is_alignment(alignment) || records == 0 {
        return Err(Unreadable::Malformed("a run is empty, or has an impossible alignment"));
    }
    let mut framed = Vec::new();
    for _ in 0..records {
        let (timestamp, payload) = get_record(body)?;
        Record::new(payload).with_optional_timestamp(timestamp).append_to(&mut framed, alignment);
    }
    Ok(SavedRun { framed: aligned_copy(&framed, alignment), records, alignment })
}
