//! What a [`Stage`](crate::Stage) and the Python package need from a partition, to write elements that they hold.

use std::task::{Context, Poll};

use tidegate_shm::Target;
use tidegate_transport::Result;

use super::Partition;
use super::sending::{Destination, Element, PendingWrite};

fn target_of(subpartition: Option<usize>) -> Target {
    subpartition.map_or(Target::All, Target::Subpartition)
}

impl Partition {
    /// The subpartition that `to` stands for now, or `None` for all. A turn is used up.
    #[inline]
    #[doc(hidden)]
    pub fn resolve(&mut self, to: Destination) -> Option<usize> {
        match to {
            Destination::Subpartition(subpartition) => Some(subpartition),
            Destination::RoundRobin => {
                let turn = self.round_robin.next_open(&self.waiter.writer.pool);
                self.round_robin.advance();
                Some(turn)
            }
            Destination::All => None,
        }
    }

    /// Refuses what could never be written, whatever room there is.
    pub(crate) fn check_element(&self, to: Option<usize>, element: Element<'_>) -> Result<()> {
        self.waiter.writer.check(target_of(to))?;
        match element {
            Element::Record(record) => self.waiter.writer.check_size(&record),
            Element::Event(event) => event.encode().map(drop),
        }
    }

    /// One poll of a write. The caller keeps `written_bytes`, which starts at 0, between polls.
    /// While that is above 0, no other record may begin on the same subpartitions.
    #[inline]
    #[doc(hidden)]
    pub fn poll_element(
        &mut self,
        cx: &mut Context<'_>,
        to: Option<usize>,
        element: Element<'_>,
        written_bytes: &mut usize,
    ) -> Poll<Result<()>> {
        let mut write = PendingWrite { target: target_of(to), element, written_bytes: *written_bytes };
        if write.append(&mut self.waiter.writer) {
            return Poll::Ready(Ok(()));
        }
        let outcome = self.waiter.poll(cx, |writer| write.step(writer, true));
        *written_bytes = write.written_bytes;
        outcome
    }

    /// Adds to the node's `copied_bytes`.
    pub(crate) fn count_copy(&self, len: usize) {
        self.waiter.writer.node.count_copy(len);
    }
}
