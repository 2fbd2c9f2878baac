//! Which segments a log has, how much of them is durable, and when the oldest may go.
//!
//! One sync runs at a time, beside the appends. A segment is removed only between two syncs, and only
//! once what replaces it is durable. Each removal is synced before the next, so that a power cut cannot
//! leave a gap.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::{Arc, LazyLock};

use super::files::{self, Segment, SegmentFiles, SyncWork};
use super::format::Location;
use crate::{Error, ErrorExt, Result};

/// The most segments that may await their sync. Each holds a descriptor.
pub const UNSYNCED_SEGMENTS: u64 = 16;

/// A sync. The first thread that forces it does the work, and any other waits for the outcome.
pub type SyncJob = Arc<LazyLock<Result<()>, SyncWork>>;

/// What a caller waits for.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// Retention may remove those segments sooner, so it also names what must be durable.
    FreedBelow(u64, Location),
    Synced(u64),
    DurableTo(Location),
}

/// All that is wanted of the disk, or has been reached.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Goals {
    /// The segments before this one are replaced by a checkpoint.
    free_below: u64,
    /// How often all that was written has been asked to be durable.
    syncs: u64,
    /// The log has all that it will ever have.
    is_finished: bool,
}

/// How far a log is durable.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// Everything before this.
    end: Location,
    /// These were set before a sync began that covered the whole log and found every segment in place.
    goals: Goals,
}

pub(super) struct Segments {
    pub(super) files: Box<dyn SegmentFiles>,
    /// Oldest first, and never empty once the log is open.
    list: VecDeque<Segment>,
    disk_bytes: u64,
    keep_bytes: Option<u64>,
    /// The segments before this one are past their age.
    expired_below: u64,
    /// Segments are appended here, and not only served.
    is_written: bool,
    /// All before this is durable, or is to be made so.
    wanted_end: Location,
    goals: Goals,
    durable: Progress,
    /// The sync that is under way, and how far the log is durable once it has succeeded.
    running: Option<(SyncJob, Progress)>,
    /// That same sync, until a thread has been found for it.
    unassigned: Option<SyncJob>,
    /// It is final: the kernel forgets bytes that it has failed to write, and a second sync would succeed.
    failure: Option<Error>,
}

impl Segments {
    /// None of `list` counts as durable, as its writer may have died before it synced them.
    pub(super) fn new(files: Box<dyn SegmentFiles>, list: Vec<Segment>, keep_bytes: Option<u64>) -> Self {
        Self {
            files,
            disk_bytes: list.iter().map(|segment| segment.len).sum(),
            expired_below: 0,
            is_written: false,
            wanted_end: Location::default(),
            list: list.into(),
            keep_bytes,
            goals: Goals::default(),
            durable: Progress::default(),
            running: None,
            unassigned: None,
            failure: None,
        }
    }

    pub(super) fn list(&self) -> &VecDeque<Segment> {
        &self.list
    }

    pub(super) fn oldest(&self) -> Segment {
        self.list[0]
    }

    #[inline]
    pub(super) fn newest(&self) -> Segment {
        *self.list.back().expect("a log has a segment")
    }

    pub(super) fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    pub(super) fn is_written(&self) -> bool {
        self.is_written
    }

    pub(super) fn end(&self) -> Location {
        Location { segment: self.newest().number, offset: self.newest().len }
    }

    /// All before this is durable.
    pub(super) fn durable_end(&self) -> Location {
        self.durable.end
    }

