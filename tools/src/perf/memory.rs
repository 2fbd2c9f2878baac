//! How much memory a test takes, counting each shared page once.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// One process's memory.
#[derive(Serialize, Deserialize)]
pub struct Memory {
    /// The peak resident set, less its shared memory and its pages of files.
    private_bytes: u64,
    /// The resident pages of files: the program and its libraries, which all the processes share.
    program_bytes: u64,
    /// By inode, the length of each mapped memfd.
    mapped_bytes: BTreeMap<u64, u64>,
    /// By inode, the pages allocated to each memfd that is still open, touched or not.
    allocated_bytes: BTreeMap<u64, u64>,
}

impl Memory {
    pub fn of_this_process() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            let kibibytes = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
            kibibytes
                .map(|kibibytes: u64| kibibytes * 1024)
                .with_context(|| format!("/proc/self/status has no {name}"))
        };
        let mut mapped_bytes = BTreeMap::new();
        let maps = fs::read("/proc/self/maps")?;
        for (inode, end_bytes) in String::from_utf8_lossy(&maps).lines().filter_map(memfd) {
            let length = mapped_bytes.entry(inode).or_default();
            *length = end_bytes.max(*length);
        }
        // A descriptor may close while the directory is being read.
        let allocated_bytes = fs::read_dir("/proc/self/fd")?
            .filter_map(|entry| {
                let path = entry.ok()?.path();
                let is_memfd = fs::read_link(&path).ok()?.to_str()?.starts_with("/memfd:");
                let metadata = fs::metadata(path).ok().filter(|_| is_memfd)?;
                Some((metadata.ino(), metadata.blocks() * 512))
            })
            .collect();
        let program_bytes = field("RssFile:")?;
        Ok(Self {
            private_bytes: field("VmHWM:")?.saturating_sub(field("RssShmem:")? + program_bytes),
            program_bytes,
            mapped_bytes,
            allocated_bytes,
        })
    }
}

/// From a line of `/proc/PID/maps`, a memfd's inode and the offset at which the mapping ends.
fn memfd(line: &str) -> Option<(u64, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [range, _, offset, _, inode, path, ..] = fields[..] else {
        return None;
    };
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = range.split_once('-').filter(|_| path.starts_with("/memfd:"))?;
    Some((inode.parse().ok()?, hex(offset)? + hex(end)? - hex(start)?))
}

/// The memory of all `processes`. A memfd that is mapped but no longer open counts as fully allocated.
pub fn total_bytes<'a>(processes: impl Iterator<Item = &'a Memory> + Clone) -> u64 {
    let mut shared: BTreeMap<&u64, &u64> = BTreeMap::new();
    shared.extend(processes.clone().flat_map(|memory| &memory.mapped_bytes));
    shared.extend(processes.clone().flat_map(|memory| &memory.allocated_bytes));
    let program = processes.clone().map(|memory| memory.program_bytes).max().unwrap_or(0);
    let private: u64 = processes.map(|memory| memory.private_bytes).sum();
    private + program + shared.into_values().sum::<u64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_region_counts_once() {
        let line = "7f0000000000-7f0000004000 r--s 00001000 00:01 77   /memfd:pool (deleted)";
        assert_eq!(memfd(line), Some((77, 0x5000)));
        let memory = |allocated: &[(u64, u64)]| Memory {
            private_bytes: 1,
            program_bytes: 0,
            mapped_bytes: [(77, 1000), (78, 500)].into(),
            allocated_bytes: allocated.iter().copied().collect(),
        };
        assert_eq!(total_bytes([memory(&[(78, 20)]), memory(&[])].iter()), 1022);
    }

    #[test]
    fn the_program_counts_once() {
        let memory = Memory::of_this_process().unwrap();
        let memory = Memory { mapped_bytes: [].into(), allocated_bytes: [].into(), ..memory };
        let (one, two) = (total_bytes([&memory].into_iter()), total_bytes([&memory; 2].into_iter()));
        assert!(0 < one && one < two && two < 2 * one, "one process has {one} bytes, and two have {two}");
    }
}
