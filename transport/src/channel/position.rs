//! Where in a stored channel a consumer starts.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorExt, ErrorKind, Result};

/// The last millisecond of the year 9999. No later time has a text.
const LAST_TIME_MS: u64 = 253_402_300_799_999;

/// A place in a channel of a stored partition.
///
/// Its text, which is also its serde form, is stable: `start`, `oldest`, `latest`, `record:N`, `barrier:ID`,
/// `time:2026-12-31T09:00:00Z`, or for a position that a gate reported, `RECORDS+EVENTS@LOG`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub(crate) PositionKind);

/// A [`Position`] as control messages carry it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PositionKind {
    /// Before everything that was ever written.
    #[default]
    Start,
    /// Before the first whole record or event that is still kept.
    Oldest,
    /// Just after this many records.
    AfterRecords(u64),
    /// Just after the barrier with this id.
    AfterBarrier(u64),
    /// A point that a consumer has been at.
    Exact(ExactPosition),
    /// After all that has been written when the channel opens.
    Latest,
    /// Before all that was written at or after this time, in milliseconds since 1970.
    Time(u64),
}

/// A point in one log, by what comes before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExactPosition {
    /// Stands for the log, the subpartition, and the writer that the log had when the consumer read it.
    pub log: u64,
    /// Whole records.
    pub records: u64,
    /// The application's events.
    pub events: u64,
}

impl ExactPosition {
    /// What `log` is for one subpartition of the log with the id `log_id`.
    pub(crate) fn log_of(log_id: u64, subpartition: usize) -> u64 {
        log_id.wrapping_add(subpartition as u64 + 1)
    }

    /// The same, once `generation` writers have appended to the log.
    pub(crate) fn log_in(log_id: u64, subpartition: usize, generation: u32) -> u64 {
        Self::log_of(log_id, subpartition).wrapping_add(u64::from(generation) << 32)
    }

    /// Undoes [`ExactPosition::log_in`], if it lies in that subpartition. The positions that version 0.1.0
    /// saved hold the log's own id.
    pub(crate) fn generation_in(&self, log_id: u64, subpartition: usize) -> Option<u32> {
        let added = self.log.wrapping_sub(log_id);
        (added == 0 || added as u32 as usize == subpartition + 1).then_some((added >> 32) as u32)
    }

    /// Whether it lies in that subpartition.
    pub(crate) fn is_in(&self, log_id: u64, subpartition: usize) -> bool {
        self.generation_in(log_id, subpartition).is_some()
    }
}

/// `time` in milliseconds since 1970.
pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_millis().min(LAST_TIME_MS.into()) as u64
}

impl Position {
    /// The channel's start. It is gone once anything of the channel has been freed.
    pub const START: Self = Self(PositionKind::Start);
    /// The oldest record or event that is still kept.
    pub const OLDEST: Self = Self(PositionKind::Oldest);
    /// After all that has been written when the channel opens.
    pub const LATEST: Self = Self(PositionKind::Latest);

    /// Just after the channel's first `count` records. It is gone as soon as an event that may have followed
    /// the last of them has been freed.
    pub const fn after_records(count: u64) -> Self {
        Self(PositionKind::AfterRecords(count))
    }

    /// Just after the barrier of checkpoint `id`.
    pub const fn after_barrier(id: u64) -> Self {
        Self(PositionKind::AfterBarrier(id))
    }

    /// Before all that was written at or after `time`, by the writer's clock. Times are kept for batches, so
    /// the channel may begin with records that are up to 100 ms older. In files of version 0.1.0 it begins at
    /// the start of a file.
    pub fn at_time(time: SystemTime) -> Self {
        Self(PositionKind::Time(unix_ms(time)))
    }

    /// How many records come before it, if the position alone says so.
    pub const fn records(&self) -> Option<u64> {
        match self.0 {
            PositionKind::Start => Some(0),
            PositionKind::AfterRecords(records) | PositionKind::Exact(ExactPosition { records, .. }) => {
                Some(records)
            }
            _ => None,
        }
    }
}

