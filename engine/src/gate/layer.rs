//! What a layer that owns a gate needs besides its [`reading`](super::reading) core.

use std::time::Instant;

use bytes::Bytes;

use super::records::{Run, aligned_copy};
use super::{Gate, Records};

impl Gate {
    pub(crate) fn is_open(&self, channel: usize) -> bool {
        self.channels.get(channel).is_some_and(|channel| channel.reader.is_some())
    }

    pub(crate) fn set_paused(&mut self, channel: usize, paused: bool) {
        if std::mem::replace(&mut self.channels[channel].paused, paused) && !paused {
            self.schedule.push(channel);
        }
    }

    pub(crate) fn set_limit(&mut self, channel: usize, bytes: Option<usize>) {
        if let Some(reader) = &mut self.channels[channel].reader {
            reader.set_window(bytes.map(|bytes| bytes as u64));
        }
    }

    /// What is unread of the run that the last step reported.
    #[inline]
    pub(crate) fn unread_bytes(&self) -> usize {
        self.lent.and_then(|channel| self.channels[channel].run.as_ref()).map_or(0, Run::unread_bytes)
    }

    /// Takes that run as a copy: its framed bytes, its number of records, and its alignment.
    pub(crate) fn copy_run(&mut self) -> (Bytes, u32, usize) {
        let records = self.records();
        let (channel, (framed, alignment)) = (records.channel(), records.framed());
        // Counting also finds a malformed run, which fails the channel at the next step.
        let (copy, count) = (aligned_copy(framed, alignment), records.count());
        self.probe.channels[channel].count_copy(copy.len());
        (copy, count as u32, alignment)
    }

    /// Lends a run of the layer's own as records of `channel`.
    pub(crate) fn lend<'a>(&'a self, channel: usize, run: &'a Run) -> Records<'a> {
        run.lend(channel, None, &self.probe.channels[channel])
    }

    /// Starts or stops the alignment time of the gate's metrics.
    pub(crate) fn set_aligning(&self, aligning: bool, now: Instant) {
        if aligning { self.probe.alignment.start(now) } else { self.probe.alignment.stop(|| now) }
    }
}
