//! The segment files of one log. Everything that touches a disk is here.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use sha2::{Digest, Sha256};

use crate::{Error, ErrorExt, ErrorKind, Result};

const SEGMENT_SUFFIX: &str = ".segment";
const STEM_DIGITS: usize = 32;
/// How many segments stay open for reading.
const OPEN_SEGMENTS: usize = 8;
/// The most that one call writes. For more, the kernel looks for huge pages to cache it in, which can be slow.
const WRITE_BYTES: usize = 1 << 20;
/// From this size on, an append is faster if its blocks are allocated in one call beforehand.
const ALLOCATE_BYTES: usize = 256 << 10;

/// Makes what was appended durable. It may block for long, so it runs on a thread of its own.
pub type SyncJob = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// One segment file.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// Segments are numbered from 0 in the order of their writing.
    pub number: u64,
    /// Its size.
    pub len: u64,
}

/// Holds the segments of one log: a folder on disk, or memory in the simulation.
pub trait SegmentFiles: Send {
    /// Segment `number` as errors name it.
    fn name_of(&self, number: u64) -> String;

    /// Writes all of `parts` at the end of segment `number`, which is at `offset`. At 0 it creates the segment.
    fn append(&mut self, number: u64, offset: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()>;

    /// Fills `bytes` from `offset` of segment `number`.
    fn read(&mut self, number: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Removes segment `number`.
    fn remove(&mut self, number: u64) -> io::Result<()>;

    /// Removes whatever is left once every segment is removed.
    fn remove_rest(&mut self) -> io::Result<()>;

    /// No more will be appended. The job makes the segments of these numbers durable.
    fn finish(&mut self, numbers: Vec<u64>) -> SyncJob;
}

/// A log in a folder that other logs may share. Its files are named by a hash of the partition's name.
pub(super) struct DiskFiles {
    folder: PathBuf,
    stem: String,
    /// A writer locks it exclusively, and a node that serves the folder shares it.
    lock: Option<File>,
    appending: Option<File>,
    /// Most recently used first.
    reading: VecDeque<(u64, File)>,
    /// How many folders were created for it, from its own upwards.
    new_folders: usize,
}

/// The segments of each log in `folder`, in order, by the stem of their names.
fn list(folder: &Path) -> io::Result<BTreeMap<String, Vec<u64>>> {
    let mut logs = BTreeMap::<_, Vec<_>>::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        if let Some((stem, number)) =
            name.to_str().and_then(|name| name.strip_suffix(SEGMENT_SUFFIX)?.split_once('-'))
            && stem.len() == STEM_DIGITS
            && stem.bytes().all(|digit| digit.is_ascii_hexdigit())
            && let Ok(number) = number.parse::<u64>()
            && name.to_str() == Some(&segment_name(stem, number))
        {
            logs.entry(stem.to_owned()).or_default().push(number);
        }
    }
    logs.values_mut().for_each(|numbers| numbers.sort_unstable());
    Ok(logs)
}

fn segment_name(stem: &str, number: u64) -> String {
    format!("{stem}-{number:010}{SEGMENT_SUFFIX}")
}

/// Without the flag, opening a named pipe that someone put in a file's place would never return.
fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600).custom_flags(libc::O_NONBLOCK);
    options
}

impl DiskFiles {
    fn new(folder: &Path, stem: String) -> io::Result<Self> {
        let folder = std::path::absolute(folder)?;
        Ok(Self { folder, stem, lock: None, appending: None, reading: VecDeque::new(), new_folders: 0 })
    }

