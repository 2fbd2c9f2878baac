//! The work that every side does, the same as in `tidegate perf`.
//!
//! Word `i` of record `s` holds `s + i`. The reader checks the first word and the sum of all words.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

/// A record whose size the compiler knows, which gives each peer its fastest loops.
pub trait Record: Pod + Debug + Send {
    /// The number of 64-bit words in a record.
    const WORDS: usize = size_of::<Self>() / 8;

    /// The record as words.
    fn words(&self) -> &[u64] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }

    /// The record as words to write.
    fn words_mut(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }
}

/// A record of whole cache lines.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Lines<const WORDS: usize>([u64; WORDS]);

// SAFETY: all zeros is a valid array of integers.
unsafe impl<const WORDS: usize> Zeroable for Lines<WORDS> {}
// SAFETY: an array of integers that fills whole lines, so it has no padding.
unsafe impl Pod for Lines<8> {}
// SAFETY: as above.
unsafe impl Pod for Lines<128> {}
// SAFETY: as above.
unsafe impl Pod for Lines<4096> {}

impl<R: Pod + Debug + Send> Record for R {}

/// Has the compiler vectorise within each record. Across records of several words it would use
/// scatters and gathers, which are several times slower.
#[inline(always)]
fn keep_apart<R: Record>() {
    if R::WORDS > 1 {
        std::hint::black_box(());
    }
}

/// Writes the records of one stream.
#[derive(Default)]
pub struct Writer {
    sequence: u64,
}

impl Writer {
    /// Writes every word of the next record.
    #[inline(always)]
    pub fn fill(&mut self, words: &mut [u64]) {
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.sequence + index as u64;
        }
        self.sequence += 1;
    }

    /// Writes a run of records. As a function of its own, its loop is vectorised.
    #[inline(never)]
    pub fn fill_all<R: Record>(&mut self, records: &mut [R]) {
        let mut writer = Self { ..*self };
        for record in records {
            writer.fill(record.words_mut());
            keep_apart::<R>();
        }
        *self = writer;
    }

    /// Like `fill_all`, with stores that bypass the cache where the CPU and the record allow them.
    #[inline(never)]
    pub fn stream_all<R: Record>(&mut self, records: &mut [R]) {
        #[cfg(target_feature = "avx2")]
        if align_of::<R>() >= 32 {
            use std::arch::x86_64::*;
            // SAFETY: the build has AVX2, and a record so aligned is a row of aligned vectors. The
            // fence orders the stores before anything else touches the records.
            unsafe {
                for record in records {
                    let first = _mm256_set1_epi64x(self.sequence as i64);
                    let mut words = _mm256_add_epi64(first, _mm256_set_epi64x(3, 2, 1, 0));
                    for index in 0..R::WORDS / 4 {
                        _mm256_stream_si256(std::ptr::from_mut(record).cast::<__m256i>().add(index), words);
                        words = _mm256_add_epi64(words, _mm256_set1_epi64x(4));
                    }
                    self.sequence += 1;
                }
                _mm_sfence();
            }
            return;
        }
        self.fill_all(records);
    }
}

/// Checks the records of one stream.
#[derive(Default)]
pub struct Checker {
    sequence: u64,
    /// Gathers the differences, so that the check needs no branch per record.
    wrong_bits: u64,
}

impl Checker {
    /// Reads every word of the next record.
    #[inline(always)]
    pub fn check(&mut self, words: &[u64]) {
        let count = words.len() as u64;
        let sum = words.iter().fold(0u64, |sum, word| sum.wrapping_add(*word));
        let expected = count * self.sequence + count * (count - 1) / 2;
        self.wrong_bits |= (words[0] ^ self.sequence) | (sum ^ expected);
        self.sequence += 1;
    }

    /// Reads a run of records. As a function of its own, its loop is vectorised.
    #[inline(never)]
    pub fn check_all<R: Record>(&mut self, records: &[R]) {
        let mut checker = Self { ..*self };
        for record in records {
            checker.check(record.words());
            keep_apart::<R>();
        }
        *self = checker;
    }

    /// How many records have arrived, or an error if one of them was wrong.
    #[inline]
    pub fn records(&self) -> Result<u64> {
        ensure!(self.wrong_bits == 0, "a record was lost, repeated or damaged");
        Ok(self.sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_after(damage: impl FnOnce(&mut Vec<[u64; 8]>)) -> Result<u64> {
        let mut records = vec![[0; 8]; 3];
        let mut writer = Writer::default();
        records.iter_mut().for_each(|record| writer.fill(record));
        damage(&mut records);
        let mut checker = Checker::default();
        records.iter().for_each(|record| checker.check(record));
        checker.records()
    }

    #[test]
    fn only_an_intact_stream_passes() {
        assert_eq!(check_after(|_| ()).unwrap(), 3);
        assert!(check_after(|records| records.swap(1, 2)).is_err());
        assert!(check_after(|records| records[1][7] ^= 1).is_err());
        assert!(check_after(|records| _ = records.remove(1)).is_err());
    }
}
