//! One consumer's way through a stored subpartition: first to its start, and then into its ring.
//!
//! Its [`Mark`] alone says how far it has come. What follows the mark is in the files or in the staged
//! batch, so it moves between the two in either direction with no gap and no repeat.

use std::cmp::Ordering;

use tidegate_shm::{Stall, Target};

use super::announcer::Announcer;
use super::cursor::{FileCursor, Found, LARGE_CHUNK_BYTES};
use super::format::StoredHead;
use super::live::{LivePool, MoveTimer};
use super::log::Log;
use super::mark::{ChunkRest, Mark, span};
use super::pools::{RingId, ServingPool, ServingPools};
use super::seek;
use super::staging::{StagedCursor, Staging};
use crate::channel::announcement::Announcement;
use crate::channel::{ExactPosition, PositionKind};
use crate::node::stored::ReplayRequest;
use crate::proto::Fault;
use crate::record::{OVERTAKEN, tag};
use crate::{Durability, Error, ErrorExt, ErrorKind, Result, limits};

/// One turn moves about this much, so that consumers take turns with each other and with the writer.
const TURN_BYTES: u64 = 1 << 20;
/// What a step counts for at least, however little it moves.
const STEP_BYTES: u64 = 1 << 10;

/// Why a turn ended.
#[derive(Debug)]
pub(super) enum Pause {
    /// It has more to do.
    Yielded,
    /// It has come to its start, and needs a ring.
    AtStart(ExactPosition),
    /// Its start cannot be reached.
    Refused(Error),
    /// It has had all that is written so far, or all but an ending that is not durable yet. Or it is live.
    CaughtUp,
    /// Its ring is full.
    Full,
    /// It has had its last event, or its consumer has closed the ring.
    Over,
}

/// What replays read.
pub(super) struct Sources<'a> {
    pub(super) log: &'a mut Log,
    /// `None` once everything is in the files.
    pub(super) staging: Option<&'a Staging>,
    /// Why no more will be staged, if the writer has not ended every subpartition.
    pub(super) failure: Option<&'a Error>,
    pub(super) announcer: &'a Announcer,
    pub(super) live: Option<&'a LivePool>,
    /// If not, a replay that needs the files yields.
    pub(super) may_read_files: bool,
}

/// The bytes that replays have put into rings.
#[derive(Clone, Copy, Default)]
pub(super) struct ServedBytes {
    pub(super) from_files: u64,
    pub(super) from_memory: u64,
    /// Those of both that were not read straight into a pool.
    pub(super) copied: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplayStage {
    /// It looks for its start.
    Seeking,
    /// The store writes to its ring.
    Filling,
    /// It reads the writer's pool, or is on its way there.
    Live,
}

pub(super) struct Replay {
    pub(super) request: ReplayRequest,
    pub(super) stage: ReplayStage,
    /// The ring that it reads, or has yet to read to its end.
    pub(super) ring: Option<RingId>,
    /// The ring that it gets next. Nothing is written to it.
    pub(super) spare: Option<RingId>,
    pub(super) moves: MoveTimer,
    /// It has read another ring or the writer's pool before.
    pub(super) has_moved: bool,
    pub(super) at: Mark,
    file: FileCursor,
    staged: Option<StagedCursor>,
    /// An ending that is not in the log, while it waits for room: its tag, its value and its body.
    ending: Option<(u8, u64, String)>,
    /// The time that it starts at, until it has come to that.
    start_ms: Option<u64>,
    /// What its consumer was last told of the disk.
    told: Option<Durability>,
    /// The offset up to which its consumer has been told of barriers and cancel markers, or has them in its ring.
    announced: u64,
}

/// Where a turn puts what it reads.
enum Sink<'a> {
    /// Nowhere, until it comes to this place.
    SkipTo(PositionKind),
    Ring(&'a mut ServingPool, usize),
}

impl Sink<'_> {
    /// Takes what follows `at` in a chunk that starts at `start`, and moves `at` past what it took.
    #[inline]
    fn take(&mut self, at: &mut Mark, start: &Mark, chunk: ChunkRest<'_>) -> Result<Option<Stall>, Fault> {
        while at.offset < start.offset + span(chunk.head) {
            let rest = chunk.after(start, at)?;
            let taken = match self {
                Self::SkipTo(goal) if seek::compare(at, *goal).is_ge() => break,
                Self::SkipTo(goal) => {
                    let records = goal.position().records().map(|records| records - at.records);
                    rest.front(at, rest.head.len, records.filter(|records| *records > 0).unwrap_or(u64::MAX))?
                }
                Self::Ring(pool, ring) => match pool.write(*ring, at, rest)? {
                    Ok(taken) => taken,
                    Err(stall) => return Ok(Some(stall)),
                },
            };
            at.pass(taken, rest.body);
        }
        Ok(None)
    }
}

