//! The writer's core. Nothing here waits: each step is done, or says whom to wait for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{Copier, HOME_BYTES, LaneState, Note, NoteRoom, Stall, Target, Writer};
use tidegate_transport::record::{stride, tag};
use tidegate_transport::{Error, ErrorKind, Export, Port, Result, Transport, limits};

use super::Record;

/// The default alignment. The hot path is compiled for it, which folds its arithmetic away.
pub(super) const PLAIN: usize = 4;

/// How long a record waits for the consumers of other subpartitions to free a buffer for it. Then
/// it goes in parts through its own, which costs a copy.
const SIBLING_PATIENCE: Duration = Duration::from_millis(20);

/// How a step that did not fail came out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Done,
    /// This subpartition has no room.
    Full(usize),
}

pub(crate) struct Outlet {
    pub(super) writer: Writer,
    pub(super) alignment: usize,
    max_record_bytes: usize,
    /// The hot path takes records below this size. It is 0 unless the alignment is the default.
    pub(super) plain_below_bytes: usize,
    copier: Copier,
    pub(super) max_reserve_bytes: usize,
    pub(super) export: Arc<Export>,
    pub(super) port: Port,
    /// Where a spanning record is half-way. It is abandoned if anything else comes next.
    spanning: Option<Target>,
    /// When the [`SIBLING_PATIENCE`] ends, from the first record that was crowded out until one is not.
    patient_until: Option<Instant>,
    /// When the last step is worth taking again, even if no consumer has rung.
    pub(super) retry_at: Option<Instant>,
    ended: bool,
}

