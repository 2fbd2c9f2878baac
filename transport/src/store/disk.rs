//! The segment files of one log, in a folder that other logs may share.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, IoSlice, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use nix::fcntl::{FallocateFlags, fallocate};
use tidegate_shm::CloseOnFork;

use super::files::{Segment, SegmentFiles, SyncWork};
use super::folder::{self, FileId, FileStatus, LogPaths, options, unless_gone};
use super::format::{LogHeader, SEGMENT_HEADER_BYTES};
use crate::channel::unix_ms;
use crate::node::registry::{NameDigest, digest};
use crate::{Error, ErrorExt, Result, limits};

/// How many segments stay open for reading.
const OPEN_SEGMENTS: usize = 8;
/// The most that one call writes. For more, the kernel looks for huge pages to cache it in, which can be slow.
const WRITE_BYTES: usize = 1 << 20;
/// From this size on, an append is faster if its blocks are allocated in one call beforehand.
const ALLOCATE_BYTES: usize = 256 << 10;

/// A forked child keeps none of the files open. It would hold the lock, and the disk space of what is freed.
pub(super) struct DiskFiles {
    paths: LogPaths,
    /// A writer locks it exclusively, and a node that serves the folder shares it.
    lock: Option<CloseOnFork<File>>,
    /// The files that are this log's, by their numbers.
    ids: BTreeMap<u64, FileId>,
    /// The newest segment that was written here, and the older ones that await their sync. The kernel
    /// promises to report a failed write-back only to a descriptor that was open when it failed.
    written: BTreeMap<u64, Arc<CloseOnFork<File>>>,
    /// Most recently used first.
    reading: VecDeque<(u64, CloseOnFork<File>)>,
    /// Since the last sync a file was created or removed.
    has_new_names: bool,
    has_synced: bool,
    /// The lock file, if it was marked since the last sync.
    marked: Option<File>,
}

/// A log that was found in a folder, and its segments.
pub(super) type FoundLog = (DiskFiles, Vec<Segment>);

impl DiskFiles {
    fn new(paths: LogPaths, lock: Option<CloseOnFork<File>>) -> Self {
        let (ids, written, reading) = Default::default();
        Self { paths, lock, ids, written, reading, has_new_names: true, has_synced: false, marked: None }
    }