impl PositionKind {
    /// The public form.
    pub fn position(self) -> Position {
        Position(self)
    }

    /// The error for a consumer that cannot start here.
    pub(crate) fn refused(self, cause: &str) -> Error {
        Error::new(
            ErrorKind::NoSuchPosition,
            format!("cannot read from position {}: {cause}", self.position()),
        )
    }

    /// Whether a partition that is not stored can be opened here too.
    pub(crate) fn is_beginning(self) -> bool {
        matches!(self, Self::Start | Self::Oldest | Self::AfterRecords(0))
    }
}

impl From<Position> for PositionKind {
    fn from(position: Position) -> Self {
        position.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            PositionKind::Start => f.write_str("start"),
            PositionKind::Oldest => f.write_str("oldest"),
            PositionKind::Latest => f.write_str("latest"),
            PositionKind::Time(ms) => {
                let time = SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(LAST_TIME_MS));
                let format = if ms % 1000 == 0 {
                    humantime::format_rfc3339_seconds
                } else {
                    humantime::format_rfc3339_millis
                };
                write!(f, "time:{}", format(time))
            }
            PositionKind::AfterRecords(count) => write!(f, "record:{count}"),
            PositionKind::AfterBarrier(id) => write!(f, "barrier:{id}"),
            PositionKind::Exact(ExactPosition { log, records, events }) => {
                write!(f, "{records}+{events}@{log:016x}")
            }
        }
    }
}

impl FromStr for Position {
    type Err = Error;

    /// White space at either end and a byte-order mark are left out, as the text may come from a file.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let exact = || {
            let (counts, log) = text.split_once('@').filter(|(_, log)| log.len() == 16)?;
            let (records, events) = counts.split_once('+')?;
            let log = u64::from_str_radix(log, 16).ok()?;
            Some(PositionKind::Exact(ExactPosition {
                log,
                records: records.parse().ok()?,
                events: events.parse().ok()?,
            }))
        };
        let place = match text.split_once(':') {
            Some(("record", count)) => count.parse().ok().map(PositionKind::AfterRecords),
            Some(("barrier", id)) => id.parse().ok().map(PositionKind::AfterBarrier),
            Some(("time", time)) => humantime::parse_rfc3339(time).ok().map(|time| Self::at_time(time).0),
            _ if text == "start" => Some(PositionKind::Start),
            _ if text == "oldest" => Some(PositionKind::Oldest),
            _ if text == "latest" => Some(PositionKind::Latest),
            _ => exact(),
        };
        place.map(Self).ok_or_else(|| {
            let (text, forms) = (
                &text[..text.floor_char_boundary(80)],
                "start, oldest, latest, record:N, barrier:ID, time:2026-12-31T09:00:00Z",
            );
            Error::invalid(format!("\"{text}\" is not a position; use {forms} or one that a gate reported"))
        })
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_text_is_stable_and_survives_an_editor() {
        let exact = Position(PositionKind::Exact(ExactPosition { log: 0xab, records: 7, events: 2 }));
        for (position, text) in [
            (Position::START, "start"),
            (Position::OLDEST, "oldest"),
            (Position::LATEST, "latest"),
            (Position::after_records(5), "record:5"),
            (Position::after_barrier(u64::MAX), "barrier:18446744073709551615"),
            (Position(PositionKind::Time(1_798_707_600_000)), "time:2026-12-31T09:00:00Z"),
            (Position(PositionKind::Time(LAST_TIME_MS)), "time:9999-12-31T23:59:59.999Z"),
            (exact, "7+2@00000000000000ab"),
        ] {
            assert_eq!(position.to_string(), text);
            assert_eq!(format!("\u{feff}{text}\r\n\n").parse::<Position>().unwrap(), position);
        }
        for text in
            ["", "7", "time:09:00", "record:", "record:-1", "7+2@00000000000000a", "7@00000000000000ab"]
        {
            assert!(text.parse::<Position>().unwrap_err().to_string().contains("not a position"));
        }
    }
}