impl Outlet {
    pub(super) fn new(
        writer: Writer,
        export: Arc<Export>,
        port: Port,
        alignment: usize,
        max_record_bytes: usize,
        max_reserve_bytes: usize,
    ) -> Self {
        Self {
            writer,
            alignment,
            max_record_bytes,
            plain_below_bytes: if alignment == PLAIN {
                Copier::MIN_BYTES.min(max_reserve_bytes + 1)
            } else {
                0
            },
            copier: Copier::default(),
            max_reserve_bytes,
            export,
            port,
            spanning: None,
            patient_until: None,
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
        let Some(mut claim) = self.writer.claim_open(target, record.stride(len, alignment)) else {
            return false;
        };
        record.frame(len, alignment, claim.bytes(), <[u8]>::copy_from_slice);
        claim.commit();
        true
    }

    /// Checks that `target` can be written to.
    pub(super) fn check(&self, target: Target) -> Result<()> {
        let count = self.export.lanes.len();
        match (target, self.export.stopped.get()) {
            (_, Some(error)) => Err(error.clone()),
            (Target::Lane(lane), None) if lane >= count => Err(Error::invalid(format!(
                "partition \"{}\" has no subpartition {lane}: it has {count}, counted from 0",
                self.export.name
            ))),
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
            let _ = self
                .writer
                .note(target, Note { tag: tag::ABANDON, value: 0, body: &[], room: NoteRoom::AfterData });
        }
    }

    fn stalled(&mut self, stall: Stall) -> Result<Step> {
        match stall {
            Stall::Full(lane) | Stall::Crowded(lane) => Ok(Step::Full(lane)),
            Stall::Closed(lane) => Err(self.why_closed(lane)),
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
    ) -> Result<Step> {
        let (len, alignment) = (record.len(), self.alignment);
        if len > self.max_record_bytes {
            return Err(too_large(len, self.max_record_bytes, "max_record_bytes"));
        }
        let stride = record.stride(len, alignment);
        if written.as_deref().is_none_or(|&written| written == 0) {
            self.begin(target)?;
            match self.writer.claim(target, stride) {
                Ok(mut claim) => {
                    record.frame(len, alignment, claim.bytes(), |to, from| self.copier.copy(to, from));
                    claim.commit();
                    self.patient_until = self.patient_until.filter(|_| stride <= HOME_BYTES);
                    return Ok(Step::Done);
                }
                Err(Stall::Crowded(lane)) if written.is_some() => {
                    let now = Instant::now();
                    if now < *self.patient_until.get_or_insert(now + SIBLING_PATIENCE) {
                        self.retry_at = self.patient_until;
                        return Ok(Step::Full(lane));
                    }
                }
                Err(Stall::NoRun) => {}
                Err(stall) => return self.stalled(stall),
            }
        }
        let Some(written) = written else { return self.stalled(Stall::NoRun) };
        while *written < stride {
            self.check(target)?;
            let mut claim = match self.writer.claim_part(target, stride - *written) {
                Ok(claim) => claim,
                Err(stall) => return self.stalled(stall),
            };
            record.frame_part(alignment, *written, claim.bytes(), &mut self.copier);
            *written += claim.as_slice().len();
            claim.commit_part((stride - *written) as u32);
            self.spanning = (*written < stride).then_some(target);
        }
        Ok(Step::Done)
    }

    /// Makes sure that the next claim of `len` payload bytes on `lane` succeeds.
    pub(super) fn prepare(&mut self, lane: usize, len: usize) -> Result<Step> {
        if len > self.max_reserve_bytes {
            let setting = if len > self.max_record_bytes { "max_record_bytes" } else { "max_reserve_bytes" };
            return Err(too_large(len, self.max_reserve_bytes, setting));
        }
        self.begin(Target::Lane(lane))?;
        match self.writer.prepare(Target::Lane(lane), stride(len, self.alignment)) {
            Ok(()) => Ok(Step::Done),
            Err(stall) => self.stalled(stall),
        }
    }

    pub(crate) fn note(&mut self, target: Target, note: Note<'_>) -> Result<Step> {
        self.begin(target)?;
        self.writer.note(target, note).map_or_else(|stall| self.stalled(stall), |()| Ok(Step::Done))
    }

    pub(crate) fn room(&mut self, lane: usize) -> Result<Step> {
        self.check(Target::Lane(lane))?;
        self.writer.room(lane).map_or_else(|stall| self.stalled(stall), |()| Ok(Step::Done))
    }

    /// Queues the end, or with a `reason` the failure. Returns the subpartitions that got it.
    pub(super) fn end(&mut self, reason: Option<&str>) -> Vec<usize> {
        self.abandon();
        self.ended = true;
        if self.export.stopped.get().is_some() {
            // Whoever stopped it has told the consumers why.
            return Vec::new();
        }
        let reason = reason.map(limits::cut_reason);
        let (tag, body) = reason.map_or((tag::END, &[][..]), |reason| (tag::FAIL, reason.as_bytes()));
        let sent = self.writer.note(Target::All, Note { tag, value: 0, body, room: NoteRoom::Last });
        let audience = if sent.is_ok() { self.writer.audience().to_vec() } else { Vec::new() };
        self.writer.seal_all();
        match reason {
            Some(reason) => self.port.withdraw(&self.export, reason),
            None => self.port.end(&self.export),
        }
        self.drive();
        audience
    }

    /// Sends what is flushed, if callers drive the I/O.
    #[inline]
    pub(super) fn drive(&self) {
        if let Some(assist) = self.port.assist() {
            assist.drive(false);
        }
    }

    pub(super) fn why_closed(&mut self, lane: usize) -> Error {
        let (state, _) = self.writer.progress(lane);
        let status = &self.export.lanes[lane];
        let (transport, peer) = status
            .consumer
            .get()
            .map_or((Transport::Shm, "the consumer"), |(transport, peer)| (*transport, peer));
        // A local consumer that cancels and then exits has still cancelled.
        let cancelled = |fate: &Error| {
            state == LaneState::Cancelled && transport != Transport::Tcp && fate.kind() == ErrorKind::PeerLost
        };
        let error = match status.fate.get().filter(|fate| !cancelled(fate)) {
            _ if state == LaneState::Corrupt => {
                Error::protocol(peer, "its ring shows a release or a state that cannot be")
            }
            Some(fate) => fate.clone(),
            None => Error::cancelled(peer),
        };
        error.on_channel(lane)
    }
}

impl Drop for Outlet {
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
