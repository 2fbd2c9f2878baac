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

/// The size of a page, as regions count it.
pub const PAGE_BYTES: usize = 4096;
/// The size of the huge pages that regions ask for.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The page size is named because the host's default may be 1 GiB, which a pool would take whole.
const HUGE_PAGES: MFdFlags = MFdFlags::MFD_HUGETLB.union(MFdFlags::MFD_HUGE_2MB);

/// The size to which this process may grow a file or a memfd: its `ulimit -f`.
pub fn max_file_bytes() -> usize {
    getrlimit(Resource::RLIMIT_FSIZE).ok().and_then(|(soft, _)| soft.try_into().ok()).unwrap_or(usize::MAX)
}

/// Fails with `EFBIG` above [`max_file_bytes`]. Call it before growing any file: the kernel's own check
/// raises SIGXFSZ, which ends the process.
pub fn check_file_bytes(size_bytes: usize) -> io::Result<()> {
    if size_bytes > max_file_bytes() { Err(Errno::EFBIG.into()) } else { Ok(()) }
}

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
        create(HUGE_PAGES).and_then(commit_all).or_else(|_| {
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
        check_file_bytes(size_bytes)?;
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

    /// Maps a peer's region. It must be sealed against shrinking, or the peer could cause a SIGBUS here.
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

fn allocate(fd: &OwnedFd, range: Range<usize>) -> Result<(), Errno> {
    in_steps(range, |start, len| {
        fallocate(fd, FallocateFlags::empty(), start as libc::off_t, len as libc::off_t)
    })
}

/// Calls `step` with a start and a length until `range` is covered. After a signal it takes shorter steps:
/// on Linux 5.10 and 6.1 a signal makes `fallocate` undo its work, and a profiler's timer sends many.
fn in_steps(
    mut range: Range<usize>,
    mut step: impl FnMut(usize, usize) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let mut step_bytes = range.len();
    while !range.is_empty() {
        let len = range.len().min(step_bytes);
        match step(range.start, len) {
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
    /// Creates `count` words, and `spare_count` more that must be [committed](Words::commit) before their use.
    pub(crate) fn create(count: usize, spare_count: usize) -> io::Result<(Self, OwnedFd)> {
        let size_bytes = (count + spare_count) * 8;
        let (region, fd) =
            Region::create("tidegate-control", size_bytes, MFdFlags::empty(), SealFlag::empty())?;
        Self::commit(&fd, 0..count)?;
        Ok((Self::over(region), fd))
    }

    /// Backs `words` of the region `fd` with memory.
    pub(crate) fn commit(fd: &OwnedFd, words: Range<usize>) -> Result<(), Errno> {
        allocate(fd, words.start * 8..words.end * 8)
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

#[cfg(all(test, not(loom)))]
mod tests {
    use nix::sys::stat::fstat;

    use super::*;

    /// Plays a kernel that undoes an interrupted call, under a signal that comes after each `tick_bytes`.
    #[test]
    fn committing_ends_however_often_a_signal_interrupts_it() {
        const SIZE_BYTES: usize = 64 << 20;
        for tick_bytes in [PAGE_BYTES, 100_000, 10 << 20] {
            let (mut done_bytes, mut left_bytes, mut calls) = (0, tick_bytes, 0);
            let outcome = in_steps(0..SIZE_BYTES, |start, len| {
                calls += 1;
                assert!(start == done_bytes && calls < 3 * SIZE_BYTES / PAGE_BYTES, "it makes no progress");
                let rest = left_bytes.checked_sub(len);
                left_bytes = rest.unwrap_or(tick_bytes);
                rest.map(|_| done_bytes += len).ok_or(Errno::EINTR)
            });
            assert_eq!((outcome, done_bytes), (Ok(()), SIZE_BYTES));
        }
    }

    #[test]
    fn huge_pages_are_asked_for_by_size_and_a_region_takes_no_more_than_its_own() {
        let size_log2 = HUGE_PAGES.bits() >> libc::MFD_HUGE_SHIFT & libc::MFD_HUGE_MASK;
        assert_eq!(1 << size_log2, HUGE_PAGE_BYTES);
        let (_region, fd) = Region::create_payload(2 * HUGE_PAGE_BYTES, true).unwrap();
        assert_eq!(fstat(&fd).unwrap().st_blocks as usize * 512, 2 * HUGE_PAGE_BYTES);
    }
}