    /// Takes the lock for writing the log of `partition`. Unless it `may_exist`, segments of it are an error.
    pub(super) fn lock(folder: &Path, partition: &str, may_exist: bool) -> Result<FoundLog> {
        let what = format!("partition \"{partition}\" in {}", folder.display());
        let failed = |error| Error::os(format_args!("store {what}"), &error);
        let paths =
            LogPaths { folder: std::path::absolute(folder).map_err(failed)?, digest: digest(partition) };
        DirBuilder::new().recursive(true).mode(0o700).create(&paths.folder).map_err(failed)?;
        let lock = options().read(true).write(true).create(true).open(paths.lock()).map_err(failed)?;
        let lock = CloseOnFork::new(lock);
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::invalid(format!("cannot store {what}: another writer has it, or a node serves it"))
            }
            TryLockError::Error(error) => failed(error),
        })?;
        let older = folder::list(&paths.folder).map_err(failed)?.remove(&paths.digest).unwrap_or_default();
        if !older.is_empty() && !may_exist {
            let advice = "use another folder or name, or ask to append to it or to replace it";
            return Err(Error::invalid(format!("cannot store {what}: it is stored there already; {advice}")));
        }
        let mut files = Self::new(paths, Some(lock));
        files.adopt(&older).map(|segments| (files, segments))
    }

    /// Every log in `folder`, or why it cannot be served.
    pub(super) fn open_all(folder: &Path) -> Result<Vec<(NameDigest, Result<FoundLog>)>> {
        let failed = |error| Error::os(format_args!("serve {}", folder.display()), &error);
        let folder = std::path::absolute(folder).map_err(failed)?;
        let share = |(digest, numbers): (NameDigest, Vec<u64>)| {
            (digest, Self::share(LogPaths { folder: folder.clone(), digest }, numbers[numbers.len() / 2]))
        };
        let shared = Vec::from_iter(folder::list(&folder).map_err(failed)?.into_iter().map(share));
        // A writer may have added segments before it let go of its lock.
        let logs = folder::list(&folder).map_err(failed)?;
        let adopt = |(digest, files): (NameDigest, Result<Self>)| {
            let numbers = logs.get(&digest)?;
            Some((digest, files.and_then(|mut files| files.adopt(numbers).map(|segments| (files, segments)))))
        };
        Ok(shared.into_iter().filter_map(adopt).collect())
    }

    /// Shares a log's lock. If its writer has that, the error takes the partition's name from segment `number`.
    fn share(paths: LogPaths, number: u64) -> Result<Self> {
        let failed = |error| Error::os(format_args!("lock {}", paths.lock().display()), &error);
        let lock =
            unless_gone(options().read(true).open(paths.lock())).map_err(failed)?.map(CloseOnFork::new);
        match lock.as_deref().map_or(Ok(()), File::try_lock_shared) {
            Ok(()) => Ok(Self::new(paths, lock)),
            Err(TryLockError::Error(error)) => Err(failed(error)),
            Err(TryLockError::WouldBlock) => {
                let what = match partition_name(&paths, number) {
                    Some(name) => format!("partition \"{name}\" in {}", paths.folder.display()),
                    None => paths.segment(number).display().to_string(),
                };
                let cause =
                    "it was still being written; read it from its writer's node, or serve the folder again";
                Err(Error::invalid(format!("cannot serve {what}: {cause}")))
            }
        }
    }

    /// Takes the segments of these numbers, which another writer has left, as this log's.
    fn adopt(&mut self, numbers: &[u64]) -> Result<Vec<Segment>> {
        let adopt = |&number| {
            let path = self.paths.segment(number);
            let FileStatus { id, len, modified } = FileStatus::at(&path)
                .map_err(|error| Error::os(format_args!("read {}", path.display()), &error))?;
            self.ids.insert(number, id);
            Ok(Segment { number, len, modified_ms: unix_ms(modified) })
        };
        numbers.iter().map(adopt).collect()
    }

    fn create_segment(&mut self, number: u64) -> io::Result<()> {
        // Otherwise a writer whose folder was removed would add its files to the next log of its name.
        if let Some((&last, id)) = self.ids.last_key_value()
            && id.len_at(&self.paths.segment(last))?.is_none()
        {
            return Err(io::Error::other("the file before it was removed or replaced"));
        }
        let file = options().read(true).append(true).create_new(true).open(self.paths.segment(number))?;
        self.ids.insert(number, FileId::of(&file)?);
        self.written.insert(number, Arc::new(CloseOnFork::new(file)));
        self.has_new_names = true;
        Ok(())
    }

    fn expected(&self, segment: &Segment) -> ExpectedFile {
        ExpectedFile {
            path: self.paths.segment(segment.number),
            id: self.ids[&segment.number],
            len: segment.len,
        }
    }
}

fn partition_name(paths: &LogPaths, number: u64) -> Option<String> {
    let (file, mut bytes) = (options().read(true).open(paths.segment(number)).ok()?, Vec::new());
    file.take((SEGMENT_HEADER_BYTES + limits::NAME_BYTES) as u64).read_to_end(&mut bytes).ok()?;
    Some(LogHeader::decode(number, &bytes, true).ok()?.name)
}

/// Writes up to [`WRITE_BYTES`] from the front of `parts`.
fn write_front(mut file: &File, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    let mut left = WRITE_BYTES;
    let front = parts.iter().map_while(|part| {
        let len = (left > 0).then_some(part.len().min(left))?;
        left -= len;
        Some(IoSlice::new(&part[..len]))
    });
    file.write_vectored(&Vec::from_iter(front))
}

impl SegmentFiles for DiskFiles {
    fn name_of(&self, number: u64) -> String {
        self.paths.segment(number).display().to_string()
    }

    fn now_ms(&self) -> u64 {
        unix_ms(SystemTime::now())
    }

    fn append(&mut self, number: u64, offset: u64, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        tidegate_shm::check_file_bytes(offset as usize + len)?;
        if offset == 0 {
            self.create_segment(number)?;
        }
        let mut file: &File = &self.written[&number];
        if len >= ALLOCATE_BYTES {
            // Not every file system can, and the write reports a full disk.
            let _ = fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, offset as _, len as _);
        }
        while !parts.is_empty() {
            match write_front(file, parts) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => IoSlice::advance_slices(&mut parts, len),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        // The file is in append mode, so this is where it really ends.
        if file.stream_position()? != offset + len as u64 {
            return Err(io::Error::other("something else has changed its size"));
        }
        Ok(())
    }

    fn read(&mut self, number: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if let Some(file) = self.written.get(&number) {
            return file.read_exact_at(bytes, offset);
        }
        let open = self.reading.iter().position(|(open, _)| *open == number);
        let (_, file) = match open.and_then(|index| self.reading.remove(index)) {
            Some(open) => open,
            None => (number, CloseOnFork::new(options().read(true).open(self.paths.segment(number))?)),
        };
        let outcome = file.read_exact_at(bytes, offset);
        self.reading.push_front((number, file));
        self.reading.truncate(OPEN_SEGMENTS);
        outcome
    }

