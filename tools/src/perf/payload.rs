//! The loops that write and check test records.
//!
//! Word `i` of record `s` is the little-endian `u64` `s + i`, cut short where the record ends.
//! Records are numbered across a partition and go round robin, so of `n` channels, channel `c`
//! carries `c`, `c + n`, `c + 2n` and so on.
//!
//! Each loop is compiled once per size class, with and without AVX2, and the library's inlined
//! calls are compiled inside it. Nothing is chosen per record.

use multiversion::multiversion;
use tidegate::{Partition, Records};

/// Smaller records are filled in place. For larger ones the library's own copy is faster between
/// distant cores, so they are copied from the *ramp*: a buffer of consecutive 64-bit numbers.
const LARGE_BYTES: usize = 8 * 1024;
/// The ramp is this much longer than a record. Each record starts one word further in, so the ramp is
/// refilled only after this many.
const RAMP_WORDS: usize = 1024;

/// The size class whose loops take any size.
const ANY: usize = 0;

#[derive(Debug, thiserror::Error)]
#[error("record {0} is missing, out of order or damaged")]
pub struct Damaged(pub u64);

/// Makes a size class's number of words, and whether odd bytes follow them, constants for the compiler.
#[inline(always)]
fn known<const WORDS: usize, const TAIL: bool>(size_bytes: usize) -> usize {
    match (WORDS, TAIL) {
        (ANY, _) => size_bytes,
        (_, true) => WORDS * 8 + size_bytes % 8,
        (_, false) => WORDS * 8,
    }
}

/// Picks the instance of a loop for a record size. Records up to a cache line are unrolled.
macro_rules! for_size {
    ($function:ident, $size:expr) => {
        for_size!($function, $size, 1 2 3 4 5 6 7 8)
    };
    ($function:ident, $size:expr, $($words:literal)*) => {
        match ($size / 8, $size % 8) {
            $(($words, 0) => $function::<$words, false>, ($words, _) => $function::<$words, true>,)*
            _ => $function::<ANY, true>,
        }
    };
}

#[inline(always)]
fn fill(record: &mut [u8], sequence: u64) {
    let (words, tail_bytes) = (record.len() / 8, record.len() % 8);
    if tail_bytes != 0 {
        let tail = sequence.wrapping_add(words as u64);
        match record.last_chunk_mut() {
            // Write the odd bytes as one word that overlaps the last whole word, which is written after it.
            Some(last) => *last = (tail << (64 - 8 * tail_bytes)).to_le_bytes(),
            None => record.copy_from_slice(&tail.to_le_bytes()[..tail_bytes]),
        }
    }
    let mut value = sequence;
    for word in record.as_chunks_mut().0 {
        *word = value.to_le_bytes();
        value = value.wrapping_add(1);
    }
}

/// Checks the length, the sequence number and the sum of all words.
#[inline(always)]
fn is_intact(record: &[u8], size_bytes: usize, sequence: u64) -> bool {
    if record.len() != size_bytes {
        return false;
    }
    let (words, tail) = record[..size_bytes].as_chunks();
    let count = words.len() as u64;
    let add = |sum: u64, word: &[u8; 8]| sum.wrapping_add(u64::from_le_bytes(*word));
    let steps = count * count.saturating_sub(1) / 2;
    if words.iter().fold(0, add) != sequence.wrapping_mul(count).wrapping_add(steps) {
        return false;
    }
    if !tail.is_empty() {
        let unused_bits = 64 - 8 * tail.len();
        let found = match record.last_chunk() {
            Some(last) => u64::from_le_bytes(*last) >> unused_bits,
            None => tail.iter().rfold(0, |n, byte| n << 8 | u64::from(*byte)),
        };
        if found != sequence.wrapping_add(count) & (u64::MAX >> unused_bits) {
            return false;
        }
    }
    sequence_of(record).is_none_or(|found| found == sequence)
}