impl Replay {
    pub(super) fn new(mut request: ReplayRequest, sources: &mut Sources<'_>) -> Result<Self> {
        let ReplayRequest { subpartition, start, .. } = request;
        let (file, staging) = match start {
            PositionKind::Latest => (FileCursor::at_end(sources.log, subpartition), sources.staging),
            _ => (seek::start_for(sources.log, subpartition, start)?, None),
        };
        let at = staging.map_or(file.mark, |staging| *staging.end(subpartition));
        // The writer may have flushed more than is staged.
        if let Some((records, events)) = staging.and(sources.live).and_then(|pool| pool.latest(subpartition))
        {
            let latest = PositionKind::Exact(ExactPosition { log: 0, records, events });
            request.start = if seek::compare(&at, latest).is_lt() { latest } else { start };
        }
        let start_ms = if let PositionKind::Time(ms) = start { Some(ms) } else { None };
        Ok(Self {
            request,
            stage: ReplayStage::Seeking,
            ring: None,
            spare: None,
            moves: MoveTimer::default(),
            has_moved: false,
            at,
            file,
            staged: None,
            ending: None,
            start_ms,
            told: None,
            announced: 0,
        })
    }

    /// From now on the store writes to its spare ring, unless it has had a ring.
    pub(super) fn fill(&mut self) {
        if self.ring.is_none() {
            (self.stage, self.ring) = (ReplayStage::Filling, self.spare.take());
        }
    }

    /// What to tell its consumer of the disk, unless it knows that already.
    #[inline]
    pub(super) fn news(&mut self, sources: &Sources<'_>) -> Option<Durability> {
        let mut news = sources.log.durability(self.request.subpartition);
        news.has_stopped |= sources.failure.is_some() || self.ending.is_some();
        (self.told.replace(news) != Some(news)).then_some(news)
    }

    /// The barriers and cancel markers that it has not come to, each once.
    pub(super) fn announcements(&mut self, sources: &Sources<'_>) -> Vec<Announcement> {
        self.announced = self.announced.max(self.at.offset);
        sources.announcer.news(self.request.subpartition, &mut self.announced)
    }

    /// Ends the channel with `reason` at its next turn.
    pub(super) fn fail(&mut self, reason: &str) {
        self.ending.get_or_insert((tag::FAIL, 0, limits::cut_reason(reason).into()));
    }

    #[inline]
    pub(super) fn turn(
        &mut self,
        sources: &mut Sources<'_>,
        pools: &mut ServingPools,
        served: &mut ServedBytes,
    ) -> Pause {
        if self.stage == ReplayStage::Live {
            return Pause::CaughtUp;
        }
        let Some(RingId { pool, ring }) = self.ring else {
            let mut sink = Sink::SkipTo(self.request.start);
            return self.read(sources, &mut sink, &mut ServedBytes::default()).unwrap_or_else(Pause::Refused);
        };
        let pool = pools.get(pool);
        if self.ending.is_none() {
            let outcome = self.read(sources, &mut Sink::Ring(pool, ring), served);
            pool.writer.flush();
            match outcome {
                Ok(pause) if self.ending.is_none() => return pause,
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::NoSuchPosition => {
                    self.ending = Some((tag::FAIL, OVERTAKEN, error.to_string()));
                }
                Err(error) => self.fail(&error.to_string()),
            }
        }
        match self
            .ending
            .as_ref()
            .map(|(tag, value, body)| pool.write_event(ring, *tag, *value, body.as_bytes()))
        {
            Some(Err(Stall::Full(_) | Stall::Crowded(_))) => Pause::Full,
            Some(Err(Stall::NoMemory(_))) => {
                pool.fail_without_reason(ring);
                Pause::Over
            }
            _ => Pause::Over,
        }
    }

