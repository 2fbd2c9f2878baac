//! Events in C's form.

use tidegate::Barrier;
use tidegate_binding::Notice;

use crate::borrowed::Bytes;
use crate::code::{Outcome, invalid};

/// Not an event: the item holds records.
pub const TIDEGATE_RECORDS: u32 = 0;
/// Divides the stream for checkpoint `id`, with a `timestamp` and up to 16 KiB of `payload`. Ids must rise.
pub const TIDEGATE_BARRIER: u32 = 1;
/// Checkpoint `id` is given up.
pub const TIDEGATE_CANCEL_CHECKPOINT: u32 = 2;
/// No record before `timestamp` follows.
pub const TIDEGATE_WATERMARK: u32 = 3;
/// The producer has nothing to say for now, and must not hold watermarks back.
pub const TIDEGATE_IDLE: u32 = 4;
/// The producer is no longer idle.
pub const TIDEGATE_ACTIVE: u32 = 5;
/// No more records follow, but barriers may.
pub const TIDEGATE_END_OF_DATA: u32 = 6;
/// The application's own event: up to 16 KiB of `payload`.
pub const TIDEGATE_USER_EVENT: u32 = 7;
/// The channel has finished. It cannot be emitted.
pub const TIDEGATE_CHANNEL_END: u32 = 8;
/// From an input: take the snapshot now, and emit the event downstream as a TIDEGATE_BARRIER.
pub const TIDEGATE_SNAPSHOT: u32 = 9;
/// From an input: checkpoint `id` is complete here. Store `payload` with the snapshot, to restore from.
pub const TIDEGATE_COMPLETED: u32 = 10;
/// From an input: checkpoint `id` will never complete. `payload` says why, in UTF-8.
pub const TIDEGATE_ABORTED: u32 = 11;
/// A subscriber with when_behind=skip has missed `id` records here. It cannot be emitted.
pub const TIDEGATE_GAP: u32 = 12;
/// The channel has lost its connection, and dials again.
pub const TIDEGATE_RECONNECTING: u32 = 13;
/// The channel has a producer again, and goes on with no gap and no repeat.
pub const TIDEGATE_RECONNECTED: u32 = 14;
/// From a stage: its timer is due.
pub const TIDEGATE_TIMER: u32 = 15;

/// A barrier's flag: every input must align it, whatever its mode, as for a savepoint.
pub const TIDEGATE_ALIGNED: u32 = 1;

/// What travels in order with the records. `kind` says which fields count, and the others are zero.
/// Ignore a kind or a flag that you do not know.
#[repr(C)]
pub struct Event {
    kind: u32,
    flags: u32,
    id: u64,
    timestamp: i64,
    payload: Bytes,
}

/// An event for C to read, and what its payload points into.
pub(crate) type LentEvent = (Event, tidegate::Bytes);

impl Event {
    pub(crate) fn plain(kind: u32) -> Self {
        Self { kind, flags: 0, id: 0, timestamp: 0, payload: Bytes::lend(&[]) }
    }

    fn with(self, payload: tidegate::Bytes) -> LentEvent {
        (Self { payload: Bytes::lend(&payload), ..self }, payload)
    }

    fn of_barrier(kind: u32, barrier: &Barrier) -> LentEvent {
        let flags = if barrier.is_aligned() { TIDEGATE_ALIGNED } else { 0 };
        let event = Self { flags, id: barrier.id(), timestamp: barrier.timestamp(), ..Self::plain(kind) };
        event.with(tidegate::Bytes::copy_from_slice(barrier.payload()))
    }

    pub(crate) fn of(notice: Notice) -> LentEvent {
        use tidegate::Event as Sent;
        let event = match notice {
            Notice::Event(Sent::Barrier(barrier)) => return Self::of_barrier(TIDEGATE_BARRIER, &barrier),
            Notice::Event(Sent::User(payload)) => return Self::plain(TIDEGATE_USER_EVENT).with(payload),
            Notice::Event(Sent::CancelCheckpoint(id)) => {
                Self { id, ..Self::plain(TIDEGATE_CANCEL_CHECKPOINT) }
            }
            Notice::Event(Sent::Watermark(timestamp)) => {
                Self { timestamp, ..Self::plain(TIDEGATE_WATERMARK) }
            }
            Notice::Event(Sent::Idle) => Self::plain(TIDEGATE_IDLE),
            Notice::Event(Sent::Active) => Self::plain(TIDEGATE_ACTIVE),
            Notice::Event(Sent::EndOfData) => Self::plain(TIDEGATE_END_OF_DATA),
            Notice::Event(Sent::End) => Self::plain(TIDEGATE_CHANNEL_END),
            Notice::Event(Sent::Gap(id)) => Self { id, ..Self::plain(TIDEGATE_GAP) },
            Notice::Snapshot(barrier) => return Self::of_barrier(TIDEGATE_SNAPSHOT, &barrier),
            Notice::Completed(checkpoint) => {
                let state = checkpoint.state().to_bytes();
                return Self { id: checkpoint.id(), ..Self::plain(TIDEGATE_COMPLETED) }.with(state.into());
            }
            Notice::Aborted(id, reason, _) => {
                return Self { id, ..Self::plain(TIDEGATE_ABORTED) }.with(reason.to_string().into());
            }
            Notice::Reconnecting => Self::plain(TIDEGATE_RECONNECTING),
            Notice::Reconnected => Self::plain(TIDEGATE_RECONNECTED),
            Notice::Timer => Self::plain(TIDEGATE_TIMER),
            Notice::Event(_) | Notice::Unknown => Self::plain(u32::MAX),
        };
        event.with(tidegate::Bytes::new())
    }

    pub(crate) fn get(&self) -> Outcome<tidegate::Event> {
        let payload = || self.payload.get().map(tidegate::Bytes::copy_from_slice);
        Ok(match (self.kind, self.flags) {
            (TIDEGATE_BARRIER, 0 | TIDEGATE_ALIGNED) => {
                let barrier = Barrier::new(self.id, self.timestamp).with_payload(payload()?);
                tidegate::Event::Barrier(if self.flags == 0 { barrier } else { barrier.aligned() })
            }
            (TIDEGATE_CANCEL_CHECKPOINT, 0) => tidegate::Event::CancelCheckpoint(self.id),
            (TIDEGATE_WATERMARK, 0) => tidegate::Event::Watermark(self.timestamp),
            (TIDEGATE_IDLE, 0) => tidegate::Event::Idle,
            (TIDEGATE_ACTIVE, 0) => tidegate::Event::Active,
            (TIDEGATE_END_OF_DATA, 0) => tidegate::Event::EndOfData,
            (TIDEGATE_USER_EVENT, 0) => tidegate::Event::User(payload()?),
            (kind, flags) => {
                return Err(invalid(format_args!(
                    "an event of kind {kind} with flags {flags} cannot be emitted"
                )));
            }
        })
    }
}