    fn remove(&mut self, number: u64) -> io::Result<()> {
        self.ids.get(&number).map_or(Ok(()), |id| id.remove_at(&self.paths.segment(number)))?;
        self.reading.retain(|(open, _)| *open != number);
        self.written.remove(&number);
        self.ids.remove(&number);
        self.has_new_names = true;
        Ok(())
    }

    fn remove_rest(&mut self) -> io::Result<()> {
        let Some(lock) = &self.lock else { return Ok(()) };
        FileId::of(lock)?.remove_at(&self.paths.lock())
    }

    fn sync(&mut self, unsynced: &[Segment], synced: &[Segment]) -> SyncWork {
        let sync = DiskSync {
            folder: self.paths.folder.clone(),
            marked: self.marked.take(),
            syncs_names: std::mem::take(&mut self.has_new_names),
            // The path is synced with the log's first bytes, and again when the whole log is checked.
            syncs_path: !unsynced.is_empty() && !std::mem::replace(&mut self.has_synced, true)
                || !synced.is_empty(),
            unsynced: Vec::from_iter(
                unsynced
                    .iter()
                    .map(|segment| (self.expected(segment), self.written.get(&segment.number).cloned())),
            ),
            synced: synced.iter().map(|segment| self.expected(segment)).collect(),
        };
        if let Some(newest) = unsynced.last() {
            self.written = self.written.split_off(&newest.number);
        }
        Box::new(move || sync.run())
    }

    /// The note is the lock file's length. A node that may not write to the folder leaves none.
    fn mark_held(&mut self) -> bool {
        if self.is_held() {
            return false;
        }
        self.marked =
            options().write(true).open(self.paths.lock()).ok().filter(|file| file.set_len(1).is_ok());
        self.marked.is_some()
    }

    fn is_held(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.metadata().is_ok_and(|metadata| metadata.len() > 0))
    }

    fn stop_writing(&mut self) {
        // If the lock cannot be changed, other nodes are refused as before.
        self.lock.iter().for_each(|lock| _ = lock.try_lock_shared());
    }
}

impl Drop for DiskFiles {
    /// A child that is being spawned has a copy of the descriptor for a moment, so closing it would not do.
    fn drop(&mut self) {
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}

/// A segment as its log has written or found it.
struct ExpectedFile {
    path: PathBuf,
    id: FileId,
    /// The newest segment may have grown since.
    len: u64,
}

impl ExpectedFile {
    fn check(&self) -> io::Result<()> {
        match self.id.len_at(&self.path)? {
            None => Err(io::Error::other("it was removed or replaced")),
            Some(len) if len < self.len => Err(io::Error::other("it was shortened")),
            Some(_) => Ok(()),
        }
    }
}

/// The work of [`SegmentFiles::sync`].
struct DiskSync {
    folder: PathBuf,
    marked: Option<File>,
    syncs_names: bool,
    syncs_path: bool,
    /// Each with the descriptor that wrote it. The segments of another writer are opened one at a time.
    unsynced: Vec<(ExpectedFile, Option<Arc<CloseOnFork<File>>>)>,
    synced: Vec<ExpectedFile>,
}

impl DiskSync {
    fn run(mut self) -> Result<()> {
        let failed = |path: &Path, error| Error::os(format_args!("make {} durable", path.display()), &error);
        for (expected, written) in &mut self.unsynced {
            let outcome = match written.take() {
                Some(file) => file.sync_data(),
                None => options()
                    .read(true)
                    .open(&expected.path)
                    .and_then(|file| folder::unless_unsupported(file.sync_data())),
            };
            outcome.map_err(|error| failed(&expected.path, error))?;
        }
        if let Some(lock) = &self.marked {
            lock.sync_data().map_err(|error| failed(&self.folder, error))?;
        }
        if self.syncs_names {
            folder::sync_names(&self.folder).map_err(|error| failed(&self.folder, error))?;
        }
        if self.syncs_path {
            folder::sync_path(&self.folder).map_err(|error| failed(&self.folder, error))?;
        }
        // Syncing a file succeeds even if it has lost its name, so the names are checked last.
        let mut all = self.synced.iter().chain(self.unsynced.iter().map(|(expected, _)| expected));
        all.try_for_each(|expected| expected.check().map_err(|error| failed(&expected.path, error)))
    }
}
