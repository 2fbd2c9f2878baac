//! The one unlinked file in which a node puts records together that do not go on the heap.
//!
//! Each record has a range of its own, so any number of them take one descriptor.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{Mmap, MmapOptions};
use nix::fcntl::{FallocateFlags, fallocate};
use tidegate_shm::ProcessBound;
use tidegate_shm::check_file_bytes;
use tidegate_transport::lock;

/// Ranges are multiples of this, so that no two share a page or a block, whatever the host's sizes.
const GRAIN_BYTES: u64 = 64 << 10;

struct SpillFile {
    file: File,
    /// The start and the end of each gap between the ranges in use. The last has no end.
    free: Mutex<BTreeMap<u64, u64>>,
}

/// A node's spill file, which is open only while a record is in it.
#[derive(Default)]
pub(crate) struct Spill(Mutex<Weak<SpillFile>>);

impl Spill {
    /// Sets room for `len` bytes aside. It makes a file in `dir` if none is open, or if the open one
    /// would outgrow the process's limit on a file's size.
    pub(crate) fn reserve(&self, dir: &Path, len: usize) -> io::Result<SpillRange> {
        check_file_bytes(len)?;
        let mut open = lock(&self.0);
        let fits = |taken: &SpillRange| check_file_bytes(taken.range.start as usize + len).is_ok();
        if let Some(range) = open.upgrade().map(|owner| owner.reserve(len)).filter(fits) {
            return Ok(range);
        }
        // It has no name. Its link count cannot confirm that: gVisor and NFS report 1 for an unlinked file.
        let file = tempfile::tempfile_in(dir)?;
        let owner = Arc::new(SpillFile { file, free: Mutex::new([(0, u64::MAX)].into()) });
        *open = Arc::downgrade(&owner);
        Ok(owner.reserve(len))
    }
}

impl SpillFile {
    /// Takes the first gap that is large enough.
    fn reserve(self: Arc<Self>, len: usize) -> SpillRange {
        let size_bytes = (len as u64).next_multiple_of(GRAIN_BYTES);
        let mut free = lock(&self.free);
        let (&start, &end) =
            free.iter().find(|(start, end)| *end - *start >= size_bytes).expect("the last gap has no end");
        free.remove(&start);
        if start + size_bytes < end {
            free.insert(start + size_bytes, end);
        }
        drop(free);
        SpillRange { owner: self, range: start..start + size_bytes, written_bytes: 0 }
    }
}

/// One record's part of the file. Dropping it gives the disk space back.
pub(crate) struct SpillRange {
    owner: Arc<SpillFile>,
    range: Range<u64>,
    written_bytes: usize,
}

impl SpillRange {
    /// Written, not mapped, so that a full disk is an error and not a SIGBUS.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let offset = self.range.start + self.written_bytes as u64;
        assert!(offset + bytes.len() as u64 <= self.range.end, "a record outgrew its range");
        self.owner.file.write_all_at(bytes, offset)?;
        self.written_bytes += bytes.len();
        Ok(())
    }

    pub(crate) fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    /// Fills `bytes` with the first of those written.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.owner.file.read_exact_at(bytes, self.range.start)
    }

    /// Maps what was written.
    pub(crate) fn map(self) -> io::Result<MappedRange> {
        // SAFETY: the file has no name and never shrinks, and only this value could write the range,
        // which is not reused until the mapping is gone.
        let map = unsafe {
            MmapOptions::new().offset(self.range.start).len(self.written_bytes).map(&self.owner.file)
        }?;
        Ok(MappedRange { map, _range: ProcessBound::new(self) })
    }
}

impl Drop for SpillRange {
    fn drop(&mut self) {
        let Range { mut start, mut end } = self.range;
        // Where the file system cannot punch holes, the next record uses the space again.
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.owner.file, flags, start as _, (end - start) as _);
        let mut free = lock(&self.owner.free);
        end = free.remove(&end).unwrap_or(end);
        start = free
            .range(..start)
            .next_back()
            .filter(|(_, end)| **end == start)
            .map_or(start, |(start, _)| *start);
        free.insert(start, end);
    }
}

pub(crate) struct MappedRange {
    /// Dropped before the range.
    map: Mmap,
    /// A forked child must not free what its parent still reads.
    _range: ProcessBound<SpillRange>,
}

impl AsRef<[u8]> for MappedRange {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_that_come_and_go_stay_apart_and_leave_no_gaps() {
        let (spill, mut rng) = (Spill::default(), fastrand::Rng::with_seed(1));
        let first = spill.reserve(&std::env::temp_dir(), 1).unwrap();
        let mut records = Vec::new();
        for byte in 0..=u8::MAX {
            let bytes = vec![byte; rng.usize(1..200_000)];
            let mut range = spill.reserve(Path::new("unused while a file is open"), bytes.len()).unwrap();
            bytes.chunks(50_000).for_each(|part| range.append(part).unwrap());
            records.push((range.map().unwrap(), bytes));
            if records.len() > 8 {
                let (mapped, bytes) = records.swap_remove(rng.usize(..records.len()));
                assert!(mapped.as_ref() == bytes);
            }
        }
        assert!(first.owner.file.metadata().unwrap().len() < 4 << 20);
        drop(records);
        assert_eq!(Vec::from_iter(lock(&first.owner.free).clone()), [(GRAIN_BYTES, u64::MAX)]);
        drop(first);
        assert!(lock(&spill.0).upgrade().is_none());
    }
}
