//! One attempt at each kind of write. Nothing here waits: an attempt succeeds, fails, or names the
//! subpartition that is full.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{Clear, Copier, EXCLUSIVE_BYTES, RawEvent, Stall, Target, Writer};
use tidegate_transport::record::{DEFAULT_ALIGNMENT, raw_event, stride, tag};
use tidegate_transport::store::{RunningStore, StoreCommand};
use tidegate_transport::{Error, ErrorExt, ErrorKind, NodeHandle, PublishedPartition, Result, limits};

use super::backpressure::{Backpressure, Need};
use super::record::{FramePosition, Record, copy_small};
use crate::metrics::partition_probe::PartitionProbe;

/// How long a record waits for the consumers of other subpartitions to free a buffer for it. Then
/// it goes in parts through its own, which costs a copy.
const SIBLING_WAIT: Duration = Duration::from_millis(20);

/// The result of an attempt that did not fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteStep {
    Done,
    /// This subpartition has no room.
    Full(usize),
}

pub(crate) struct PartitionWriter {
    pub(super) pool: Writer,
    pub(super) alignment: usize,
    max_record_bytes: usize,
    /// The hot path takes records below this size. It is 0 unless the alignment is the default, for which
    /// that path is compiled.
    hot_path_below_bytes: usize,
    /// The same for `reserve`, or 0 until the pool clears its claims.
    pub(super) hot_reserve_below_bytes: usize,
    /// It does from the first `reserve` on.
    pub(super) clears_claims: bool,
    copier: Copier,
    pub(super) max_reserve_bytes: usize,
    pub(super) published: Arc<PublishedPartition>,
    pub(super) node: NodeHandle,
    /// The own reader of every subpartition, if the partition is stored.
    pub(super) store: Option<Arc<RunningStore>>,
    /// The target and the position of each record that is partly written. Another write to one of its
    /// subpartitions abandons it.
    spanning: Vec<(Target, FramePosition)>,
    /// When to stop waiting for consumers that have not come, and the setting behind that.
    pub(super) consumer_deadline: Option<(Instant, Duration)>,
    /// When the [`SIBLING_WAIT`] ends. It stays set until a large record fits whole again, so that a
    /// series of them waits only once.
    sibling_wait_ends: Option<Instant>,
    /// Retry the blocked write at this time, even without a wake-up.
    pub(super) retry_at: Option<Instant>,
    pub(super) backpressure: Backpressure,
    /// Whether each subpartition's end or failure was written to its ring.
    pub(super) told_of_end: Box<[bool]>,
    ended: bool,
}

impl PartitionWriter {
    pub(super) fn new(
        pool: Writer,
        published: Arc<PublishedPartition>,
        probe: Arc<PartitionProbe>,
        node: NodeHandle,
        alignment: usize,
        max_record_bytes: usize,
        max_reserve_bytes: usize,
    ) -> Self {
        Self {
            pool,
            alignment,
            max_record_bytes,
            hot_path_below_bytes: if alignment == DEFAULT_ALIGNMENT {
                Copier::MIN_BYTES.min(max_reserve_bytes + 1)
            } else {
                0
            },
            hot_reserve_below_bytes: 0,
            clears_claims: false,
            copier: Copier::default(),
            max_reserve_bytes,
            told_of_end: vec![false; published.subpartitions.len()].into(),
            published,
            backpressure: Backpressure::new(probe),
            node,
            store: None,
            spanning: Vec::new(),
            consumer_deadline: None,
            sibling_wait_ends: None,
            retry_at: None,
            ended: false,
        }
    }

    /// The hot path: writes `record` if it is small and fits the open buffer.
    #[inline(always)]
    pub(super) fn append(&mut self, target: Target, record: &Record<'_>) -> bool {
        let len = record.len();
        if len < self.hot_path_below_bytes {
            return self.append_as(target, record, len, DEFAULT_ALIGNMENT);
        }
        self.append_aligned(target, *record)
    }