    #[inline]
    fn read(
        &mut self,
        sources: &mut Sources<'_>,
        sink: &mut Sink<'_>,
        served: &mut ServedBytes,
    ) -> Result<Pause> {
        let (subpartition, mut spent_bytes) = (self.request.subpartition, 0);
        if let (Some(ending), Sink::Ring(..)) = (self.at.ending, &sink) {
            // It starts behind the subpartition's ending.
            if !may_end(sources, subpartition)? {
                return Ok(Pause::CaughtUp);
            }
            let reason = if ending == tag::FAIL { "it had failed before this position" } else { "" };
            self.ending = Some((ending, 0, reason.into()));
        }
        while spent_bytes < TURN_BYTES {
            if let Some(start_ms) = self.start_ms {
                match self.approach(start_ms, sources)? {
                    Some(pause) => return Ok(pause),
                    None => spent_bytes += STEP_BYTES,
                }
                continue;
            }
            if let Sink::SkipTo(goal) = *sink {
                match seek::compare(&self.at, goal) {
                    Ordering::Equal => {
                        return Ok(Pause::AtStart(seek::position(sources.log, subpartition, &self.at)));
                    }
                    Ordering::Less if self.at.ending.is_none() => {}
                    _ => return Err(seek::missed(goal, &self.at)),
                }
            } else if self.at.ending.is_some() {
                return Ok(Pause::Over);
            }
            let (before, stored) = (self.at.offset, &sources.log.ends[subpartition]);
            let stall = match sources.staging.filter(|_| self.at.offset >= stored.offset) {
                Some(staging) => {
                    self.file = FileCursor::at_end(sources.log, subpartition);
                    let Some((start, head, body)) =
                        staging.chunk_at(subpartition, stored, &self.at, &mut self.staged)
                    else {
                        return sources.failure.map_or(Ok(Pause::CaughtUp), |failure| Err(failure.clone()));
                    };
                    if holds_back(head.tag, sink, sources, subpartition)? {
                        return Ok(Pause::CaughtUp);
                    }
                    let stall = sink.take(
                        &mut self.at,
                        &start,
                        ChunkRest { head, body, alignment: sources.log.header.alignment },
                    );
                    served.from_memory += self.at.offset - before;
                    served.copied += self.at.offset - before;
                    stall.map_err(|fault| Error::protocol("its writer", fault))?
                }
                None if sources.may_read_files => match self.find_in_file(sources.log, sink)? {
                    Some(stored) if holds_back(stored.head.tag, sink, sources, subpartition)? => {
                        return Ok(Pause::CaughtUp);
                    }
                    Some(stored) => {
                        let stall = self.read_chunk(sources.log, &stored, sink, served);
                        served.from_files += self.at.offset - before;
                        stall?
                    }
                    None => None,
                },
                None => break,
            };
            match stall {
                None => spent_bytes += (self.at.offset - before).max(STEP_BYTES),
                Some(Stall::Closed(_)) => return Ok(Pause::Over),
                Some(Stall::NoMemory(errno)) => {
                    return Err(Error::os(
                        "commit memory for a consumer",
                        &std::io::Error::from_raw_os_error(errno),
                    ));
                }
                Some(_) => return Ok(Pause::Full),
            }
        }
        Ok(if self.at.ending.is_some() && matches!(sink, Sink::Ring(..)) {
            Pause::Over
        } else {
            Pause::Yielded
        })
    }

