//! Announces barriers and cancel markers to the consumers that are too far behind to find them in their rings.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tidegate_shm::Chunk;

use crate::channel::announcement::Announcement;
use crate::record::{barrier_flags, tag};

/// A barrier or a cancel marker in the log.
struct Marker {
    /// The subpartition's offset after it.
    offset: u64,
    flags: u8,
    body: Arc<[u8]>,
}

/// Keeps each subpartition's last barrier and last cancel marker. A newer one makes those before it moot.
#[derive(Default)]
pub(super) struct Announcer {
    last: HashMap<usize, [Option<Marker>; 2]>,
    has_end_of_data: HashSet<usize>,
    /// Subpartitions share it while their markers are the same.
    last_body: Arc<[u8]>,
}

impl Announcer {
    /// The writer's event has been staged, and ends at `offset`.
    pub(super) fn observe(&mut self, subpartition: usize, offset: u64, event: Chunk, body: &[u8]) {
        let id = event.value.to_le_bytes();
        let (flags, body) = match event.tag {
            tag::END_OF_DATA => {
                self.has_end_of_data.insert(subpartition);
                return;
            }
            tag::CANCEL => (barrier_flags::CANCEL, &id[..]),
            tag::BARRIER if self.has_end_of_data.contains(&subpartition) => {
                (barrier_flags::from_value(event.value) | barrier_flags::AFTER_END_OF_DATA, body)
            }
            tag::BARRIER => (barrier_flags::from_value(event.value), body),
            _ => return,
        };
        if *self.last_body != *body {
            self.last_body = body.into();
        }
        let marker = Marker { offset, flags, body: self.last_body.clone() };
        self.last.entry(subpartition).or_default()[usize::from(event.tag == tag::CANCEL)] = Some(marker);
    }

    /// What lies beyond `known`, an offset in `subpartition`, which is then moved past it.
    pub(super) fn news(&self, subpartition: usize, known: &mut u64) -> Vec<Announcement> {
        let from = *known;
        let markers = self.last.get(&subpartition).into_iter().flatten().flatten();
        let announce = |Marker { offset, flags, body }: &Marker| {
            *known = (*known).max(*offset);
            Announcement { body: body.to_vec(), position: *offset, flags: *flags }
        };
        markers.filter(|marker| marker.offset > from).map(announce).collect()
    }
}