    #[inline(never)]
    fn append_aligned(&mut self, target: Target, record: Record<'_>) -> bool {
        let len = record.len();
        len < Copier::MIN_BYTES
            && len <= self.max_record_bytes
            && self.append_as(target, &record, len, self.alignment)
    }

    #[inline(always)]
    fn append_as(&mut self, target: Target, record: &Record<'_>, len: usize, alignment: usize) -> bool {
        let Some(mut claim) = self.pool.claim_open(target, record.stride(len, alignment)) else {
            return false;
        };
        record.frame(len, alignment, claim.bytes(), copy_small);
        claim.commit();
        true
    }

    /// Checks that `target` can be written to.
    pub(super) fn check(&self, target: Target) -> Result<()> {
        let count = self.published.subpartitions.len();
        self.published.check_running()?;
        self.store.as_ref().map_or(Ok(()), |store| store.entry().check_quota())?;
        match target {
            Target::Subpartition(subpartition) if subpartition >= count => Err(Error::invalid(format!(
                "partition \"{}\" has no subpartition {subpartition}: it has {count}, counted from 0",
                self.published.name
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_size(&self, record: &Record<'_>) -> Result<()> {
        if record.len() > self.max_record_bytes {
            return Err(too_large(record.len(), self.max_record_bytes, "max_record_bytes"));
        }
        Ok(())
    }

    fn begin(&mut self, target: Target) -> Result<()> {
        self.abandon(target);
        self.check(target)
    }

    /// Tells the consumers to drop each record that is partly written to a subpartition of `next`.
    fn abandon(&mut self, next: Target) {
        let is_in_the_way = |target| target == next || target == Target::All || next == Target::All;
        for (target, _) in self.spanning.extract_if(.., |(target, _)| is_in_the_way(*target)) {
            // A slot is reserved for this event, so it fails only if nobody is left to read it.
            let _ = self.pool.write_event(target, raw_event(tag::ABANDON, 0, &[]));
        }
    }

    /// Before a wait for `subpartition`: fails if its consumer is overdue, or else has the wait end by then.
    pub(super) fn check_consumer(&mut self, subpartition: usize) -> Result<()> {
        let is_absent = self.published.subpartitions[subpartition].consumer.get().is_none();
        let Some((deadline, timeout)) = self.consumer_deadline.filter(|_| is_absent) else { return Ok(()) };
        if Instant::now() < deadline {
            self.retry_at = Some(self.retry_at.map_or(deadline, |at| at.min(deadline)));
            return Ok(());
        }
        let name = &self.published.name;
        let message =
            format!("no consumer came for partition \"{name}\" within its consumer_timeout of {timeout:?}");
        Err(Error::new(ErrorKind::Unreachable, message).on_channel(subpartition))
    }

    /// Turns the pool's answer into a [`WriteStep`] or an error, and updates the backpressure metrics.
    fn conclude(&mut self, target: Target, need: Need, outcome: Result<(), Stall>) -> Result<WriteStep> {
        let (subpartition, blamed) = match outcome {
            Err(Stall::Full(subpartition)) => {
                self.check_consumer(subpartition).inspect_err(|_| self.backpressure.served(target, need))?;
                (subpartition, subpartition)
            }
            Err(Stall::Crowded(subpartition)) => {
                (subpartition, self.pool.largest_holder(need == Need::Event).unwrap_or(subpartition))
            }
            _ => {
                self.backpressure.served(target, need);
                return outcome.map(|()| WriteStep::Done).map_err(|stall| self.error_of(stall));
            }
        };
        self.hurry_store();
        self.backpressure.refused(target, need, blamed);
        Ok(WriteStep::Full(if target == Target::All { blamed } else { subpartition }))
    }

    fn error_of(&mut self, stall: Stall) -> Error {
        match stall {
            Stall::Closed(subpartition) if self.pool.has_ended(subpartition) => {
                Error::invalid("the subpartition has been finished or failed").on_channel(subpartition)
            }
            Stall::Closed(subpartition) => self.published.why_closed(&mut self.pool, subpartition),
            Stall::NoMemory(errno) => Error::os(
                format_args!("commit memory for partition \"{}\"", self.published.name),
                &std::io::Error::from_raw_os_error(errno),
            ),
            Stall::NoRun | Stall::Full(_) | Stall::Crowded(_) => {
                let limit = self.max_reserve_bytes;
                let advice = "use a call that waits, or raise max_reserve_bytes";
                let message =
                    format!("a record over {limit} bytes cannot be written in one step now; {advice}");
                Error::new(ErrorKind::RecordTooLarge, message)
            }
        }
    }

    /// Writes `record`. With `written`, which starts at 0, it may go in parts over several steps.
    /// It starts again if anything else was written to its subpartitions between two of those.
    pub(crate) fn write(
        &mut self,
        target: Target,
        record: &Record<'_>,
        written: Option<&mut usize>,
    ) -> Result<WriteStep> {
        self.check_size(record)?;
        let resumes = written.as_deref().is_some_and(|&written| written > 0)
            && self.spanning.iter().any(|(begun, _)| *begun == target);
        let outcome = match written {
            Some(written) if resumes => {
                self.check(target)?;
                self.write_parts(target, record, written)
            }
            written => {
                self.begin(target)?;
                match (self.write_whole(target, record), written) {
                    (Err(stall), Some(written)) if self.must_go_in_parts(stall) => {
                        *written = 0;
                        self.write_parts(target, record, written)
                    }
                    (outcome, _) => outcome,
                }
            }
        };
        self.conclude(target, Need::Record, outcome)
    }

    fn write_whole(&mut self, target: Target, record: &Record<'_>) -> Result<(), Stall> {
        let stride = record.stride(record.len(), self.alignment);
        let mut claim = self.pool.claim(target, stride)?;
        record.frame(record.len(), self.alignment, claim.bytes(), |to, from| self.copier.copy(to, from));
        claim.commit();
        self.sibling_wait_ends = self.sibling_wait_ends.filter(|_| stride <= EXCLUSIVE_BYTES);
        Ok(())
    }

    fn must_go_in_parts(&mut self, stall: Stall) -> bool {
        if let Stall::Crowded(_) = stall {
            let now = Instant::now();
            let ends = *self.sibling_wait_ends.get_or_insert(now + SIBLING_WAIT);
            self.retry_at = (now < ends).then_some(ends);
            return now >= ends;
        }
        stall == Stall::NoRun
    }

    fn write_parts(&mut self, target: Target, record: &Record<'_>, written: &mut usize) -> Result<(), Stall> {
        let stride = record.stride(record.len(), self.alignment);
        let begun = self.spanning.extract_if(.., |(begun, _)| *begun == target).next();
        let mut at = begun.map_or(FramePosition::default(), |(_, at)| at);
        while *written < stride {
            let mut claim = match self.pool.claim_part(target, stride - *written) {
                Ok(claim) => claim,
                Err(stall) => {
                    self.spanning.extend((*written > 0).then_some((target, at)));
                    return Err(stall);
                }
            };
            record.frame_part(self.alignment, &mut at, claim.bytes(), &mut self.copier);
            *written += claim.as_slice().len();
            claim.commit_part((stride - *written) as u32);
        }
        Ok(())
    }

    /// Makes sure that the next claim of `len` payload bytes on `subpartition` succeeds.
    pub(super) fn prepare(&mut self, subpartition: usize, len: usize) -> Result<WriteStep> {
        if len > self.max_reserve_bytes {
            let setting = if len > self.max_record_bytes { "max_record_bytes" } else { "max_reserve_bytes" };
            return Err(too_large(len, self.max_reserve_bytes, setting));
        }
        let target = Target::Subpartition(subpartition);
        self.begin(target)?;
        if !std::mem::replace(&mut self.clears_claims, true) {
            self.hot_reserve_below_bytes = self.hot_path_below_bytes;
            // A file outlives the files before it, so it may not get its own earlier records either.
            self.pool.clear_claims(if self.store.is_some() { Clear::All } else { Clear::Others });
        }
        let outcome = self.pool.prepare(target, stride(len, self.alignment));
        self.conclude(target, Need::Record, outcome)
    }

    pub(crate) fn write_event(&mut self, target: Target, event: RawEvent<'_>) -> Result<WriteStep> {
        self.begin(target)?;
        if let (Some(store), tag::BARRIER, Some(id)) = (&self.store, event.tag, event.body.first_chunk()) {
            store.check_barrier(u64::from_le_bytes(*id))?;
        }
        let outcome = self.pool.write_event(target, event);
        if event.tag == tag::BARRIER {
            self.hurry_store();
        }
        self.conclude(target, Need::Event, outcome)
    }

    pub(crate) fn room(&mut self, subpartition: usize) -> Result<WriteStep> {
        self.check(Target::Subpartition(subpartition))?;
        let outcome = self.pool.room(subpartition);
        self.conclude(Target::Subpartition(subpartition), Need::Record, outcome)
    }

    /// Queues the end of `target`, or with a `reason` its failure. It never waits: a slot is set aside
    /// for it, and the reason is left out if there is no room for it.
    fn write_last(&mut self, target: Target, reason: Option<&str>) -> Result<(), Stall> {
        let (tag, body) = reason.map_or((tag::END, ""), |reason| (tag::FAIL, limits::cut_reason(reason)));
        let event = raw_event(tag, 0, body.as_bytes());
        self.backpressure.served(target, Need::Record);
        self.pool
            .write_event(target, event)
            .or_else(|_| self.pool.write_event(target, RawEvent { body: &[], ..event }))?;
        self.pool.recipients().iter().for_each(|&subpartition| self.told_of_end[subpartition] = true);
        Ok(())
    }

    /// Ends one subpartition, or with a `reason` fails it.
    pub(super) fn end_subpartition(&mut self, subpartition: usize, reason: Option<&str>) -> Result<()> {
        let target = Target::Subpartition(subpartition);
        self.begin(target)?;
        self.write_last(target, reason).map_err(|stall| self.error_of(stall))?;
        self.pool.end(subpartition);
        self.hurry_store();
        Ok(())
    }

    /// Queues the end, or with a `reason` the failure, of every subpartition that is still open.
    pub(super) fn end(&mut self, reason: Option<&str>) {
        self.abandon(Target::All);
        self.ended = true;
        if self.published.check_running().is_err() {
            // Whoever stopped it has told the consumers why.
            return self.pool.finish();
        }
        // It fails only if nobody is left to read it.
        let _ = self.write_last(Target::All, reason);
        self.pool.finish();
        self.store.iter().for_each(|store| _ = store.entry().post(StoreCommand::WriterEnded));
        match reason {
            Some(reason) => self.node.withdraw(&self.published, reason),
            // Subscribers may still come, until the wait is over or given up.
            None if self.pool.shared().is_shared() => self.node.report_if_spent(&self.published),
            None => self.node.end(&self.published),
        }
    }

    fn hurry_store(&self) {
        self.store.iter().for_each(|store| store.entry().hurry());
    }
}

impl Drop for PartitionWriter {
    fn drop(&mut self) {
        if !self.ended {
            let reason = if std::thread::panicking() {
                "its thread panicked"
            } else {
                "its writer was dropped without finish"
            };
            self.end(Some(reason));
        }
        if self.pool.shared().is_shared() {
            self.node.end(&self.published);
        }
    }
}

fn too_large(len: usize, limit: usize, setting: &str) -> Error {
    Error::new(
        ErrorKind::RecordTooLarge,
        format!("a record of {len} bytes is over the limit of {limit}; raise {setting}"),
    )
}
