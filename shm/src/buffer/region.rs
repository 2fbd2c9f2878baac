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

use crate::Corrupt;
use crate::sync::AtomicU64;

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A mapping of a memfd that cannot shrink, so no access to it can raise SIGBUS.
pub(crate) struct Region(MmapRaw);

impl Region {
    /// Creates a region that only this mapping can ever write.
    pub(crate) fn create_payload(size_bytes: usize, huge: bool) -> io::Result<(Self, OwnedFd)> {
        let create =
            |flags| Self::create("tidegate-payload", size_bytes, flags, SealFlag::F_SEAL_FUTURE_WRITE);
        if !huge {
            return create(MFdFlags::empty());
        }
        create(MFdFlags::MFD_HUGETLB).or_else(|_| {
            let (region, fd) = create(MFdFlags::empty())?;
            // A hint: the host may have transparent huge pages off.
            let _ = region.0.advise(Advice::HugePage);
            Ok((region, fd))
        })
    }

    fn create(
        name: &str,
        size_bytes: usize,
        flags: MFdFlags,
        seals: SealFlag,
    ) -> io::Result<(Self, OwnedFd)> {
        let fd = memfd_create(name, flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        loop {
            match fallocate(&fd, FallocateFlags::empty(), 0, size_bytes as libc::off_t) {
                Err(Errno::EINTR) => {}
                result => break result?,
            }
        }
        let map = MmapOptions::new().len(size_bytes).populate().map_raw(&fd)?;
        let fixed = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(seals | fixed))?;
        Ok((Self(map), fd))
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
