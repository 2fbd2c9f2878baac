//! A folder of logs: the names of their files, whether a name still leads to its file, and syncing names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::unistd::{AccessFlags, access, syncfs};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::node::registry::NameDigest;

/// Where the files of one log lie. Their names start with the digest of the partition's name.
#[derive(Clone)]
pub(super) struct LogPaths {
    /// Absolute, so that a change of the working directory does not move the log.
    pub(super) folder: PathBuf,
    pub(super) digest: NameDigest,
}

impl LogPaths {
    pub(super) fn lock(&self) -> PathBuf {
        self.folder.join(format!("{:032x}.lock", u128::from_be_bytes(self.digest)))
    }

    pub(super) fn segment(&self, number: u64) -> PathBuf {
        self.folder.join(segment_name(self.digest, number))
    }
}

fn segment_name(digest: NameDigest, number: u64) -> String {
    format!("{:032x}-{number:010}.segment", u128::from_be_bytes(digest))
}

fn parse_segment_name(name: &str) -> Option<(NameDigest, u64)> {
    let (stem, number) = name.strip_suffix(".segment")?.split_once('-')?;
    let (digest, number) = (u128::from_str_radix(stem, 16).ok()?.to_be_bytes(), number.parse().ok()?);
    (name == segment_name(digest, number)).then_some((digest, number))
}

/// The numbers of each log's segments, in order.
pub(super) fn list(folder: &Path) -> io::Result<BTreeMap<NameDigest, Vec<u64>>> {
    let mut logs = BTreeMap::<_, Vec<_>>::new();
    for entry in fs::read_dir(folder)? {
        if let Some((digest, number)) = entry?.file_name().to_str().and_then(parse_segment_name) {
            logs.entry(digest).or_default().push(number);
        }
    }
    logs.values_mut().for_each(|numbers| numbers.sort_unstable());
    Ok(logs)
}

/// Without the flag, opening a named pipe that someone put in a file's place would never return.
pub(super) fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600).custom_flags(libc::O_NONBLOCK);
    options
}

/// Tells a file from one that has taken its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId {
    device: (u32, u32),
    inode: u64,
    /// A new file may get the inode of one that was removed. Not every file system keeps this time.
    created: (i64, u32),
}

/// What the kernel says of a file.
pub(super) struct FileStatus {
    pub(super) id: FileId,
    pub(super) len: u64,
    pub(super) modified: SystemTime,
}

impl FileStatus {
    pub(super) fn at(path: &Path) -> io::Result<Self> {
        Self::ask(CWD, path, AtFlags::empty())
    }

    /// The standard library gives no time of creation on musl, so this asks the kernel itself.
    fn ask(from: impl AsFd, path: &Path, flags: AtFlags) -> io::Result<Self> {
        let wanted = StatxFlags::INO | StatxFlags::SIZE | StatxFlags::BTIME | StatxFlags::MTIME;
        let found = statx(from, path, flags, wanted)?;
        let (device, created) = ((found.stx_dev_major, found.stx_dev_minor), found.stx_btime);
        let modified = Duration::new(found.stx_mtime.tv_sec.max(0) as u64, found.stx_mtime.tv_nsec);
        Ok(Self {
            id: FileId { device, inode: found.stx_ino, created: (created.tv_sec, created.tv_nsec) },
            len: found.stx_size,
            modified: SystemTime::UNIX_EPOCH + modified,
        })
    }
}

impl FileId {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        Ok(FileStatus::ask(file, Path::new(""), AtFlags::EMPTY_PATH)?.id)
    }

    /// The file's size, if `path` still leads to it.
    pub(super) fn len_at(self, path: &Path) -> io::Result<Option<u64>> {
        Ok(unless_gone(FileStatus::at(path))?.filter(|found| found.id == self).map(|found| found.len))
    }

    /// Removes the file, and never another that has taken its name.
    pub(super) fn remove_at(self, path: &Path) -> io::Result<()> {
        if self.len_at(path)?.is_some() {
            unless_gone(fs::remove_file(path))?;
        }
        Ok(())
    }
}

/// Turns the error that says that a file does not exist into `None`.
pub(super) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Makes the creations and removals in `folder` durable. A folder that is gone has none.
pub(super) fn sync_names(folder: &Path) -> io::Result<()> {
    unless_gone(options().read(true).open(folder))?
        .map_or(Ok(()), |folder| unless_unsupported(folder.sync_all()))
}

/// Some file systems refuse to sync a folder, and read-only ones to sync anything. They have no more to do.
pub(super) fn unless_unsupported(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.raw_os_error() == Some(libc::EINVAL) { Ok(()) } else { Err(error) })
}

/// Makes the name of `folder` durable, and those of the folders above it on its file system. Whoever
/// created them may not have done so.
pub(super) fn sync_path(folder: &Path) -> io::Result<()> {
    let (real_path, device) = (folder.canonicalize()?, folder.metadata()?.dev());
    // The path as it was given may lead through symbolic links, whose names count too.
    for parent in BTreeSet::from_iter(real_path.ancestors().skip(1).chain(folder.ancestors().skip(1))) {
        if parent.metadata()?.dev() != device {
            continue;
        }
        match sync_names(parent) {
            // A folder that cannot be read cannot be synced alone. If it cannot be written either, no
            // name in it is this user's doing.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                if access(parent, AccessFlags::W_OK).is_ok() {
                    return Ok(syncfs(File::open(folder)?)?);
                }
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