    /// One step towards the first batch whose time is `start_ms` or later. `None` if the turn may go on.
    #[cold]
    fn approach(&mut self, start_ms: u64, sources: &mut Sources<'_>) -> Result<Option<Pause>> {
        let (ReplayRequest { subpartition, start, .. }, log) = (self.request, &mut *sources.log);
        if self.at.offset < log.ends[subpartition].offset {
            if !sources.may_read_files {
                return Ok(Some(Pause::Yielded));
            }
            self.file.first_ms = start_ms;
            match self.file.advance(log, |end| end.offset <= self.at.offset)? {
                Found::Chunk(_) => (self.start_ms, self.file.first_ms) = (None, 0),
                Found::Nothing => {}
                Found::End => return Err(log.unfinished()),
                Found::Freed => self.file = seek::start_for(log, subpartition, start)?,
            }
            if self.file.mark.offset > self.at.offset {
                self.at = self.file.mark;
            }
            return Ok(None);
        }
        self.file = FileCursor::at_end(log, subpartition);
        if let Some(staging) = sources.staging {
            let now_ms = log.segments.files.now_ms();
            if staging.is_empty() || staging.time_ms(log) < start_ms {
                self.at = *staging.end(subpartition);
                if now_ms < start_ms && self.at.ending.is_none() && sources.failure.is_none() {
                    return Ok(Some(Pause::CaughtUp));
                }
            }
        }
        self.start_ms = None;
        Ok(None)
    }

    /// One step in the files, which may come to a chunk.
    fn find_in_file(&mut self, log: &mut Log, sink: &Sink<'_>) -> Result<Option<StoredHead>> {
        let (at, goal) = (self.at, if let Sink::SkipTo(goal) = sink { Some(*goal) } else { None });
        let skips =
            |end: &Mark| end.offset <= at.offset || goal.is_some_and(|goal| seek::may_skip_to(end, goal));
        match self.file.advance(log, skips)? {
            Found::Chunk(stored) => return Ok(Some(stored)),
            Found::End => return Err(log.unfinished()),
            Found::Nothing | Found::Freed if self.file.mark.offset <= at.offset => return Ok(None),
            Found::Nothing => {}
            Found::Freed => {
                let (oldest, subpartition) = (&self.file.mark, self.request.subpartition);
                match goal {
                    Some(goal) => seek::check_kept(log, subpartition, oldest, goal)?,
                    None => {
                        return Err(seek::gone(
                            log,
                            subpartition,
                            oldest,
                            PositionKind::AfterRecords(at.records),
                        ));
                    }
                }
            }
        }
        self.at = self.file.mark;
        Ok(None)
    }

    fn read_chunk(
        &mut self,
        log: &mut Log,
        stored: &StoredHead,
        sink: &mut Sink<'_>,
        served: &mut ServedBytes,
    ) -> Result<Option<Stall>> {
        let is_plain = !stored.packed && self.at == self.file.mark && self.at.has_whole_records(stored.head);
        if let (Sink::Ring(pool, ring), true) = (&mut *sink, is_plain) {
            // For a small chunk too: a ring that is full then costs no read.
            match pool.writer.claim(Target::Subpartition(*ring), stored.head.len) {
                Ok(mut claim) if stored.head.len >= LARGE_CHUNK_BYTES => {
                    self.file.take_into(log, stored, claim.bytes())?;
                    claim.commit_records(stored.head.records);
                    self.at = self.file.mark;
                    return Ok(None);
                }
                Ok(_) | Err(Stall::NoRun | Stall::Crowded(_)) => {}
                Err(stall) => return Ok(Some(stall)),
            }
        }
        let (before, mut stall) = (self.at.offset, None);
        self.file.lend(log, stored, |start, chunk| {
            stall = sink.take(&mut self.at, start, chunk)?;
            Ok(self.at)
        })?;
        served.copied += self.at.offset - before;
        Ok(stall)
    }
}

/// Whether a chunk with `tag` must wait for the disk.
#[inline]
fn holds_back(tag: u8, sink: &Sink<'_>, sources: &Sources<'_>, subpartition: usize) -> Result<bool> {
    Ok(tag::is_last(tag) && matches!(sink, Sink::Ring(..)) && !may_end(sources, subpartition)?)
}

/// A consumer gets an ending only once it is durable, as a checkpoint takes it for every later barrier. If it
/// never will be, the consumer gets the cause in its place.
fn may_end(sources: &Sources<'_>, subpartition: usize) -> Result<bool> {
    if sources.log.durability(subpartition).covers_all() {
        return Ok(true);
    }
    sources.log.segments.check()?;
    let is_written = sources.log.ends[subpartition].ending.is_some();
    sources.failure.filter(|_| !is_written).map_or(Ok(false), |failure| Err(failure.clone()))
}
