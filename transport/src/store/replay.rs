//! One consumer's way through a stored subpartition: first to its start, and then into its ring.
//!
//! Its [`Mark`] alone says how far it has come. What follows the mark is in the files or in the staged
//! batch, so it moves between the two in either direction with no gap and no repeat.

use std::cmp::Ordering;

use tidegate_shm::{Stall, Target};

use super::cursor::{FileCursor, Found, LARGE_CHUNK_BYTES};
use super::format::StoredHead;
use super::log::Log;
use super::mark::{ChunkRest, Mark, span};
use super::pools::{RingId, ServingPool, ServingPools};
use super::seek;
use super::staging::{StagedCursor, Staging};
use crate::channel::{ExactPosition, PositionKind};
use crate::node::stored::ReplayRequest;
use crate::proto::Fault;
use crate::record::tag;
use crate::{Error, ErrorExt, Result, limits};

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
    /// It has had all that is written so far.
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

pub(super) struct Replay {
    pub(super) request: ReplayRequest,
    /// `None` until it has come to its start.
    pub(super) ring: Option<RingId>,
    at: Mark,
    file: FileCursor,
    staged: Option<StagedCursor>,
    /// An ending that is not in the log, while it waits for room: its tag and its body.
    ending: Option<(u8, String)>,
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
    pub(super) fn new(request: ReplayRequest, sources: &mut Sources<'_>) -> Result<Self> {
        let ReplayRequest { subpartition, start, .. } = request;
        let (file, staging) = match start {
            PositionKind::Latest => (FileCursor::at_end(sources.log, subpartition), sources.staging),
            _ => (seek::start_for(sources.log, subpartition, start)?, None),
        };
        let at = staging.map_or(file.mark, |staging| *staging.end(subpartition));
        Ok(Self { request, ring: None, at, file, staged: None, ending: None })
    }

    /// Ends the channel with `reason` at its next turn.
    pub(super) fn fail(&mut self, reason: &str) {
        self.ending.get_or_insert((tag::FAIL, limits::cut_reason(reason).into()));
    }

    #[inline]
    pub(super) fn turn(
        &mut self,
        sources: &mut Sources<'_>,
        pools: &mut ServingPools,
        served: &mut ServedBytes,
    ) -> Pause {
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
                Err(error) => self.fail(&error.to_string()),
            }
        }
        match self.ending.as_ref().map(|(tag, body)| pool.write_event(ring, *tag, 0, body.as_bytes())) {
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
            let reason = if ending == tag::FAIL { "it had failed before this position" } else { "" };
            self.ending = Some((ending, reason.into()));
        }
        while spent_bytes < TURN_BYTES {
            if let Sink::SkipTo(goal) = *sink {
                let Mark { records, events, ending, .. } = self.at;
                match seek::compare(&self.at, goal) {
                    Ordering::Equal => {
                        let log = match goal {
                            PositionKind::Exact(exact) => exact.log,
                            _ => seek::position_id(&sources.log.header, subpartition),
                        };
                        return Ok(Pause::AtStart(ExactPosition { log, records, events }));
                    }
                    Ordering::Less if ending.is_none() => {}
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
                    let stall = sink.take(
                        &mut self.at,
                        &start,
                        ChunkRest { head, body, alignment: sources.log.header.alignment },
                    );
                    served.from_memory += self.at.offset - before;
                    served.copied += self.at.offset - before;
                    stall.map_err(|fault| Error::protocol("its writer", fault))?
                }
                None if sources.may_read_files => self.read_file(sources.log, sink, served)?,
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

    /// One step in the files.
    fn read_file(
        &mut self,
        log: &mut Log,
        sink: &mut Sink<'_>,
        served: &mut ServedBytes,
    ) -> Result<Option<Stall>> {
        let (at, goal) = (self.at, if let Sink::SkipTo(goal) = sink { Some(*goal) } else { None });
        let skips =
            |end: &Mark| end.offset <= at.offset || goal.is_some_and(|goal| seek::may_skip_to(end, goal));
        match self.file.advance(log, skips)? {
            Found::Chunk(stored) => {
                let stall = self.read_chunk(log, &stored, sink, served);
                served.from_files += self.at.offset - at.offset;
                return stall;
            }
            Found::End => return Err(log.unfinished()),
            Found::Nothing | Found::Freed if self.file.mark.offset <= at.offset => return Ok(None),
            Found::Nothing => {}
            Found::Freed => {
                let (oldest, id) =
                    (&self.file.mark, seek::position_id(&log.header, self.request.subpartition));
                match goal {
                    Some(goal) => seek::check_kept(oldest, goal, id)?,
                    None => return Err(seek::gone(PositionKind::AfterRecords(at.records), oldest, id)),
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
