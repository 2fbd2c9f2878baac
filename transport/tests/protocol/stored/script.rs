//! What a simulated writer writes, and writing it step by step.

use std::collections::VecDeque;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use tidegate_shm::{EventRoom, RawEvent, Target, Writer};
use tidegate_transport::Position;
use tidegate_transport::record::tag;

use crate::parts::framed;

/// What a consumer must get. A record is in its framed form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Record(Vec<u8>),
    Event { tag: u8, value: u64, body: Vec<u8> },
}

impl Item {
    pub fn barrier(id: u64) -> Self {
        Self::Event { tag: tag::BARRIER, value: (id % 2) << 32, body: [id.to_le_bytes(), [7; 8]].concat() }
    }

    pub fn barrier_id(&self) -> Option<u64> {
        let Self::Event { tag: tag::BARRIER, body, .. } = self else { return None };
        body.first_chunk().copied().map(u64::from_le_bytes)
    }

    fn plain(tag: u8, value: u64) -> Self {
        Self::Event { tag, value, body: Vec::new() }
    }
}

struct Write {
    subpartition: usize,
    item: Item,
    /// A record that goes in parts: how much of it is written, and after how much it is given up.
    parts: Option<(usize, usize)>,
}

pub struct Script {
    /// For each subpartition, up to and including its end.
    pub items: Vec<Vec<Item>>,
    pub barriers: u64,
    /// For each subpartition, how many of its items have been written whole.
    pub written_items: Vec<usize>,
    /// For each time that the clock has shown, how many items of each subpartition were begun before it.
    pub times: Vec<(Position, Vec<usize>)>,
    writes: VecDeque<Write>,
}

impl Script {
    /// About `count` records and events, the records of up to `size_bits` bits.
    pub fn new(rng: &mut Rng, subpartitions: usize, alignment: usize, count: usize, size_bits: u32) -> Self {
        Self::after(rng, vec![Vec::new(); subpartitions], 0, alignment, count, size_bits)
    }

    /// The same, for a writer that finds `items` written, and no barrier above `barriers`.
    pub fn after(
        rng: &mut Rng,
        items: Vec<Vec<Item>>,
        barriers: u64,
        alignment: usize,
        count: usize,
        size_bits: u32,
    ) -> Self {
        let (subpartitions, written_items) = (items.len(), items.iter().map(Vec::len).collect());
        let mut script = Self { items, barriers, written_items, times: Vec::new(), writes: VecDeque::new() };
        for _ in 0..count {
            let (subpartition, bits) = (rng.usize(..subpartitions), rng.u32(..=size_bits));
            let mut payload = vec![rng.u8(..); rng.usize(..1 << bits)];
            let noise_bytes = if rng.bool() { payload.len() } else { payload.len().min(8) };
            rng.fill(&mut payload[..noise_bytes]);
            match rng.usize(..20) {
                0 => {
                    script.barriers += 1;
                    (0..subpartitions)
                        .for_each(|each| script.push(each, Item::barrier(script.barriers), None));
                }
                1 => script.push(subpartition, Item::plain(tag::WATERMARK, rng.u64(..)), None),
                2 => {
                    payload.truncate(16 << 10);
                    script.push(subpartition, Item::Event { tag: tag::USER, value: 0, body: payload }, None);
                }
                kind => {
                    let record = framed(&payload, rng.bool().then(|| rng.i64(..)), alignment);
                    let given_up_at = if kind == 3 { rng.usize(1..=record.len()) } else { record.len() };
                    let in_parts = record.len() > 4096 && kind < 8;
                    script.push(subpartition, Item::Record(record), in_parts.then_some((0, given_up_at)));
                }
            }
        }
        (0..subpartitions).for_each(|each| script.push(each, Item::plain(tag::END, 0), None));
        script
    }

    fn push(&mut self, subpartition: usize, item: Item, parts: Option<(usize, usize)>) {
        let is_abandoned =
            matches!((&item, parts), (Item::Record(record), Some((_, most))) if most < record.len());
        self.items[subpartition].extend((!is_abandoned).then(|| item.clone()));
        self.writes.push_back(Write { subpartition, item, parts });
        if is_abandoned {
            self.writes.push_back(Write { subpartition, item: Item::plain(tag::ABANDON, 0), parts: None });
        }
    }

    /// The clock has come to `time_ms`.
    pub fn note_time(&mut self, time_ms: u64) {
        let mut begun = self.written_items.clone();
        if let Some(Write { subpartition, parts: Some((1.., _)), .. }) = self.writes.front() {
            begun[*subpartition] += 1;
        }
        self.times.push((Position::at_time(UNIX_EPOCH + Duration::from_millis(time_ms)), begun));
    }

    pub fn is_written(&self) -> bool {
        self.writes.is_empty()
    }

    /// Writes the next item, or a part of it. False if there is none, or no room.
    pub fn step(&mut self, writer: &mut Writer, alignment: usize) -> bool {
        let Some(Write { subpartition, item, parts }) = self.writes.front_mut() else { return false };
        let target = Target::Subpartition(*subpartition);
        let is_done = match (item, parts) {
            (Item::Event { tag, value, body }, _) => {
                let event = RawEvent { tag: *tag, value: *value, body, room: EventRoom::Reserved };
                writer.write_event(target, event).map(|()| true)
            }
            (Item::Record(record), None) => writer.claim(target, record.len()).map(|mut claim| {
                claim.bytes().copy_from_slice(record);
                claim.commit();
                true
            }),
            (Item::Record(record), Some((written, most))) => {
                let end = if *most < record.len() { *most / alignment * alignment } else { *most };
                if *written == end {
                    Ok(true)
                } else {
                    writer.claim_part(target, end - *written).map(|mut claim| {
                        let len = claim.bytes().len();
                        claim.bytes().copy_from_slice(&record[*written..][..len]);
                        *written += len;
                        claim.commit_part((record.len() - *written) as u32);
                        false
                    })
                }
            }
        };
        if is_done == Ok(true) {
            let Write { subpartition, item, .. } = self.writes.pop_front().unwrap();
            let written = &mut self.written_items[subpartition];
            // Neither an abandoned record nor the event that abandons it is an item.
            *written += usize::from(self.items[subpartition].get(*written) == Some(&item));
        }
        is_done.is_ok()
    }
}
