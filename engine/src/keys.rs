//! Partitioning by key, so that a key goes where Flink's `keyBy` would send it.

use std::ops::Range;

use bytes::Bytes;
use tidegate_transport::{Error, ErrorExt, Result};

const FEWEST_GROUPS: usize = 128;
const MOST_GROUPS: usize = 32_768;

/// A value to partition by.
pub trait Key {
    /// What Java's `hashCode` gives for the same value.
    fn hash_code(&self) -> i32;
}

impl Key for i32 {
    fn hash_code(&self) -> i32 {
        *self
    }
}

impl Key for i64 {
    fn hash_code(&self) -> i32 {
        (self ^ (self >> 32)) as i32
    }
}

/// As the Java `Long` with the same bits.
impl Key for u64 {
    fn hash_code(&self) -> i32 {
        self.cast_signed().hash_code()
    }
}

/// As Java's `Arrays.hashCode`, where bytes are signed. Text and its bytes hash differently.
impl Key for [u8] {
    fn hash_code(&self) -> i32 {
        self.iter().fold(1i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.cast_signed().into()))
    }
}

impl<const N: usize> Key for [u8; N] {
    fn hash_code(&self) -> i32 {
        self[..].hash_code()
    }
}

impl Key for Vec<u8> {
    fn hash_code(&self) -> i32 {
        self[..].hash_code()
    }
}

impl Key for Bytes {
    fn hash_code(&self) -> i32 {
        self[..].hash_code()
    }
}

impl Key for str {
    fn hash_code(&self) -> i32 {
        self.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
    }
}

impl Key for String {
    fn hash_code(&self) -> i32 {
        self.as_str().hash_code()
    }
}

impl<K: Key + ?Sized> Key for &K {
    fn hash_code(&self) -> i32 {
        (**self).hash_code()
    }
}

/// `None` is Java's `null`, which hashes to 0.
impl<K: Key> Key for Option<K> {
    fn hash_code(&self) -> i32 {
        self.as_ref().map_or(0, K::hash_code)
    }
}

/// As Flink's tuples. `((a, b), c)` hashes as `Tuple3`, and so on for any number of fields.
impl<A: Key, B: Key> Key for (A, B) {
    fn hash_code(&self) -> i32 {
        self.0.hash_code().wrapping_mul(31).wrapping_add(self.1.hash_code())
    }
}

/// Maps keys to key groups, and ranges of groups to consumers. A key keeps its group when the
/// number of consumers changes, as long as the number of groups does not.
///
/// ```
/// let groups = tidegate::KeyGroups::new(7)?;
/// assert_eq!((groups.group("hello"), groups.subpartition("hello")), (35, 1));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyGroups {
    consumers: u32,
    groups: u32,
}

impl KeyGroups {
    /// With Flink's default number of groups: 1.5 times the consumers, rounded up to a power of
    /// two, from 128 to 32,768.
    pub fn new(consumers: usize) -> Result<Self> {
        let wanted = consumers.saturating_add(consumers / 2).clamp(FEWEST_GROUPS, MOST_GROUPS);
        Self::with_groups(consumers, wanted.next_power_of_two())
    }

    /// With a given number of groups: at least one for each consumer, and at most 32,768.
    pub fn with_groups(consumers: usize, groups: usize) -> Result<Self> {
        if consumers == 0 || consumers > groups || groups > MOST_GROUPS {
            let rule = format!("each of 1 or more consumers needs one, and there can be {MOST_GROUPS}");
            return Err(Error::invalid(format!(
                "{groups} key groups do not suit {consumers} consumers: {rule}"
            )));
        }
        Ok(Self { consumers: consumers as u32, groups: groups as u32 })
    }

    /// The number of consumers.
    pub fn consumers(&self) -> usize {
        self.consumers as usize
    }

    /// The number of groups.
    pub fn groups(&self) -> usize {
        self.groups as usize
    }

    /// The group of `key`.
    #[inline]
    pub fn group(&self, key: impl Key) -> usize {
        // The default number of groups is a power of two, which spares each record two divisions.
        let hash = murmur(key.hash_code());
        (if self.groups.is_power_of_two() { hash & (self.groups - 1) } else { hash % self.groups }) as usize
    }

    /// The consumer that owns `key`.
    #[inline]
    pub fn subpartition(&self, key: impl Key) -> usize {
        let scaled = self.group(key) as u32 * self.consumers;
        (if self.groups.is_power_of_two() {
            scaled >> self.groups.trailing_zeros()
        } else {
            scaled / self.groups
        }) as usize
    }

