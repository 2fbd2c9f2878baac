//! The bytes of a segment file. `docs/stored-format.md` explains them.
//!
//! ```text
//! segment   | header | name | a mark for each subpartition | preface | batch | batch | ...
//! batch     | header | an index entry for each run, by subpartition | run | run | ...
//! run       | chunk header | body | chunk header | body | ...
//!
//! segment header   0 "TGSTORE\0"   8 version: u32   12 checksum: u32   16 log: u64   24 subpartitions: u32
//!                 28 alignment: u8   29 compression: u8   30 length of the name: u16
//! segment mark     0 checksum: u32   4 mark
//! batch header     0 checksum: u32   4 entries: u32   8 length of the batch: u32
//!                 12 milliseconds since the segment's base time: u32
//! preface          0 a batch header with no entries   16 checksum: u32   20 generation: u32
//!                 24 its first segment: u64   32 the first segment that it cuts: u64
//!                 40 the first unsynced segment: u64   48 time of the last batch before: u64   56 base time: u64
//!                 64 the barrier that the generation went on after: u64   72 it named one: u8
//! index entry      0 checksum: u32   4 subpartition: u32   8 start in the batch: u32   12 length: u32
//!                 16 the mark at the run's end
//! chunk header     0 checksum: u32   4 length of the body: u32   8 records: u32   12 tag: u8
//!                 13 packed: u8   16 value: u64
//! mark             0 offset: u64   8 records: u64   16 events: u64   24 barrier: u64   32 remaining: u32
//!                 36 has a barrier: u8   37 ending: u8   38 follows a record: u8
//! ```
//!
//! A segment of version 1 has no preface, and zeros for a batch's time and in byte 38 of a mark.

use bytes::{Buf, BufMut};
use tidegate_shm::{Chunk, DATA};

use super::mark::Mark;
use crate::proto::Fault;
use crate::record::{is_alignment, tag};
use crate::{Compression, limits};

/// The version of the segment files that are written. The earlier ones are read too.
pub const STORE_VERSION: u32 = 2;
const MAGIC: &[u8; 8] = b"TGSTORE\0";

pub(super) const SEGMENT_HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 4;
const MARK_BYTES: usize = 40;
pub(super) const SEGMENT_MARK_BYTES: usize = CHECKSUM_BYTES + MARK_BYTES;
pub(super) const BATCH_HEADER_BYTES: usize = 16;
pub(super) const PREFACE_BYTES: usize = BATCH_HEADER_BYTES + 60;
pub(super) const ENTRY_BYTES: usize = 16 + MARK_BYTES;
pub(super) const CHUNK_HEADER_BYTES: usize = 24;
/// The largest body. It holds the largest ordinary buffer of a pool.
pub(super) const CHUNK_BYTES: usize = 132 << 10;

const BAD_CHECKSUM: Fault = "a checksum is wrong";

/// What all segments of one log have in common.
#[derive(Clone, Debug)]
pub struct LogHeader {
    /// Random, and new each time a partition is stored.
    pub id: u64,
    /// The partition's.
    pub name: String,
    /// The partition's.
    pub subpartitions: usize,
    /// The partition's.
    pub alignment: usize,
    /// The partition's.
    pub compression: Compression,
    /// Only a fuzzer turns this off, so that its input gets past the checksums.
    pub checks_sums: bool,
}

/// A byte of a log's files.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Location {
    pub(super) segment: u64,
    pub(super) offset: u64,
}

/// Where a chunk starts in its subpartition.
#[derive(Clone, Copy)]
pub(super) struct ChunkStart {
    pub(super) subpartition: usize,
    pub(super) offset: u64,
}

/// Where a part belongs. Its checksum covers that, so a part that is whole but misplaced is found out too.
trait Placement: Copy {
    fn words(self) -> [u64; 2];
}

impl Placement for Location {
    fn words(self) -> [u64; 2] {
        [self.segment, self.offset]
    }
}

impl Placement for ChunkStart {
    fn words(self) -> [u64; 2] {
        [self.subpartition as u64, self.offset]
    }
}

/// One subpartition's run in a batch.
#[derive(Clone, Copy)]
pub(super) struct IndexEntry {
    pub(super) subpartition: u32,
    pub(super) start: u32,
    pub(super) len: u32,
    pub(super) end: Mark,
}

#[derive(Clone, Copy)]
pub(super) struct BatchHeader {
    pub(super) entries: usize,
    pub(super) len: u64,
    /// When its last record was written, after [`Preface::base_ms`].
    pub(super) delay_ms: u32,
}

