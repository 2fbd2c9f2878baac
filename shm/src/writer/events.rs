//! Events: slots that are not data, and the room for their bodies.

use super::blocks::QUICK_SWEEP_SUBPARTITIONS;
use super::{Stall, Target, Writer};
use crate::buffer::pool::{Block, EXCLUSIVE_BYTES, EventRoom};
use crate::ring::Slot;

/// A slot that is not data. It stays in order with the data, and needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct RawEvent<'a> {
    /// The kind of event, from 1 to 15.
    pub tag: u8,
    /// For an event with a body, only the upper 32 bits of this arrive.
    pub value: u64,
    /// At most 32 KiB, or 4 KiB for [`EventRoom::Last`].
    pub body: &'a [u8],
    /// How much of the reserve it may use.
    pub room: EventRoom,
}

impl Writer {
    /// Sends `event` to the whole target, or to none of it.
    pub fn write_event(&mut self, target: Target, event: RawEvent<'_>) -> Result<(), Stall> {
        assert!((1..16).contains(&event.tag));
        let leave_slots = match event.room {
            EventRoom::Ordinary => self.config.reserved_slots,
            EventRoom::Reserved => 2,
            EventRoom::AfterData => 1,
            EventRoom::Last => 0,
        };
        self.select_recipients(target, |writer, subpartition| writer.has_slot(subpartition, leave_slots))?;
        let mut slot = Slot { value: event.value, tag: event.tag, ..Slot::default() };
        let mut block = None;
        if !event.body.is_empty() {
            let taken = self.take_event_block(target, event)?;
            let (offset, len) = (self.pool.range(taken).start, event.body.len());
            if taken.is_floating() {
                self.clear_block(taken, self.pool.range(taken), self.owner(target));
            }
            self.claim_single(target, self.address(offset), len).bytes().copy_from_slice(event.body);
            (slot.value, slot.len, block) =
                (event.value >> 32 << 32 | offset as u64, len as u32, Some(taken));
        }
        for index in 0..self.recipients.len() {
            let block = block.map(|block| self.pool.share(block));
            self.publish(self.recipients[index], slot, block);
        }
        block.into_iter().for_each(|block| self.pool.release(block));
        Ok(())
    }

    /// All subpartitions share the room for events. When that is taken, a body that fits the
    /// exclusive buffer goes where the target's data would, so it never waits for a sibling's reader.
    fn take_event_block(&mut self, target: Target, event: RawEvent<'_>) -> Result<Block, Stall> {
        self.pool.commit_error = None;
        let (owner, len) = (self.owner(target), event.body.len());
        let ends_one_of_many =
            event.room == EventRoom::Last && target != Target::All && self.states.len() > 1;
        let room = if ends_one_of_many { EventRoom::Ordinary } else { event.room };
        let shared = |writer: &mut Self| writer.pool.take_event(len, room);
        let own = |writer: &mut Self| {
            (len <= EXCLUSIVE_BYTES).then_some(())?;
            let granted = event.room != EventRoom::Ordinary || writer.pool.grant(owner, len, false).is_some();
            granted.then(|| writer.pool.take_floating(owner, len, len)).flatten().or_else(|| {
                if writer.tails[owner].as_ref().is_some_and(|(block, _)| block.is_exclusive()) {
                    writer.drop_tail(owner);
                }
                writer.pool.take_exclusive(owner)
            })
        };
        let any = |writer: &mut Self| shared(writer).or_else(|| own(writer));
        self.take_or_sweep(QUICK_SWEEP_SUBPARTITIONS, shared)
            .or_else(|| self.take_or_sweep(usize::MAX, any))
            .ok_or_else(|| match (self.pool.commit_error, target) {
                (Some(errno), _) => Stall::NoMemory(errno as i32),
                (None, Target::Subpartition(subpartition)) if len <= EXCLUSIVE_BYTES => {
                    Stall::Full(subpartition)
                }
                (None, _) => Stall::Crowded(self.recipients[0]),
            })
    }
}