/// A record's sequence number, or `None` if the record is too short to hold all of it.
#[inline(always)]
pub fn sequence_of(record: &[u8]) -> Option<u64> {
    record.first_chunk().copied().map(u64::from_le_bytes)
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
pub fn check_one(record: &[u8], size_bytes: usize, sequence: u64) -> Result<(), Damaged> {
    match is_intact(record, size_bytes, sequence) {
        true => Ok(()),
        false => Err(Damaged(sequence)),
    }
}

/// Writes numbered records to a partition, one library call each.
pub struct Writer {
    pub partition: Partition,
    size_bytes: usize,
    sequence: u64,
    subpartition: usize,
    ramp: Vec<u8>,
    /// The first word of the ramp.
    ramp_start: u64,
    write: fn(&mut Writer, u64) -> Result<(), tidegate::Error>,
}

impl Writer {
    pub fn new(partition: Partition, size_bytes: usize) -> Self {
        let is_large = size_bytes >= LARGE_BYTES;
        let mut ramp = vec![0; if is_large { size_bytes + RAMP_WORDS * 8 } else { 0 }];
        fill(&mut ramp, 0);
        Self {
            partition,
            size_bytes,
            sequence: 0,
            subpartition: 0,
            ramp,
            ramp_start: 0,
            write: match is_large {
                true => write_large,
                false => for_size!(write_in_place, size_bytes),
            },
        }
    }

    /// The next record's number.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Makes the next record number `sequence`, on `subpartition`.
    pub fn seek(&mut self, sequence: u64, subpartition: usize) {
        (self.sequence, self.subpartition) = (sequence, subpartition);
    }

    pub fn write(&mut self, count: u64) -> Result<(), tidegate::Error> {
        (self.write)(self, count)
    }
}

#[inline(always)]
fn after(subpartition: usize, subpartitions: usize) -> usize {
    match subpartition + 1 {
        next if next == subpartitions => 0,
        next => next,
    }
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
fn write_in_place<const WORDS: usize, const TAIL: bool>(
    writer: &mut Writer,
    count: u64,
) -> Result<(), tidegate::Error> {
    let size_bytes = known::<WORDS, TAIL>(writer.size_bytes);
    let subpartitions = writer.partition.subpartitions();
    let (end, mut subpartition) = (writer.sequence + count, writer.subpartition);
    for sequence in writer.sequence..end {
        let mut claim = writer.partition.reserve(subpartition, size_bytes)?;
        fill(&mut claim[..size_bytes], sequence);
        claim.commit();
        subpartition = after(subpartition, subpartitions);
    }
    writer.seek(end, subpartition);
    Ok(())
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
fn write_large(writer: &mut Writer, count: u64) -> Result<(), tidegate::Error> {
    for _ in 0..count {
        if writer.sequence.wrapping_sub(writer.ramp_start) >= RAMP_WORDS as u64 {
            writer.ramp_start = writer.sequence;
            fill(&mut writer.ramp, writer.ramp_start);
        }
        let start = (writer.sequence - writer.ramp_start) as usize * 8;
        writer.partition.write(writer.subpartition, &writer.ramp[start..][..writer.size_bytes])?;
        let next = after(writer.subpartition, writer.partition.subpartitions());
        writer.seek(writer.sequence + 1, next);
    }
    Ok(())
}

type CheckRun = fn(&Records<'_>, usize, u64, u64) -> Result<u64, Damaged>;

/// Follows the sequence on each channel of a gate.
pub struct Checker {
    size_bytes: usize,
    /// The producer's number of subpartitions.
    stride: u64,
    expected: Vec<u64>,
    check: CheckRun,
}

impl Checker {
    /// `subpartitions` names the subpartition behind each channel.
    pub fn new(size_bytes: usize, stride: usize, subpartitions: impl Iterator<Item = usize>) -> Self {
        Self {
            size_bytes,
            stride: stride as u64,
            expected: subpartitions.map(|first| first as u64).collect(),
            check: for_size!(check_run, size_bytes),
        }
    }

    /// Reads every byte of a run, and returns how many records it held.
    pub fn check(&mut self, records: &Records<'_>) -> Result<u64, Damaged> {
        let expected = &mut self.expected[records.channel()];
        let count = (self.check)(records, self.size_bytes, *expected, self.stride)?;
        *expected += count * self.stride;
        Ok(count)
    }

    /// The number of the newest record on `channel`, which must have delivered one.
    pub fn newest(&self, channel: usize) -> u64 {
        self.expected[channel] - self.stride
    }
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
fn check_run<const WORDS: usize, const TAIL: bool>(
    records: &Records<'_>,
    size_bytes: usize,
    mut sequence: u64,
    stride: u64,
) -> Result<u64, Damaged> {
    let size_bytes = known::<WORDS, TAIL>(size_bytes);
    let mut count = 0;
    for record in records {
        if !is_intact(record, size_bytes, sequence) {
            return Err(Damaged(sequence));
        }
        sequence += stride;
        count += 1;
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_written_and_checked() {
        const SEQUENCE: u64 = 0x0123_4567_89ab_cdef;
        for size in (1..=80).chain([1024, 1027]) {
            let (mut record, mut other) = (vec![0; size], vec![0xff; size]);
            fill(&mut record, SEQUENCE);
            fill(&mut other, SEQUENCE);
            assert_eq!(record, other);
            assert!(check_one(&record, size, SEQUENCE).is_ok());
            assert!(check_one(&record, size, SEQUENCE + 1).is_err());
            assert!(check_one(&record[..size - 1], size, SEQUENCE).is_err());
            for at in 0..size {
                record[at] ^= 0x10;
                assert!(check_one(&record, size, SEQUENCE).is_err(), "{at}/{size}");
                record[at] ^= 0x10;
            }
        }
    }
}