    /// The consumer that owns `group`, or `None` if there is no such group. To rescale, keep state
    /// by group, and hand each group's state to its owner among the new number of consumers.
    ///
    /// ```
    /// # use tidegate::KeyGroups;
    /// let (before, after) = (KeyGroups::with_groups(2, 128)?, KeyGroups::with_groups(3, 128)?);
    /// assert_eq!((before.owner(100), after.owner(100)), (Some(1), Some(2)));
    /// assert_eq!(after.owned_by(2), 86..128);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn owner(&self, group: usize) -> Option<usize> {
        (group < self.groups()).then(|| group * self.consumers() / self.groups())
    }

    /// The groups that `consumer` owns. The range is empty only if there is no such consumer.
    pub fn owned_by(&self, consumer: usize) -> Range<usize> {
        let first =
            |consumer: usize| (consumer.min(self.consumers()) * self.groups()).div_ceil(self.consumers());
        first(consumer)..first(consumer.saturating_add(1))
    }
}

/// 32-bit MurmurHash3 of four bytes with seed 0, made non-negative as Flink does it.
#[inline]
fn murmur(code: i32) -> u32 {
    let block = code.cast_unsigned().wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let mut hash = block.rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64) ^ 4;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    (hash ^ hash >> 16).cast_signed().checked_abs().unwrap_or(0).cast_unsigned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_where_flink_sends_them() {
        let cases: Vec<Vec<_>> = include_str!("../tests/data/key_groups.tsv")
            .lines()
            .skip(1)
            .map(|line| line.split('\t').collect())
            .collect();
        assert_eq!(cases.len(), 25);
        for case in cases {
            let code = match case[0] {
                "int" => case[1].parse::<i32>().unwrap().hash_code(),
                "long" => case[1].parse::<i64>().unwrap().hash_code(),
                _ => case[1].hash_code(),
            };
            let mut got = vec![code.to_string(), murmur(code).to_string()];
            for groups in [128, 32_768] {
                let [three, seven] =
                    [3, 7].map(|consumers| KeyGroups::with_groups(consumers, groups).unwrap());
                got.extend(
                    [three.group(code), three.subpartition(code), seven.subpartition(code)]
                        .map(|n| n.to_string()),
                );
            }
            assert_eq!(got, case[2..], "{case:?}");
        }
    }

    /// The expected values are those of OpenJDK 17.
    #[test]
    fn unsigned_numbers_and_bytes_hash_as_in_java() {
        let numbers = [0, 1 << 32, 1 << 63, u64::MAX, 12_345_678_901_234_567_890];
        assert_eq!(numbers.map(|number| number.hash_code()), [0, 1, i32::MIN, 0, 1_078_698_846]);
        assert_eq!([b"".hash_code(), vec![0].hash_code(), [0xff, 0x80, 0x7f].hash_code()], [1, 31, 24_989]);
        assert_eq!(Bytes::from("naïve tide gate").hash_code(), -166_670_972);
    }

    #[test]
    fn null_and_composite_keys_hash_by_their_fields() {
        assert_eq!([None::<i64>.hash_code(), Some("a").hash_code()], [0, 97]);
        assert_eq!(((2, None::<i64>), "a").hash_code(), 2 * 31 * 31 + 97);
    }

    #[test]
    fn each_group_has_one_owner_which_gets_its_keys() {
        for (consumers, count) in [(1, 1), (3, 128), (7, 7), (7, 100), (10_000, MOST_GROUPS)] {
            let groups = KeyGroups::with_groups(consumers, count).unwrap();
            let owned = (0..consumers)
                .flat_map(|owner| groups.owned_by(owner).map(move |group| (group, Some(owner))));
            assert!(owned.eq((0..count).map(|group| (group, groups.owner(group)))));
            assert!((0..1000).all(|key| groups.owner(groups.group(key)) == Some(groups.subpartition(key))));
            assert_eq!(groups.owner(count), None);
            assert!(groups.owned_by(consumers).is_empty() && groups.owned_by(usize::MAX).is_empty());
        }
    }

    #[test]
    fn the_default_number_of_groups_grows_with_the_consumers() {
        let groups =
            [1, 85, 86, 1000, 10_000, 32_768].map(|consumers| KeyGroups::new(consumers).unwrap().groups());
        assert_eq!(groups, [128, 128, 256, 2048, 16_384, 32_768]);
        assert!(KeyGroups::new(0).is_err() && KeyGroups::new(32_769).is_err());
    }
}