/// One writer's part of a log.
#[derive(Clone, Copy, Default)]
pub(super) struct Generation {
    /// How many writers came before.
    pub(super) number: u32,
    /// The marks of this segment say where each subpartition goes on.
    pub(super) first_segment: u64,
    /// From this segment on, earlier writers may have left bytes beyond those marks. They are not read.
    pub(super) cuts_from: u64,
    /// The barrier that it went on after, if it named one.
    pub(super) after_barrier: Option<u64>,
}

/// What a segment says of its place in the log. Times are in milliseconds since 1970.
#[derive(Clone, Copy)]
pub(super) struct Preface {
    pub(super) generation: Generation,
    /// The segments before this one were durable when the segment was begun.
    pub(super) first_unsynced: u64,
    /// No batch of an earlier segment has a later time.
    pub(super) earlier_ms: u64,
    pub(super) base_ms: u64,
}

/// A chunk's header as it is stored. If `packed`, the length in `head` is that of the packed body.
#[derive(Clone, Copy)]
pub(super) struct StoredHead {
    pub(super) head: Chunk,
    pub(super) packed: bool,
    bytes: [u8; CHUNK_HEADER_BYTES],
}

impl LogHeader {
    fn checksum(&self, at: impl Placement, fields: &[u8], body: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let mut hasher = crc32fast::Hasher::new();
        let [within, offset] = at.words();
        hasher.update([self.id, within, offset].map(u64::to_le_bytes).as_flattened());
        hasher.update(fields);
        hasher.update(body);
        hasher.finalize().to_le_bytes()
    }

    /// `N` bytes: a checksum, and then what `fill` writes.
    fn seal<const N: usize>(
        &self,
        at: impl Placement,
        body: &[u8],
        fill: impl FnOnce(&mut &mut [u8]),
    ) -> [u8; N] {
        let mut bytes = [0; N];
        fill(&mut &mut bytes[CHECKSUM_BYTES..]);
        let checksum = self.checksum(at, &bytes[CHECKSUM_BYTES..], body);
        bytes[..CHECKSUM_BYTES].copy_from_slice(&checksum);
        bytes
    }

