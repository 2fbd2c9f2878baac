//! Points in a stored subpartition, and cutting its chunks between them.

use tidegate_shm::{Chunk, DATA};

use crate::proto::Fault;
use crate::record::{self, tag};

/// How far `chunk` moves [`Mark::offset`].
pub(super) fn span(chunk: Chunk) -> u64 {
    chunk.len as u64 + u64::from(chunk.tag != DATA)
}

/// A point in a subpartition, by what comes before it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mark {
    /// The bytes of all bodies, and one more for each event. So no two points share an offset.
    pub(super) offset: u64,
    pub(super) records: u64,
    /// The application's events, which leaves out abandoned records and the ending.
    pub(super) events: u64,
    /// The highest barrier id.
    pub(super) barrier: Option<u64>,
    /// The bytes still to come of a record that the point lies in.
    pub(super) remaining: u32,
    /// The tag of the last event, if the subpartition has ended.
    pub(super) ending: Option<u8>,
    /// No event of the application has come since the last record. Version 1 of the files never says so.
    pub(super) follows_record: bool,
}

impl PartialEq for Mark {
    fn eq(&self, other: &Self) -> bool {
        let fields =
            |mark: &Self| (mark.offset, mark.records, mark.events, mark.barrier, mark.remaining, mark.ending);
        fields(self) == fields(other)
    }
}

impl Mark {
    /// Moves past a chunk. The sums saturate, as a file may be forged.
    #[inline]
    pub(super) fn pass(&mut self, head: Chunk, body: &[u8]) {
        self.offset = self.offset.saturating_add(span(head));
        self.records = self.records.saturating_add(head.records.into());
        self.remaining = if head.tag == DATA { head.value as u32 } else { 0 };
        if tag::is_last(head.tag) {
            self.ending = Some(head.tag);
        }
        self.events = self.events.saturating_add(tag::is_applications(head.tag).into());
        self.follows_record = head.records > 0 || self.follows_record && !tag::is_applications(head.tag);
        if head.tag == tag::BARRIER {
            self.barrier = self.barrier.max(record::barrier_id(body));
        }
    }

    /// Whether `head`, which starts here, is data and all of whole records.
    pub(super) fn has_whole_records(&self, head: Chunk) -> bool {
        head.tag == DATA && head.value == 0 && self.remaining == 0
    }
}

/// A chunk, or what is left of one.
#[derive(Clone, Copy)]
pub(super) struct ChunkRest<'a> {
    pub(super) head: Chunk,
    pub(super) body: &'a [u8],
    pub(super) alignment: usize,
}

impl ChunkRest<'_> {
    /// What is left after `at`, of a chunk that starts at `start`. `at` must lie in the chunk.
    #[inline]
    pub(super) fn after(self, start: &Mark, at: &Mark) -> Result<Self, Fault> {
        let skipped = at.offset.wrapping_sub(start.offset) as usize;
        if skipped == 0 {
            return Ok(self);
        }
        let records = u64::from(self.head.records).checked_sub(at.records.wrapping_sub(start.records));
        match (self.body.get(skipped..), records) {
            (Some(body), Some(records))
                if self.head.tag == DATA && skipped.is_multiple_of(self.alignment) =>
            {
                Ok(Self {
                    head: Chunk { len: body.len(), records: records as u32, ..self.head },
                    body,
                    ..self
                })
            }
            _ => Err("its chunks do not follow each other"),
        }
    }

    /// The largest front of it that has at most `most_bytes` and `most_records`, when it starts at `at`.
    /// Only a record that is too large alone is cut. `most_bytes` must be a multiple of the alignment.
    #[inline]
    pub(super) fn front(&self, at: &Mark, most_bytes: usize, most_records: u64) -> Result<Chunk, Fault> {
        let head = self.head;
        let record_bytes = match at.remaining {
            _ if head.tag != DATA => return Ok(head),
            0 if head.value > 0 => head.len + head.value as usize,
            0 if head.len <= most_bytes && u64::from(head.records) <= most_records => return Ok(head),
            0 => {
                let (mut len, mut records) = (0, 0);
                loop {
                    let record = record::split(&self.body[len..], self.alignment);
                    let end = head.len - record.ok_or("a record overruns its chunk")?.rest.len();
                    if records == 0 && end > most_bytes {
                        break end;
                    }
                    if end > most_bytes || u64::from(records) == most_records {
                        return Ok(Chunk { len, records, ..head });
                    }
                    (len, records) = (end, records + 1);
                }
            }
            remaining => remaining as usize,
        };
        let len = record_bytes.min(head.len).min(most_bytes);
        Ok(Chunk {
            tag: DATA,
            len,
            records: (len == record_bytes).into(),
            value: (record_bytes - len) as u64,
        })
    }
}
