//! Starting a new log in the place of an older one.

use std::io;

use super::files::{Segment, SegmentFiles, remove_all};
use super::format::{Generation, LogHeader};
use super::log::{DiskLimits, Log};
use super::opening;
use crate::{Error, Result};

/// The `older` segments, of which there is at least one, are removed only once the new log's first is durable, unless
/// the disk has no room for that beside them.
pub fn replace_log(
    header: LogHeader,
    files: Box<dyn SegmentFiles>,
    older: &[Segment],
    limits: DiskLimits,
) -> Result<Log> {
    let mut replaced = Log::new(header.clone(), files, older.to_vec(), limits);
    // One that cannot be read is replaced all the same.
    let _ = opening::load(&mut replaced);
    let mut log = Log::new(header, replaced.segments.files, Vec::new(), limits);
    let first = Generation { first_segment: older[older.len() - 1].number + 1, ..Generation::default() };
    let begun = log.begin(first);
    if let Err(error) = &begun
        && !(is_disk_full(error) && log.segments.list().is_empty())
    {
        let _ = log.segments.clear();
        return Err(error.clone());
    }
    remove_all(&mut *log.segments.files, older, replaced.history.current().first_segment)?;
    begun.or_else(|_| log.begin(first)).map(|()| log)
}

fn is_disk_full(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| {
        matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    })
}
