//! One file for each peer or limit: how it is set up, and its `Endpoint`.

pub mod aeron;
pub mod iceoryx2;
pub mod mailbox;
pub mod ring;
pub mod rtrb;
pub mod rustls;
pub mod socket;

use std::fs::File;

use anyhow::Result;
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// Zeroed memory that a forked child shares.
fn shared_memory(size_bytes: usize) -> Result<MmapRaw> {
    let file = File::from(memfd_create(c"compare", MFdFlags::empty())?);
    file.set_len(size_bytes as u64)?;
    Ok(MmapOptions::new().populate().map_raw(&file)?)
}
