//! The record reader.

use tidegate_transport::record::{HAS_TIMESTAMP, Splitter};

use super::Choices;
use crate::parts::framed;

pub fn run(input: &[u8]) -> usize {
    let mut choices = Choices::new(input);
    let alignment = choices.alignment();
    let (mut records, mut bytes) = (Vec::new(), Vec::new());
    while choices.are_left() && !choices.one_in(16) {
        let record = (choices.bytes(200), choices.one_in(2).then(|| choices.number(64) as i64));
        bytes.extend(framed(record.0, record.1, alignment));
        records.push(record);
    }
    assert_eq!(read(&bytes, alignment), records);

    choices.damage(&mut bytes, 2);
    bytes.truncate(choices.below(bytes.len() + 1));
    read(&bytes, alignment).len() + read(input, alignment).len()
}

/// Splits `bytes`, and checks each step against a slow reading of the format.
fn read(mut bytes: &[u8], alignment: usize) -> Vec<(&[u8], Option<i64>)> {
    let (mut splitter, mut records) = (Splitter::new(alignment), Vec::new());
    loop {
        let expected = bytes.first_chunk().map(|header| u32::from_le_bytes(*header)).and_then(|header| {
            let (len, timed) = ((header & !HAS_TIMESTAMP) as usize, header & HAS_TIMESTAMP != 0);
            let rest = bytes.get((alignment + len + 8 * usize::from(timed)).next_multiple_of(alignment)..)?;
            let (payload, trailer) = bytes[alignment..].split_at(len);
            Some((payload, timed.then(|| i64::from_le_bytes(trailer[..8].try_into().unwrap())), rest))
        });
        let place =
            |(payload, timestamp, rest): (&[u8], _, &[u8])| (payload.as_ptr_range(), timestamp, rest.len());
        let got = splitter.split(bytes).map(|record| (record.payload, record.timestamp, record.rest));
        assert_eq!(got.map(place), expected.map(place));
        let Some((payload, timestamp, rest)) = got else { return records };
        records.push((payload, timestamp));
        bytes = rest;
    }
}
