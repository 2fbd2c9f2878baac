//! What a log needs of the place that holds its segments.

use std::io::{self, IoSlice};

use crate::{Error, ErrorExt, Result};

/// Makes files durable. It may block for long, so it usually runs on a thread of its own.
pub type SyncWork = Box<dyn FnOnce() -> Result<()> + Send>;

/// One segment file.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// Segments are numbered in the order of their writing.
    pub number: u64,
    /// Its size.
    pub len: u64,
    /// When it was last written, in milliseconds since 1970.
    pub modified_ms: u64,
}

/// Holds the segments of one log: a folder on disk, or memory in the simulation.
///
/// A power cut may undo any append, creation or removal that has not been synced, whatever their order.
pub trait SegmentFiles: Send {
    /// Segment `number` as errors name it.
    fn name_of(&self, number: u64) -> String;

    /// The time of day, as [`Segment::modified_ms`] counts it.
    fn now_ms(&self) -> u64;

    /// Writes all of `parts` at the end of segment `number`, which is at `offset`. At 0 it creates the segment.
    fn append(&mut self, number: u64, offset: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()>;

    /// Fills `bytes` from `offset` of segment `number`.
    fn read(&mut self, number: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Removes segment `number`, if it is there.
    fn remove(&mut self, number: u64) -> io::Result<()>;

    /// Removes whatever is left once every segment is removed.
    fn remove_rest(&mut self) -> io::Result<()>;

    /// Returns work that makes durable the bytes of `unsynced`, and every creation and removal so far. It
    /// fails if a segment of `unsynced` or `synced` is no longer there as it was written.
    ///
    /// Until that work is done no segment of either list is removed, and no other work is asked for.
    fn sync(&mut self, unsynced: &[Segment], synced: &[Segment]) -> SyncWork;

    /// Notes for those who open the log later that a checkpoint needs a part of it before its barrier. The
    /// next sync makes that durable. True if the note is new.
    fn mark_held(&mut self) -> bool;

    /// Whether the log has that note.
    fn is_held(&self) -> bool;

    /// No more will be appended, so other nodes may serve the log.
    fn stop_writing(&mut self);
}

pub(super) fn remove(files: &mut dyn SegmentFiles, number: u64) -> Result<()> {
    files.remove(number).map_err(|error| Error::os(format_args!("remove {}", files.name_of(number)), &error))
}

/// Removes the last `segments` of a log, or all, and blocks until no power cut can bring one back.
/// `last_writers` is the first segment of the last writer.
pub(super) fn remove_all(
    files: &mut dyn SegmentFiles,
    segments: &[Segment],
    last_writers: u64,
) -> Result<()> {
    // The earlier writers' go first, so that a crash cannot undo a cut. Then the newest goes, so that what is left
    // of the last writer's does not look finished.
    let (cut, rest) = segments.split_at(segments.partition_point(|segment| segment.number < last_writers));
    let (older, newest) = rest.split_at(rest.len().saturating_sub(1));
    for group in [cut, newest, older].into_iter().filter(|group| !group.is_empty()) {
        group.iter().try_for_each(|segment| remove(files, segment.number))?;
        files.sync(&[], &[])()?;
    }
    Ok(())
}
