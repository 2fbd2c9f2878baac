//! A disk in memory. It can fill up, fail a sync, and show what a power cut might leave of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use tidegate_transport::store::{Segment, SegmentFiles, SyncWork, UNSYNCED_SEGMENTS};
use tidegate_transport::{Error, ErrorExt};

const SECTOR_BYTES: usize = 512;

pub type Segments = BTreeMap<u64, Vec<u8>>;

/// What a store has been asked and has answered, which binds it after a power cut.
#[derive(Clone, Default)]
pub struct Promises {
    /// For each subpartition, how many of its items were reported durable.
    pub durable_items: Vec<usize>,
    /// The checkpoints before which it may free.
    pub checkpoints: BTreeSet<u64>,
}

/// What a power cut has left.
#[derive(Clone)]
pub struct Wreck {
    pub segments: Segments,
    pub promises: Promises,
    /// Whether any segment had been freed by then.
    pub has_freed: bool,
    /// Whether the note of a hold is there.
    pub is_held: bool,
}

#[derive(Clone, Default)]
pub struct Disk {
    /// The time of day.
    pub now_ms: u64,
    pub reads: usize,
    /// The least time since its last write at which a segment was freed.
    pub least_freed_age_ms: Option<u64>,
    /// What a program sees, and so what a kill would leave.
    pub segments: Segments,
    /// It takes this many more bytes, and then writes fail.
    pub room_bytes: Option<usize>,
    /// So many syncs of a file succeed, and then one fails.
    pub good_syncs: Option<usize>,
    pub promises: Promises,
    /// The least that was durable of the other segments when one was freed.
    pub least_kept_bytes: Option<usize>,
    /// Chooses when the power is cut, and what is lost. Without it the power stays on.
    pub power: Option<Rng>,
    /// A cut at one of the moments so far, each as likely as the next.
    pub wreck: Option<Wreck>,
    /// The note of a hold, as a program sees it.
    pub is_held: bool,
    is_note_synced: bool,
    moments: usize,
    modified_ms: BTreeMap<u64, u64>,
    synced_lens: BTreeMap<u64, usize>,
    synced_names: BTreeSet<u64>,
    /// Files whose removal has not been synced.
    removed: Segments,
    /// The file whose sync failed. As on Linux, later syncs succeed and do not write what was lost.
    spoiled: Option<u64>,
}

impl Disk {
    /// A disk on which `segments` are durable.
    pub fn holding(segments: Segments) -> Self {
        let synced_lens = segments.iter().map(|(&number, bytes)| (number, bytes.len())).collect();
        Self { synced_lens, synced_names: segments.keys().copied().collect(), segments, ..Self::default() }
    }

    pub fn list(&self) -> Vec<Segment> {
        let segment = |(&number, bytes): (&u64, &Vec<u8>)| Segment {
            number,
            len: bytes.len() as u64,
            modified_ms: self.now_ms,
        };
        self.segments.iter().map(segment).collect()
    }

    /// The first `items` of `subpartition` have been reported durable.
    pub fn promise(&mut self, subpartition: usize, items: usize) {
        let promised = &mut self.promises.durable_items;
        if items > promised.get(subpartition).map_or(0, |items| *items) {
            promised.resize(promised.len().max(subpartition + 1), 0);
            promised[subpartition] = items;
            self.pass_moment();
        }
    }

    /// Each name, sector and note that is not synced is lost or not, whatever becomes of the others.
    pub fn cut_power(&self, rng: &mut Rng) -> Wreck {
        let mut segments = Segments::new();
        for (&number, bytes) in self.segments.iter().chain(&self.removed) {
            let is_certain = self.synced_names.contains(&number) && !self.removed.contains_key(&number);
            if !is_certain && rng.bool() {
                continue;
            }
            let (mut bytes, synced_len) =
                (bytes.clone(), self.synced_lens.get(&number).map_or(0, |len| *len));
            if rng.bool() {
                bytes.truncate(rng.usize(synced_len..=bytes.len()));
            }
            let odds = 1 << rng.usize(..8);
            for sector in bytes[synced_len..].chunks_mut(SECTOR_BYTES) {
                if rng.usize(..odds) == 0 {
                    sector.fill(0);
                }
            }
            segments.insert(number, bytes);
        }
        let is_held = self.is_note_synced || self.is_held && rng.bool();
        Wreck {
            segments,
            promises: self.promises.clone(),
            has_freed: self.least_kept_bytes.is_some(),
            is_held,
        }
    }

