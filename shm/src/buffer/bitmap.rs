//! A set of small numbers that is changed and searched a word at a time.

use std::ops::Range;

pub(super) struct Bitmap(Box<[u64]>);

impl Bitmap {
    pub(super) fn new(bits: usize) -> Self {
        Self(vec![0; bits.div_ceil(64)].into())
    }

    pub(super) fn fill(&mut self, mut bits: Range<usize>, value: bool) {
        while !bits.is_empty() {
            let count = bits.len().min(64 - bits.start % 64);
            let (word, mask) = (&mut self.0[bits.start / 64], u64::MAX >> (64 - count) << (bits.start % 64));
            *word = if value { *word | mask } else { *word & !mask };
            bits.start += count;
        }
    }

    /// The first of `bits` that has `value`, or else their end.
    pub(super) fn first(&self, bits: Range<usize>, value: bool) -> usize {
        let mut bit = bits.start;
        while bit < bits.end {
            let word = self.0[bit / 64];
            let matches = if value { word } else { !word } >> (bit % 64);
            if matches != 0 {
                return bits.end.min(bit + matches.trailing_zeros() as usize);
            }
            bit = (bit / 64 + 1) * 64;
        }
        bits.end
    }

    /// The first run of at least `least` clear bits among `bits`, cut to `most`.
    pub(super) fn clear_run(
        &self,
        mut bits: Range<usize>,
        least: usize,
        most: usize,
    ) -> Option<Range<usize>> {
        while bits.len() >= least {
            let start = self.first(bits.clone(), false);
            let end = self.first(start..bits.end.min(start + most), true);
            if end - start >= least {
                return Some(start..end);
            }
            bits.start = end;
        }
        None
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_run_needs_adjacent_bits_even_across_words() {
        let mut bitmap = Bitmap::new(130);
        bitmap.fill(0..130, true);
        [3, 63, 129].into_iter().for_each(|bit| bitmap.fill(bit..bit + 1, false));
        assert_eq!(bitmap.clear_run(0..130, 2, 2), None);
        bitmap.fill(64..67, false);
        assert_eq!(bitmap.clear_run(0..130, 2, 3), Some(63..66));
        assert_eq!(bitmap.clear_run(0..65, 2, 9), Some(63..65));
        assert_eq!(bitmap.clear_run(67..130, 1, 9), Some(129..130));
    }
}
