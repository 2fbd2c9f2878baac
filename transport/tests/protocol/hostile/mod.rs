//! Each module gives one reader of a peer's bytes whatever its input dictates, and panics if the
//! reader does, or breaks a promise. Its `run` returns how much was accepted on the way.
//!
//! The input mostly spells out plausible values, so that random bytes get past the first check.

pub mod frames;
pub mod handshake;
pub mod records;
pub mod region;
pub mod stored;

use arbitrary::Unstructured;

/// The input, as a source of choices. Once it is used up, every choice is the lowest.
struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    fn are_left(&self) -> bool {
        !self.0.is_empty()
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.int_in_range(0..=bound - 1).unwrap()
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    /// A number of up to `bits` bits, with each magnitude as likely as the next.
    fn number(&mut self, bits: usize) -> u64 {
        let most = u64::MAX.checked_shr(64 - self.below(bits + 1) as u32).unwrap_or(0);
        if self.one_in(8) { most } else { self.0.int_in_range(0..=most).unwrap() }
    }

    /// Mostly `right`.
    fn nearly(&mut self, right: u64) -> u64 {
        if self.one_in(32) { right ^ self.number(64) } else { right }
    }

    fn alignment(&mut self) -> usize {
        4 << self.below(5)
    }

    fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap()
    }

    /// Now and then overwrites a few of `bytes`.
    fn damage(&mut self, bytes: &mut [u8], odds: usize) {
        while !bytes.is_empty() && self.one_in(odds) {
            bytes[self.below(bytes.len())] = self.below(256) as u8;
        }
    }
}
