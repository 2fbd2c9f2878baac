//! The usual record of a benchmark: word `i` of record `s` holds `s + i`.

use anyhow::{Result, ensure};

/// Writes every word of the record with this number.
#[inline(always)]
pub fn fill(record: &mut [u8], number: usize) -> &[u8] {
    for (word, value) in record.as_chunks_mut().0.iter_mut().zip(number..) {
        *word = value.to_le_bytes();
    }
    record
}

/// Reads every word of the record with this number.
#[inline(always)]
pub fn check(record: &[u8], number: usize) -> Result<()> {
    let words = record.as_chunks().0;
    let sum = words.iter().fold(0, |sum: usize, word| sum.wrapping_add(usize::from_le_bytes(*word)));
    ensure!(sum == words.len() * number + words.len() * (words.len() - 1) / 2, "record {number} is wrong");
    Ok(())
}