    /// The fields of what [`LogHeader::seal`] made.
    fn unseal<'a>(&self, at: impl Placement, bytes: &'a [u8], body: &[u8]) -> Result<&'a [u8], Fault> {
        let (checksum, fields) = bytes.split_at(CHECKSUM_BYTES);
        if !self.checks_sums || checksum == self.checksum(at, fields, body) {
            Ok(fields)
        } else {
            Err(BAD_CHECKSUM)
        }
    }

    /// Where `subpartition`'s mark lies in a segment. After the last one come the batches.
    pub(super) fn mark_offset(&self, subpartition: usize) -> u64 {
        (SEGMENT_HEADER_BYTES + self.name.len() + subpartition * SEGMENT_MARK_BYTES) as u64
    }

    pub(super) fn batches_offset(&self) -> u64 {
        self.mark_offset(self.subpartitions)
    }

    /// The size of a new segment.
    pub(super) fn front_bytes(&self) -> u64 {
        self.batches_offset() + PREFACE_BYTES as u64
    }

    /// All of a segment that comes before its records.
    pub(super) fn encode_segment(&self, number: u64, marks: &[Mark], preface: &Preface) -> Vec<u8> {
        let sealed: [u8; SEGMENT_HEADER_BYTES - 12] =
            self.seal(Location { segment: number, offset: 0 }, self.name.as_bytes(), |fields| {
                fields.put_u64_le(self.id);
                fields.put_u32_le(self.subpartitions as u32);
                fields.put_slice(&[self.alignment as u8, (self.compression == Compression::Lz4).into()]);
                fields.put_u16_le(self.name.len() as u16);
            });
        let mut bytes = [MAGIC, &STORE_VERSION.to_le_bytes()[..], &sealed, self.name.as_bytes()].concat();
        for mark in marks {
            let at = Location { segment: number, offset: bytes.len() as u64 };
            bytes.extend(self.seal::<SEGMENT_MARK_BYTES>(at, &[], |fields| put_mark(fields, mark)));
        }
        // To a cursor the preface is an empty batch, so cursors need not know a segment's version.
        let at = Location { segment: number, offset: bytes.len() as u64 };
        bytes.extend(
            self.encode_batch(at, BatchHeader { entries: 0, len: PREFACE_BYTES as u64, delay_ms: 0 }),
        );
        let Preface { generation, first_unsynced, earlier_ms, base_ms } = *preface;
        let at = Location { segment: number, offset: bytes.len() as u64 };
        bytes.extend(self.seal::<{ PREFACE_BYTES - BATCH_HEADER_BYTES }>(at, &[], |fields| {
            fields.put_u32_le(generation.number);
            for field in [generation.first_segment, generation.cuts_from, first_unsynced, earlier_ms, base_ms]
            {
                fields.put_u64_le(field);
            }
            fields.put_u64_le(generation.after_barrier.unwrap_or(0));
            fields.put_u8(generation.after_barrier.is_some().into());
        }));
        bytes
    }

    /// Whether the segment with this `header` has a preface.
    pub(super) fn has_preface(header: &[u8]) -> bool {
        (&header[8..]).get_u32_le() != 1
    }

    pub(super) fn decode_preface(&self, at: Location, bytes: &[u8]) -> Result<Preface, Fault> {
        let (batch, rest) = bytes.split_at(BATCH_HEADER_BYTES);
        self.decode_batch(at, batch)?;
        let mut fields = self.unseal(Location { offset: at.offset + batch.len() as u64, ..at }, rest, &[])?;
        let number = fields.get_u32_le();
        let [first_segment, cuts_from, first_unsynced, earlier_ms, base_ms, barrier] =
            [(); 6].map(|()| fields.get_u64_le());
        let after_barrier = (fields.get_u8() != 0).then_some(barrier);
        if first_segment.max(first_unsynced) > at.segment || base_ms > u64::MAX / 2 {
            return Err("a preface is impossible");
        }
        Ok(Preface {
            generation: Generation { number, first_segment, cuts_from, after_barrier },
            first_unsynced,
            earlier_ms,
            base_ms,
        })
    }

    /// Reads the header at the front of `bytes`, which are the first of segment `number`.
    pub(super) fn decode(number: u64, bytes: &[u8], checks_sums: bool) -> Result<Self, String> {
        const SHORT: &str = "it ends inside its header";
        if !bytes.iter().zip(MAGIC).all(|(got, expected)| got == expected) {
            return Err("it is not a segment of a stored partition".into());
        }
        let (header, rest) = bytes.split_at_checked(SEGMENT_HEADER_BYTES).ok_or(SHORT)?;
        let version = (&header[8..]).get_u32_le();
        if !(1..=STORE_VERSION).contains(&version) {
            return Err(format!(
                "it has format version {version}, and this node reads up to version {STORE_VERSION}"
            ));
        }
        let mut fields = &header[16..];
        let (id, subpartitions) = (fields.get_u64_le(), fields.get_u32_le() as usize);
        let (alignment, compression) = (usize::from(fields.get_u8()), fields.get_u8());
        let name = rest.get(..fields.get_u16_le().into()).ok_or(SHORT)?;
        let compression = if compression == 0 { Compression::None } else { Compression::Lz4 };
        let text = String::from_utf8(name.to_vec()).map_err(|_| BAD_CHECKSUM)?;
        let log = Self { id, name: text, subpartitions, alignment, compression, checks_sums };
        log.unseal(Location { segment: number, offset: 0 }, &header[12..], name)?;
        let is_possible = (1..=limits::SUBPARTITIONS).contains(&subpartitions)
            && (1..=limits::NAME_BYTES).contains(&name.len())
            && is_alignment(alignment);
        if is_possible { Ok(log) } else { Err("its header describes no possible partition".into()) }
    }

    pub(super) fn decode_segment_mark(&self, at: Location, bytes: &[u8]) -> Result<Mark, Fault> {
        self.get_mark(self.unseal(at, bytes, &[])?)
    }

    fn get_mark(&self, mut fields: &[u8]) -> Result<Mark, Fault> {
        let [offset, records, events, barrier] = [(); 4].map(|()| fields.get_u64_le());
        let (remaining, has_barrier, ending) = (fields.get_u32_le(), fields.get_u8(), fields.get_u8());
        if !self.is_remainder(remaining.into())
            || !matches!(ending, 0 | tag::END | tag::FAIL)
            || offset > u64::MAX / 2
        {
            return Err("a mark is impossible");
        }
        let (barrier, ending) = ((has_barrier != 0).then_some(barrier), (ending != 0).then_some(ending));
        Ok(Mark { offset, records, events, barrier, remaining, ending, follows_record: fields.get_u8() != 0 })
    }

    /// Whether so many bytes of a record can be left.
    fn is_remainder(&self, bytes: u64) -> bool {
        bytes < 1 << 31 && bytes.is_multiple_of(self.alignment as u64)
    }

    pub(super) fn encode_batch(&self, at: Location, batch: BatchHeader) -> [u8; BATCH_HEADER_BYTES] {
        self.seal(at, &[], |fields| {
            fields.put_u32_le(batch.entries as u32);
            fields.put_u32_le(batch.len as u32);
            fields.put_u32_le(batch.delay_ms);
        })
    }

    pub(super) fn decode_batch(&self, at: Location, bytes: &[u8]) -> Result<BatchHeader, Fault> {
        let mut fields = self.unseal(at, bytes, &[])?;
        let (entries, len, delay_ms) =
            (fields.get_u32_le() as usize, fields.get_u32_le().into(), fields.get_u32_le());
        let is_possible = match entries {
            0 => at.offset == self.batches_offset() && len == PREFACE_BYTES as u64,
            _ => entries <= self.subpartitions && len >= (BATCH_HEADER_BYTES + entries * ENTRY_BYTES) as u64,
        };
        if is_possible { Ok(BatchHeader { entries, len, delay_ms }) } else { Err("a batch is impossible") }
    }

    pub(super) fn encode_entry(&self, at: Location, entry: &IndexEntry) -> [u8; ENTRY_BYTES] {
        self.seal(at, &[], |fields| {
            [entry.subpartition, entry.start, entry.len]
                .into_iter()
                .for_each(|field| fields.put_u32_le(field));
            put_mark(fields, &entry.end);
        })
    }

    pub(super) fn decode_entry(
        &self,
        at: Location,
        bytes: &[u8],
        batch: BatchHeader,
    ) -> Result<IndexEntry, Fault> {
        let mut fields = self.unseal(at, bytes, &[])?;
        let [subpartition, start, len] = [(); 3].map(|()| fields.get_u32_le());
        if subpartition as usize >= self.subpartitions || u64::from(start) + u64::from(len) > batch.len {
            return Err("an index entry is impossible");
        }
        Ok(IndexEntry { subpartition, start, len, end: self.get_mark(fields)? })
    }

    /// The header for `body`, which is the chunk's own unless `packed`.
    pub(super) fn encode_chunk(
        &self,
        at: ChunkStart,
        head: Chunk,
        packed: bool,
        body: &[u8],
    ) -> [u8; CHUNK_HEADER_BYTES] {
        self.seal(at, body, |fields| {
            fields.put_u32_le(body.len() as u32);
            fields.put_u32_le(head.records);
            fields.put_slice(&[head.tag, packed.into(), 0, 0]);
            fields.put_u64_le(head.value);
        })
    }

    /// Only the bounds are checked. The checksum covers the body too, so it is left to [`LogHeader::check_chunk`].
    pub(super) fn decode_chunk(&self, bytes: [u8; CHUNK_HEADER_BYTES]) -> Result<StoredHead, Fault> {
        let mut fields = &bytes[CHECKSUM_BYTES..];
        let (len, records) = (fields.get_u32_le() as usize, fields.get_u32_le());
        let [tag, packed, ..] = fields.get_u32_le().to_le_bytes();
        let head = Chunk { tag, len, records, value: fields.get_u64_le() };
        match packed {
            0 => self.check_bounds(head)?,
            _ if tag == DATA && len <= CHUNK_BYTES => {}
            _ => return Err("a packed chunk is impossible"),
        }
        Ok(StoredHead { head, packed: packed != 0, bytes })
    }

    /// Checks that a ring can take a chunk like `head`.
    pub(super) fn check_bounds(&self, Chunk { tag, len, records, value }: Chunk) -> Result<(), Fault> {
        let is_possible = match tag {
            DATA => {
                (1..=CHUNK_BYTES).contains(&len)
                    && len.is_multiple_of(self.alignment)
                    && records as usize <= len / self.alignment
                    && self.is_remainder(value)
            }
            _ if records > 0 => false,
            tag::LAPPED => false,
            _ if tag::is_last(tag) => len <= limits::REASON_BYTES,
            _ => tag < 16 && len <= limits::EVENT_BODY_BYTES,
        };
        if is_possible { Ok(()) } else { Err("a chunk is impossible") }
    }

    pub(super) fn check_chunk(&self, at: ChunkStart, stored: &StoredHead, body: &[u8]) -> Result<(), Fault> {
        self.unseal(at, &stored.bytes, body).map(drop)
    }
}

fn put_mark(fields: &mut &mut [u8], mark: &Mark) {
    for field in [mark.offset, mark.records, mark.events, mark.barrier.unwrap_or(0)] {
        fields.put_u64_le(field);
    }
    fields.put_u32_le(mark.remaining);
    fields.put_slice(&[mark.barrier.is_some().into(), mark.ending.unwrap_or(0), mark.follows_record.into()]);
}
