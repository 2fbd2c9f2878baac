//! Sealed memfds and their mappings.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use crate::Corrupt;
use crate::sync::AtomicU64;

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// On Linux 5.10 and 6.1 any signal makes `fallocate` undo its work, so one call must be over well within
/// the tick of a profiler's timer.
const COMMIT_STEP_BYTES: usize = 256 << 10;

/// A mapping of a memfd that cannot shrink, so no access to a committed page can raise SIGBUS.
pub(crate) struct Region(MmapRaw);

impl Region {
    /// Creates a region that only this mapping can ever write. Huge pages are committed at once, and
    /// others are left to [`Region::commit`].
    pub(crate) fn create_payload(size_bytes: usize, huge: bool) -> io::Result<(Self, OwnedFd)> {
        let create =
            |flags| Self::create("tidegate-payload", size_bytes, flags, SealFlag::F_SEAL_FUTURE_WRITE);
        if !huge {
            return create(MFdFlags::empty());
        }
        let commit_all = |(region, fd): (Self, OwnedFd)| {
            region.commit(&fd, 0..size_bytes)?;
            Ok((region, fd))
        };
        // The size is named, as the host's default may be 1 GiB.
        create(MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB).and_then(commit_all).or_else(|_| {
            let (region, fd) = create(MFdFlags::empty())?;
            // A hint: the host may have transparent huge pages off.
            let _ = region.0.advise(Advice::HugePage);
            commit_all((region, fd))
        })
    }

    fn create(
        name: &str,
        size_bytes: usize,
        flags: MFdFlags,
        seals: SealFlag,
    ) -> io::Result<(Self, OwnedFd)> {
        // Growing a file past this limit raises SIGXFSZ, which ends the process.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < size_bytes as u64 {
            return Err(Errno::EFBIG.into());
        }
        let fd = memfd_create(name, flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&fd, size_bytes as libc::off_t)?;
        let map = MmapOptions::new().len(size_bytes).map_raw(&fd)?;
        let fixed = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(seals | fixed))?;
        Ok((Self(map), fd))
    }

    /// Backs `range` with memory. Where a page fault would raise SIGBUS for lack of it, this fails.
    pub(crate) fn commit(&self, fd: &OwnedFd, range: Range<usize>) -> Result<(), Errno> {
        allocate(fd, range.clone())?;
        // A hint that saves a fault for each page. It came with Linux 5.14.
        let _ = self.0.advise_range(Advice::PopulateWrite, range.start, range.len());
        Ok(())
    }

    /// Maps a peer's region, once it is sure that the peer cannot take the pages away.
    pub(crate) fn attach(fd: &OwnedFd, writable: bool) -> io::Result<Self> {
        let seals = fcntl(fd, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK)) {
            return Err(Corrupt("a shared region is not sealed against shrinking").into());
        }
        let size_bytes = nix::sys::stat::fstat(fd)?.st_size;
        if !(1..=i64::from(u32::MAX)).contains(&size_bytes) {
            return Err(Corrupt("a shared region is empty or over 4 GiB").into());
        }
        let mut options = MmapOptions::new();
        options.len(size_bytes as usize);
        Ok(Self(if writable { options.map_raw(fd)? } else { options.map_raw_read_only(fd)? }))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// # Safety
    /// Nobody may write `range` while the slice lives.
    #[inline]
    pub(crate) unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: the range is inside the mapping, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(range.start), range.len()) }
    }
}

fn allocate(fd: &OwnedFd, mut range: Range<usize>) -> Result<(), Errno> {
    let mut step_bytes = COMMIT_STEP_BYTES;
    while !range.is_empty() {
        let len = range.len().min(step_bytes);
        match fallocate(fd, FallocateFlags::empty(), range.start as libc::off_t, len as libc::off_t) {
            Ok(()) => range.start += len,
            Err(Errno::EINTR) => step_bytes = (step_bytes / 2).max(PAGE_BYTES),
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Control memory: a run of 64-bit words that is only ever touched through atomics.
#[derive(Clone)]
pub(crate) struct Words {
    #[cfg(not(loom))]
    memory: Arc<Region>,
    #[cfg(loom)]
    memory: Arc<[AtomicU64]>,
    range: Range<usize>,
}

impl Words {
    pub(crate) fn create(count: usize) -> io::Result<(Self, OwnedFd)> {
        let (region, fd) =
            Region::create("tidegate-control", count * 8, MFdFlags::empty(), SealFlag::empty())?;
        allocate(&fd, 0..count * 8)?;
        Ok((Self::over(region), fd))
    }

    pub(crate) fn attach(fd: &OwnedFd) -> io::Result<Self> {
        Region::attach(fd, true).map(Self::over)
    }

    fn over(region: Region) -> Self {
        let range = 0..region.len() / 8;
        #[cfg(not(loom))]
        let memory = Arc::new(region);
        #[cfg(loom)]
        let memory = range.clone().map(|_| AtomicU64::new(0)).collect();
        Self { memory, range }
    }

    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    pub(crate) fn part(&self, start: usize, count: usize) -> Self {
        assert!(start + count <= self.len());
        let start = self.range.start + start;
        Self { memory: self.memory.clone(), range: start..start + count }
    }
}

impl std::ops::Deref for Words {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        #[cfg(loom)]
        return &self.memory[self.range.clone()];
        #[cfg(not(loom))]
        // SAFETY: `range` lies inside a writable, page-aligned mapping that `self` keeps alive.
        // Every bit pattern is a valid `AtomicU64`, and nothing reads these bytes any other way.
        unsafe {
            let first = self.memory.as_ptr().cast::<AtomicU64>().add(self.range.start);
            std::slice::from_raw_parts(first, self.range.end - self.range.start)
        }
    }
}