    /// Takes the place for a new log of `partition`. With `replace`, an older one is removed.
    pub(super) fn create(folder: &Path, partition: &str, replace: bool) -> Result<Self> {
        let what = format!("partition \"{partition}\" in {}", folder.display());
        let failed = |error| Error::os(format_args!("store {what}"), &error);
        let hash =
            u128::from_be_bytes(*Sha256::digest(partition).first_chunk().expect("SHA-256 has 32 bytes"));
        let mut files = Self::new(folder, format!("{hash:0STEM_DIGITS$x}")).map_err(failed)?;
        files.new_folders = files.folder.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&files.folder).map_err(failed)?;
        let lock = options().read(true).write(true).create(true).open(files.lock_path()).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::invalid(format!("cannot store {what}: another writer has it, or a node serves it"))
            }
            TryLockError::Error(error) => failed(error),
        })?;
        files.lock = Some(lock);
        let older = list(folder).map_err(failed)?.remove(&files.stem).unwrap_or_default();
        if !older.is_empty() && !replace {
            let advice = "use another folder or name, or ask to replace it";
            return Err(Error::invalid(format!("cannot store {what}: it is stored there already; {advice}")));
        }
        // The newest goes first, so that a crash cannot leave what looks like a finished partition.
        older.into_iter().rev().try_for_each(|number| files.remove(number)).map_err(failed)?;
        Ok(files)
    }

    /// Every log in `folder`, with its segments.
    pub(super) fn open_all(folder: &Path) -> Result<Vec<(Self, Vec<Segment>)>> {
        let failed = |error| Error::os(format_args!("serve {}", folder.display()), &error);
        let mut locked = Vec::new();
        for stem in list(folder).map_err(failed)?.into_keys() {
            let mut files = Self::new(folder, stem).map_err(failed)?;
            match options().read(true).open(files.lock_path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                lock => files.lock = Some(lock.map_err(failed)?),
            }
            match files.lock.as_ref().map_or(Ok(()), File::try_lock_shared) {
                Ok(()) => locked.push(files),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) => {
                    let cause = "a partition there is still being written; read it from its writer's node";
                    return Err(Error::invalid(format!("cannot serve {}: {cause}", folder.display())));
                }
            }
        }
        // A writer may have added segments before it let go of its lock.
        let mut logs = list(folder).map_err(failed)?;
        locked.retain(|files| logs.contains_key(&files.stem));
        if locked.is_empty() {
            let message = format!("cannot serve {}: no partition is stored there", folder.display());
            return Err(Error::new(ErrorKind::PartitionNotFound, message));
        }
        let with_segments = |files: Self| {
            let segment = |number| Ok(Segment { number, len: fs::metadata(files.path(number))?.len() });
            let segments =
                logs.remove(&files.stem).into_iter().flatten().map(segment).collect::<io::Result<_>>();
            Ok((files, segments.map_err(failed)?))
        };
        locked.into_iter().map(with_segments).collect()
    }

    fn lock_path(&self) -> PathBuf {
        self.folder.join(format!("{}.lock", self.stem))
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(segment_name(&self.stem, number))
    }
}

/// Passes an outcome on, unless it only says that the file is gone.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Writes up to [`WRITE_BYTES`] from the front of `parts`.
fn write_front(file: &mut File, parts: &[IoSlice<'_>]) -> io::Result<usize> {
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
        self.path(number).display().to_string()
    }

    fn append(&mut self, number: u64, offset: u64, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        tidegate_shm::check_file_bytes(offset as usize + len)?;
        if offset == 0 {
            self.appending = Some(options().write(true).create_new(true).open(self.path(number))?);
        }
        let file = self.appending.as_mut().expect("a segment is created before it is appended to");
        if len >= ALLOCATE_BYTES {
            // Not every file system can, and the write reports a full disk.
            let _ = fallocate(&*file, FallocateFlags::FALLOC_FL_KEEP_SIZE, offset as _, len as _);
        }
        while !parts.is_empty() {
            match write_front(file, parts) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => IoSlice::advance_slices(&mut parts, len),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn read(&mut self, number: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let open = self.reading.iter().position(|(open, _)| *open == number);
        let (_, file) = match open.and_then(|index| self.reading.remove(index)) {
            Some(open) => open,
            None => (number, options().read(true).open(self.path(number))?),
        };
        let outcome = file.read_exact_at(bytes, offset);
        self.reading.push_front((number, file));
        self.reading.truncate(OPEN_SEGMENTS);
        outcome
    }

    fn remove(&mut self, number: u64) -> io::Result<()> {
        self.reading.retain(|(open, _)| *open != number);
        unless_gone(fs::remove_file(self.path(number)))
    }

    fn remove_rest(&mut self) -> io::Result<()> {
        unless_gone(fs::remove_file(self.lock_path()))
    }

    fn finish(&mut self, numbers: Vec<u64>) -> SyncJob {
        // Other nodes may serve it from now on. If the lock cannot be changed, they are refused as before.
        self.lock.iter().for_each(|lock| _ = lock.try_lock_shared());
        let last = self.appending.take();
        let mut paths = Vec::from_iter(numbers.into_iter().map(|number| self.path(number)));
        let last_path = paths.pop();
        let folders = Vec::from_iter(self.folder.ancestors().take(self.new_folders + 1).map(Path::to_owned));
        Box::new(move || {
            let sync = |path: &PathBuf| options().read(true).open(path)?.sync_all();
            // The older ones may be freed meanwhile. The last never is, so it must still have its name.
            paths.iter().try_for_each(|path| unless_gone(sync(path)))?;
            last.iter().try_for_each(File::sync_data)?;
            last_path.iter().chain(&folders).try_for_each(sync)
        })
    }
}