    /// Forgets the moments so far.
    pub fn restart_power(&mut self, rng: Rng) {
        (self.power, self.wreck, self.moments) = (Some(rng), None, 0);
    }

    /// The power may be cut now.
    pub fn pass_moment(&mut self) {
        let Some(mut rng) = self.power.take() else { return };
        self.moments += 1;
        if rng.usize(..self.moments) == 0 {
            self.wreck = Some(self.cut_power(&mut rng));
        }
        self.power = Some(rng);
    }

    fn sync_file(&mut self, Segment { number, len, .. }: Segment) -> io::Result<()> {
        let fails = self.good_syncs == Some(0);
        self.good_syncs = self.good_syncs.and_then(|count| count.checked_sub(1));
        if fails {
            self.spoiled = Some(number);
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if self.spoiled != Some(number) {
            self.synced_lens.insert(number, len as usize);
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct MemoryFiles(pub Arc<Mutex<Disk>>);

impl SegmentFiles for MemoryFiles {
    fn name_of(&self, number: u64) -> String {
        format!("segment {number}")
    }

    fn now_ms(&self) -> u64 {
        self.0.lock().unwrap().now_ms
    }

    fn append(&mut self, number: u64, offset: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        let Disk { segments, room_bytes, synced_lens, modified_ms, now_ms, .. } =
            &mut *self.0.lock().unwrap();
        modified_ms.insert(number, *now_ms);
        if offset == 0 {
            synced_lens.remove(&number);
        }
        let unsynced =
            segments.range(..number).filter(|(number, bytes)| synced_lens.get(number) != Some(&bytes.len()));
        assert!((unsynced.count() as u64) < UNSYNCED_SEGMENTS, "too many descriptors are open");
        let segment = segments.entry(number).or_default();
        assert_eq!(segment.len() as u64, offset);
        for part in parts {
            let len = part.len().min(room_bytes.unwrap_or(usize::MAX));
            segment.extend_from_slice(&part[..len]);
            *room_bytes = room_bytes.map(|room| room - len);
            if len < part.len() {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
        }
        Ok(())
    }

    fn read(&mut self, number: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut disk = self.0.lock().unwrap();
        disk.reads += 1;
        let segment = disk.segments.get(&number).ok_or(io::ErrorKind::NotFound)?;
        let range = offset as usize..offset as usize + bytes.len();
        bytes.copy_from_slice(segment.get(range).ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn remove(&mut self, number: u64) -> io::Result<()> {
        let disk = &mut *self.0.lock().unwrap();
        disk.removed.extend(disk.segments.remove_entry(&number));
        // A log is deleted, and a wrecked end dropped, with the newest segment first.
        let is_freed =
            disk.segments.range(number..).next().is_some() && disk.segments.range(..number).next().is_none();
        if is_freed {
            let age_ms = disk.modified_ms.get(&number).map(|modified_ms| disk.now_ms - modified_ms);
            disk.least_freed_age_ms = age_ms.into_iter().chain(disk.least_freed_age_ms).min();
            let named =
                disk.synced_lens.range(number + 1..).filter(|(later, _)| disk.synced_names.contains(later));
            let kept_bytes: usize = named.map(|(_, len)| len).sum();
            disk.least_kept_bytes = Some(kept_bytes.min(disk.least_kept_bytes.unwrap_or(usize::MAX)));
        }
        disk.pass_moment();
        Ok(())
    }

    fn remove_rest(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// It makes durable only what was there when it was asked for.
    fn sync(&mut self, unsynced: &[Segment], _: &[Segment]) -> SyncWork {
        let names = BTreeSet::from_iter(self.0.lock().unwrap().segments.keys().copied());
        let (files, unsynced, is_held) = (self.clone(), unsynced.to_vec(), self.is_held());
        Box::new(move || {
            let mut disk = files.0.lock().unwrap();
            for segment in unsynced {
                disk.sync_file(segment).map_err(|error| Error::os("sync", &error))?;
                disk.pass_moment();
            }
            disk.removed.retain(|number, _| names.contains(number));
            disk.synced_names = names;
            disk.is_note_synced |= is_held;
            Ok(())
        })
    }

    fn mark_held(&mut self) -> bool {
        !std::mem::replace(&mut self.0.lock().unwrap().is_held, true)
    }

    fn is_held(&self) -> bool {
        self.0.lock().unwrap().is_held
    }

    fn stop_writing(&mut self) {}
}
