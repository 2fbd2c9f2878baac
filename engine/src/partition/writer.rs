//! The writer's core. Nothing here waits: each step is done, or says whom to wait for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{Copier, EXCLUSIVE_BYTES, EventRoom, RawEvent, RingState, Stall, Target, Writer};
use tidegate_transport::record::{stride, tag};
use tidegate_transport::{
    Error, ErrorExt, ErrorKind, NodeHandle, PublishedPartition, Result, Transport, limits,
};

use super::Record;

/// The default alignment. The hot path is compiled for it, which folds its arithmetic away.
pub(super) const PLAIN: usize = 4;

/// How long a record waits for the consumers of other subpartitions to free a buffer for it. Then
/// it goes in parts through its own, which costs a copy.
const SIBLING_WAIT: Duration = Duration::from_millis(20);

/// How a step that did not fail came out.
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
    /// The hot path takes records below this size. It is 0 unless the alignment is the default.
    pub(super) plain_below_bytes: usize,
    copier: Copier,
    pub(super) max_reserve_bytes: usize,
    pub(super) published: Arc<PublishedPartition>,
    pub(super) node: NodeHandle,
    /// Where a spanning record is half-way. It is abandoned if anything else comes next.
    spanning: Option<Target>,
    /// When the [`SIBLING_WAIT`] ends, from the first record that was crowded out until one is not.
    sibling_wait_ends: Option<Instant>,
    /// Retry the blocked write at this time, even without a wake-up.
    pub(super) retry_at: Option<Instant>,
    ended: bool,
}

impl PartitionWriter {
    pub(super) fn new(
        pool: Writer,
        published: Arc<PublishedPartition>,
        node: NodeHandle,
        alignment: usize,
        max_record_bytes: usize,
        max_reserve_bytes: usize,
    ) -> Self {
        Self {
            pool,
            alignment,
            max_record_bytes,
            plain_below_bytes: if alignment == PLAIN {
                Copier::MIN_BYTES.min(max_reserve_bytes + 1)
            } else {
                0
            },
            copier: Copier::default(),
            max_reserve_bytes,
            published,
            node,
            spanning: None,
            sibling_wait_ends: None,
            retry_at: None,
            ended: false,
        }
    }