    /// Writes `parts` at `at`, which is the end of the newest segment or the start of the next.
    pub(super) fn append(&mut self, at: Location, parts: &mut [IoSlice<'_>]) -> Result<()> {
        let (Location { segment: number, offset: len }, added) =
            (at, parts.iter().map(|part| part.len() as u64).sum::<u64>());
        if let Err(error) = self.files.append(number, len, parts) {
            if len == 0 {
                // Nothing else knows of this file, so nothing else would remove it.
                let _ = self.files.remove(number);
            }
            return Err(Error::os(format_args!("write {}", self.files.name_of(number)), &error));
        }
        self.list.pop_back_if(|newest| newest.number == number);
        self.list.push_back(Segment { number, len: len + added, modified_ms: self.files.now_ms() });
        self.is_written = true;
        self.disk_bytes += added;
        Ok(())
    }

    /// Whether a new segment must wait until the disk has caught up.
    pub(super) fn is_behind(&self) -> bool {
        self.newest().number + 1 - self.durable.end.segment >= UNSYNCED_SEGMENTS || self.has_surplus(2, 0)
    }

    /// Whether the oldest segment is to go, now or after a sync.
    pub(super) fn is_freeing(&self) -> bool {
        self.oldest().number < self.goals.free_below.max(self.expired_below) || self.has_surplus(1, 0)
    }

    fn may_free_oldest(&self) -> bool {
        let oldest = self.oldest().number;
        oldest < self.durable.goals.free_below
            || self.durable.end.segment > oldest
                && (oldest < self.expired_below || self.has_surplus(1, self.unsynced_bytes()))
    }

    /// Whether `keep_bytes` would remain without the `count` oldest segments and `less_bytes` more.
    fn has_surplus(&self, count: usize, less_bytes: u64) -> bool {
        self.keep_bytes.is_some_and(|keep_bytes| {
            let oldest_bytes: u64 = self.list.iter().take(count).map(|segment| segment.len).sum();
            self.list.len() > count && self.disk_bytes - oldest_bytes - less_bytes >= keep_bytes
        })
    }

    /// The index of the first segment that may hold bytes that are not durable.
    fn first_unsynced(&self) -> usize {
        self.list.partition_point(|segment| segment.number < self.durable.end.segment)
    }

    fn unsynced_bytes(&self) -> u64 {
        self.list.range(self.first_unsynced()..).map(|segment| segment.len).sum::<u64>()
            - self.durable.end.offset
    }

    /// Frees the segments before `number`, once all that is written now is durable.
    pub(super) fn free_below(&mut self, number: u64) -> Goal {
        if number <= self.oldest().number {
            return Goal::FreedBelow(number, Location::default());
        }
        self.goals.free_below = self.goals.free_below.max(number);
        Goal::FreedBelow(number, self.sync_end())
    }

    /// Frees the segments that were last written `age_ms` ago or earlier, but never the newest. Returns when
    /// the next is that old, if there is one.
    pub(super) fn expire(&mut self, now_ms: u64, age_ms: u64) -> Option<u64> {
        let older = self.list.range(..self.list.len() - 1);
        let kept = older.copied().find(|segment| segment.modified_ms + age_ms > now_ms);
        self.expired_below = kept.unwrap_or(self.newest()).number;
        kept.map(|segment| segment.modified_ms + age_ms)
    }

    /// Makes all that is written now durable, and returns its end. It does not look for the older files.
    pub(super) fn sync_end(&mut self) -> Location {
        self.wanted_end = self.end();
        self.wanted_end
    }

    /// Whether bytes were written that no sync has been asked for.
    pub(super) fn has_new_bytes(&self) -> bool {
        self.wanted_end < self.end()
    }

    pub(super) fn is_syncing(&self) -> bool {
        self.running.is_some()
    }

    /// Blocks until all that is written is durable.
    pub(super) fn sync_now(&mut self) -> Result<()> {
        let end = self.sync_end();
        while self.durable.end < end && self.failure.is_none() {
            self.await_sync();
        }
        self.check()
    }

    /// Makes all that is written now durable, and checks every file. That is so once [`Segments::has_reached`] the returned goal.
    pub(super) fn sync(&mut self) -> Goal {
        self.goals.syncs += 1;
        Goal::Synced(self.goals.syncs)
    }

    pub(super) fn has_reached(&self, goal: Goal) -> bool {
        match goal {
            Goal::FreedBelow(number, end) => self.oldest().number >= number && self.durable.end >= end,
            Goal::Synced(syncs) => self.durable.goals.syncs >= syncs,
            Goal::DurableTo(end) => self.durable.end >= end,
        }
    }

    /// No more will be appended, and all is to be made durable.
    pub(super) fn finish(&mut self) {
        self.goals.is_finished = true;
    }

    /// Whether the log is finished and durable, and all that was to be freed is gone.
    pub(super) fn is_settled(&self) -> bool {
        self.durable.goals.is_finished && self.running.is_none() && self.failure.is_none()
    }

    /// Fails once a sync or a removal has failed.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// A sync that wants a thread.
    pub(super) fn take_sync_job(&mut self) -> Option<SyncJob> {
        self.unassigned.take()
    }

    /// Blocks until a sync has ended, if one is needed.
    pub(super) fn await_sync(&mut self) {
        if let Some((job, _)) = &self.running {
            LazyLock::force(job);
        }
        self.advance();
    }

    /// Takes the outcome of a sync that has ended, frees a segment if one may go, and starts the next sync
    /// if one is needed. It waits for no sync. False if nothing has changed.
    pub(super) fn advance(&mut self) -> bool {
        self.failure.is_none()
            && self.try_advance().map_err(|error| self.failure = Some(error)).unwrap_or(true)
    }

    fn try_advance(&mut self) -> Result<bool> {
        let was_running = self.running.is_some();
        if let Some((job, reached)) = &self.running {
            let Some(outcome) = LazyLock::get(job) else { return Ok(false) };
            outcome.clone()?;
            (self.durable, self.running) = (*reached, None);
        }
        let frees = self.may_free_oldest();
        if frees {
            files::remove(&mut *self.files, self.list[0].number)?;
            self.disk_bytes -= self.list.pop_front().map_or(0, |segment| segment.len);
        }
        let holds_full_segment = self.is_written && self.durable.end.segment < self.newest().number;
        let wants_bytes = holds_full_segment
            || self.durable.end < self.wanted_end
            || self.goals != self.durable.goals
            || self.is_freeing();
        // While more may go, only names are synced. With the new bytes too, freeing would lag behind writing.
        if wants_bytes && !self.may_free_oldest() {
            self.sync_bytes();
        } else if frees {
            let work = self.files.sync(&[], &[]);
            self.start(work, self.durable);
        }
        Ok(was_running || self.running.is_some())
    }

    fn sync_bytes(&mut self) {
        let (first_unsynced, end) = (self.first_unsynced(), self.sync_end());
        let (synced, unsynced) = self.list.make_contiguous().split_at(first_unsynced);
        // Checking the synced ones at every sync would take time that grows with the square of the log.
        let checked = if self.goals == self.durable.goals { &[] } else { synced };
        let work = self.files.sync(unsynced, checked);
        self.start(work, Progress { end, goals: self.goals });
    }

    fn start(&mut self, work: SyncWork, reached: Progress) {
        let job = Arc::new(LazyLock::new(work));
        (self.unassigned, self.running) = (Some(job.clone()), Some((job, reached)));
    }

    /// Takes the segments from `index` on out of the log, and leaves their files. No sync may have begun yet.
    pub(super) fn split_off(&mut self, index: usize) -> Vec<Segment> {
        let taken = Vec::from(self.list.split_off(index));
        self.disk_bytes -= taken.iter().map(|segment| segment.len).sum::<u64>();
        taken
    }

    /// Removes the files of segments that were split off, for good.
    pub(super) fn remove(&mut self, taken: &[Segment]) -> Result<()> {
        files::remove_all(&mut *self.files, taken, 0)
    }

    /// Removes every segment, so that the log can begin anew. No sync may have begun yet.
    pub(super) fn clear(&mut self) -> Result<()> {
        let all = self.split_off(0);
        self.remove(&all)
    }

    /// Removes every file, as [`files::remove_all`] does. The log is of no use afterwards.
    pub(super) fn delete(&mut self, last_writers: u64) -> Result<()> {
        if let Some((job, _)) = self.running.take() {
            LazyLock::force(&job);
        }
        files::remove_all(&mut *self.files, self.list.make_contiguous(), last_writers)?;
        self.files.remove_rest().map_err(|error| Error::os("remove a stored partition's lock file", &error))
    }
}
