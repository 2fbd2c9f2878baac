//! Small real parts for the tests to put together.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tidegate_shm::{EventRoom, PoolConfig, RawEvent, ReadySet, Signal};
use tidegate_transport::proto::{Connection, Slices};
use tidegate_transport::record::{self, HAS_TIMESTAMP, TIMESTAMP_BYTES};

/// What events may take beyond a channel's credit, rounded up.
pub const EVENT_OVERDRAFT_BYTES: u64 = 25 << 10;

/// A pool that fills after a few records.
pub const SMALL: PoolConfig = PoolConfig {
    subpartitions: 2,
    subscribers: 0,
    is_shared: false,
    slots: 8,
    reserved_slots: 3,
    buffer_bytes: 1024,
    buffers: 4,
    max_claim_bytes: 8192,
    backlog_bytes: 16 << 10,
    overdraft_bytes: 0,
    alignment: 8,
    huge_pages: false,
};

pub fn ready_set(capacity: usize) -> Arc<ReadySet> {
    Arc::new(ReadySet::new(capacity).unwrap())
}

pub fn signal(set: &Arc<ReadySet>, entry: usize) -> Signal {
    Signal::new(set, entry).unwrap()
}

pub fn event(tag: u8, body: &[u8], room: EventRoom) -> RawEvent<'_> {
    RawEvent { tag, value: 0, body, room }
}

/// A record as a channel carries it, with zeros for padding.
pub fn framed(payload: &[u8], timestamp: Option<i64>, alignment: usize) -> Vec<u8> {
    let (flag, extra_bytes) = timestamp.map_or((0, 0), |_| (HAS_TIMESTAMP, TIMESTAMP_BYTES));
    let mut bytes = (payload.len() as u32 | flag).to_le_bytes().to_vec();
    bytes.resize(alignment, 0);
    bytes.extend_from_slice(payload);
    bytes.extend(timestamp.into_iter().flat_map(i64::to_le_bytes));
    bytes.resize(record::stride(payload.len() + extra_bytes, alignment), 0);
    bytes
}

/// What a socket with room for `room_bytes` takes of `slices`.
pub fn gathered(slices: &[IoSlice<'_>], room_bytes: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for slice in slices {
        bytes.extend_from_slice(&slice[..slice.len().min(room_bytes - bytes.len())]);
    }
    bytes
}

/// Writes one batch of `connection` to a socket with room for `room_bytes`, and returns what that took.
pub fn transmit(connection: &mut Connection, room_bytes: usize) -> tidegate_transport::Result<Vec<u8>> {
    connection.fill_batch()?;
    let mut slices = Slices::default();
    connection.to_transmit(&mut slices);
    let bytes = gathered(&slices, room_bytes);
    drop(slices);
    connection.on_written(bytes.len());
    connection.on_reusable(bytes.len());
    Ok(bytes)
}

/// A memfd with `bytes`, sealed as a peer must seal it.
pub fn sealed_region(bytes: &[u8]) -> File {
    use nix::fcntl::{FcntlArg, SealFlag, fcntl};
    use nix::sys::memfd::{MFdFlags, memfd_create};

    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("test-region", flags).unwrap());
    std::io::Write::write_all(&mut file, bytes).unwrap();
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
    file
}

pub fn doorbell() -> OwnedFd {
    use nix::sys::eventfd::{EfdFlags, EventFd};

    EventFd::from_flags(EfdFlags::EFD_CLOEXEC).unwrap().into()
}