    /// The hot path: writes `record` if it is small and fits the open buffer.
    #[inline(always)]
    pub(super) fn append(&mut self, target: Target, record: &Record<'_>) -> bool {
        let len = record.len();
        if len < self.plain_below_bytes {
            return self.append_as(target, record, len, PLAIN);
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
        record.frame(len, alignment, claim.bytes(), <[u8]>::copy_from_slice);
        claim.commit();
        true
    }

    /// Checks that `target` can be written to.
    pub(super) fn check(&self, target: Target) -> Result<()> {
        let count = self.published.subpartitions.len();
        match (target, self.published.stopped.get()) {
            (_, Some(error)) => Err(error.clone()),
            (Target::Subpartition(subpartition), None) if subpartition >= count => {
                Err(Error::invalid(format!(
                    "partition \"{}\" has no subpartition {subpartition}: it has {count}, counted from 0",
                    self.published.name
                )))
            }
            _ => Ok(()),
        }
    }

    fn begin(&mut self, target: Target) -> Result<()> {
        self.abandon();
        self.check(target)
    }

    fn abandon(&mut self) {
        if let Some(target) = self.spanning.take() {
            // It has a slot of its own, so it fails only if nobody is left to read it.
            let _ = self.pool.write_event(
                target,
                RawEvent { tag: tag::ABANDON, value: 0, body: &[], room: EventRoom::AfterData },
            );
        }
    }

    fn stalled(&mut self, stall: Stall) -> Result<WriteStep> {
        match stall {
            Stall::Full(subpartition) | Stall::Crowded(subpartition) => Ok(WriteStep::Full(subpartition)),
            Stall::Closed(subpartition) => Err(self.why_closed(subpartition)),
            Stall::NoRun => {
                let limit = self.max_reserve_bytes;
                let advice = "use a call that waits, or raise max_reserve_bytes";
                let message =
                    format!("a record over {limit} bytes cannot be written in one step now; {advice}");
                Err(Error::new(ErrorKind::RecordTooLarge, message))
            }
        }
    }

    /// Writes `record`. With `written`, which starts at 0, it may go in parts over several steps.
    pub(crate) fn write(
        &mut self,
        target: Target,
        record: &Record<'_>,
        written: Option<&mut usize>,
    ) -> Result<WriteStep> {
        let (len, alignment) = (record.len(), self.alignment);
        if len > self.max_record_bytes {
            return Err(too_large(len, self.max_record_bytes, "max_record_bytes"));
        }
        let stride = record.stride(len, alignment);
        if written.as_deref().is_none_or(|&written| written == 0) {
            self.begin(target)?;
            match self.pool.claim(target, stride) {
                Ok(mut claim) => {
                    record.frame(len, alignment, claim.bytes(), |to, from| self.copier.copy(to, from));
                    claim.commit();
                    self.sibling_wait_ends = self.sibling_wait_ends.filter(|_| stride <= EXCLUSIVE_BYTES);
                    return Ok(WriteStep::Done);
                }
                Err(Stall::Crowded(subpartition)) if written.is_some() => {
                    let now = Instant::now();
                    if now < *self.sibling_wait_ends.get_or_insert(now + SIBLING_WAIT) {
                        self.retry_at = self.sibling_wait_ends;
                        return Ok(WriteStep::Full(subpartition));
                    }
                }
                Err(Stall::NoRun) => {}
                Err(stall) => return self.stalled(stall),
            }
        }
        let Some(written) = written else { return self.stalled(Stall::NoRun) };
        while *written < stride {
            self.check(target)?;
            let mut claim = match self.pool.claim_part(target, stride - *written) {
                Ok(claim) => claim,
                Err(stall) => return self.stalled(stall),
            };
            record.frame_part(alignment, *written, claim.bytes(), &mut self.copier);
            *written += claim.as_slice().len();
            claim.commit_part((stride - *written) as u32);
            self.spanning = (*written < stride).then_some(target);
        }
        Ok(WriteStep::Done)
    }

    /// Makes sure that the next claim of `len` payload bytes on `subpartition` succeeds.
    pub(super) fn prepare(&mut self, subpartition: usize, len: usize) -> Result<WriteStep> {
        if len > self.max_reserve_bytes {
            let setting = if len > self.max_record_bytes { "max_record_bytes" } else { "max_reserve_bytes" };
            return Err(too_large(len, self.max_reserve_bytes, setting));
        }
        self.begin(Target::Subpartition(subpartition))?;
        match self.pool.prepare(Target::Subpartition(subpartition), stride(len, self.alignment)) {
            Ok(()) => Ok(WriteStep::Done),
            Err(stall) => self.stalled(stall),
        }
    }

    pub(crate) fn write_event(&mut self, target: Target, event: RawEvent<'_>) -> Result<WriteStep> {
        self.begin(target)?;
        self.pool
            .write_event(target, event)
            .map_or_else(|stall| self.stalled(stall), |()| Ok(WriteStep::Done))
    }

    pub(crate) fn room(&mut self, subpartition: usize) -> Result<WriteStep> {
        self.check(Target::Subpartition(subpartition))?;
        self.pool.room(subpartition).map_or_else(|stall| self.stalled(stall), |()| Ok(WriteStep::Done))
    }

    /// Queues the end, or with a `reason` the failure. Returns the subpartitions that got it.
    pub(super) fn end(&mut self, reason: Option<&str>) -> Vec<usize> {
        self.abandon();
        self.ended = true;
        if self.published.stopped.get().is_some() {
            // Whoever stopped it has told the consumers why.
            return Vec::new();
        }
        let reason = reason.map(limits::cut_reason);
        let (tag, body) = reason.map_or((tag::END, &[][..]), |reason| (tag::FAIL, reason.as_bytes()));
        let sent =
            self.pool.write_event(Target::All, RawEvent { tag, value: 0, body, room: EventRoom::Last });
        let recipients = if sent.is_ok() { self.pool.recipients().to_vec() } else { Vec::new() };
        self.pool.seal_all();
        match reason {
            Some(reason) => self.node.withdraw(&self.published, reason),
            None => self.node.end(&self.published),
        }
        self.drive();
        recipients
    }

    /// Sends what is flushed, if callers drive the I/O.
    #[inline]
    pub(super) fn drive(&self) {
        if let Some(caller_driver) = self.node.caller_driver() {
            caller_driver.drive(false);
        }
    }

    pub(super) fn why_closed(&mut self, subpartition: usize) -> Error {
        let (state, _) = self.pool.progress(subpartition);
        let status = &self.published.subpartitions[subpartition];
        let (transport, peer) = status
            .consumer
            .get()
            .map_or((Transport::Shm, "the consumer"), |(transport, peer)| (*transport, peer));
        // A local consumer that cancels and then exits has still cancelled.
        let cancelled = |fate: &Error| {
            state == RingState::Cancelled && transport != Transport::Tcp && fate.kind() == ErrorKind::PeerLost
        };
        let error = match status.fate.get().filter(|fate| !cancelled(fate)) {
            _ if state == RingState::Corrupt => {
                Error::protocol(peer, "its ring shows a release or a state that cannot be")
            }
            Some(fate) => fate.clone(),
            None => Error::cancelled(peer),
        };
        error.on_channel(subpartition)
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
    }
}

fn too_large(len: usize, limit: usize, setting: &str) -> Error {
    Error::new(
        ErrorKind::RecordTooLarge,
        format!("a record of {len} bytes is over the limit of {limit}; raise {setting}"),
    )
}
