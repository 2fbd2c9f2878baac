//! One channel of a gate: it turns its reader's chunks into runs of records and events.

use std::sync::Arc;

use tidegate_shm::DATA;
use tidegate_transport::record::tag;
use tidegate_transport::{ChannelReader, ChunkInfo, Error, ErrorExt, Result, limits};

use super::assembly::{Assembly, AssemblyBudget};
use super::records::{Records, Run};
use crate::probe::ChannelProbe;
use crate::{Barrier, Event};

/// What one turn of a channel gave.
pub(super) enum Turn {
    Records,
    Event(Event),
    Announced(Barrier),
    /// Work was done, but there is nothing to show for it yet.
    Busy,
    Dry,
}

pub(super) struct Channel {
    /// `None` once it has ended.
    pub(super) reader: Option<ChannelReader>,
    pub(super) paused: bool,
    pub(super) run: Option<Run>,
    assembly: Option<Assembly>,
    probe: Arc<ChannelProbe>,
    budget: Arc<AssemblyBudget>,
}

impl Channel {
    pub(super) fn new(reader: ChannelReader, probe: Arc<ChannelProbe>, budget: Arc<AssemblyBudget>) -> Self {
        Self { reader: Some(reader), paused: false, run: None, assembly: None, probe, budget }
    }

    /// Lends what is unread of the run that the last turn reported.
    #[inline]
    pub(super) fn records(&self, index: usize) -> Records<'_> {
        self.run.as_ref().expect("a turn reported records").lend(index, self.reader.as_ref(), &self.probe)
    }

    /// After a run was lent: gives its buffer back, unless some of it was put back.
    #[inline]
    pub(super) fn settle(&mut self) -> Result<()> {
        let (Some(run), Some(reader)) = (&self.run, &mut self.reader) else { return Ok(()) };
        if run.is_malformed() {
            return Err(reader.protocol_error("a record overruns its buffer"));
        }
        if run.unread_bytes() == 0 {
            self.run = None;
            reader.release();
        }
        Ok(())
    }

    /// Frees all that the channel holds. Before its end, that cancels it.
    pub(super) fn close(&mut self) {
        (self.run, self.assembly, self.reader) = (None, None, None);
    }

    /// An error ends the channel, and the caller must close it.
    #[inline(always)]
    pub(super) fn turn(&mut self, announce: bool) -> Result<Turn> {
        let Some(reader) = &mut self.reader else { return Ok(Turn::Dry) };
        reader.open_mail();
        if announce && let Some(announcement) = reader.announcement()? {
            let barrier =
                Barrier::decode(&announcement.body).map_err(|fault| reader.protocol_error(fault))?;
            return Ok(Turn::Announced(barrier));
        }
        if self.paused {
            return Ok(Turn::Dry);
        }
        if self.run.is_some() {
            return Ok(Turn::Records);
        }
        match reader.advance()? {
            None => Ok(Turn::Dry),
            Some(chunk) if chunk.tag == DATA => self.on_data(chunk),
            Some(chunk) => self.on_event(chunk),
        }
    }

    #[inline(always)]
    fn on_data(&mut self, chunk: ChunkInfo) -> Result<Turn> {
        let reader = self.reader.as_mut().expect("it has just delivered");
        let (len, remaining) = (reader.bytes().len(), chunk.value as usize);
        self.probe.buffers.add(1);
        self.probe.bytes.add(len as u64);
        self.probe.records.add(chunk.records.into());
        if remaining == 0 && self.assembly.is_none() {
            self.run = Some(Run::in_place(len, chunk.records, chunk.alignment));
            return Ok(Turn::Records);
        }
        self.on_part(chunk)
    }

    #[inline(never)]
    fn on_part(&mut self, chunk: ChunkInfo) -> Result<Turn> {
        let reader = self.reader.as_mut().expect("it has just delivered");
        let (len, remaining) = (reader.bytes().len(), chunk.value as usize);
        let mut assembly = match self.assembly.take() {
            Some(assembly) if assembly.missing_bytes == len + remaining => assembly,
            Some(_) => return Err(reader.protocol_error("the parts of a record do not add up")),
            None => Assembly::new(&self.budget, len + remaining)?,
        };
        assembly.add(reader.bytes())?;
        self.probe.count_copy(len);
        reader.release();
        if remaining > 0 {
            self.assembly = Some(assembly);
            return Ok(Turn::Busy);
        }
        self.run = Some(Run::owned(assembly.finish()?, 1, chunk.alignment));
        Ok(Turn::Records)
    }

    #[inline(never)]
    fn on_event(&mut self, chunk: ChunkInfo) -> Result<Turn> {
        let reader = self.reader.as_mut().expect("it has just delivered");
        let body = reader.bytes();
        let outcome = match (chunk.tag, self.assembly.take()) {
            (tag::ABANDON, _) => Ok(Turn::Busy),
            (tag::FAIL, _) => {
                let reason = String::from_utf8_lossy(&body[..body.len().min(limits::REASON_BYTES)]);
                Err(Error::producer_failed(&reader.handle().partition, &reason))
            }
            (_, Some(_)) => return Err(reader.protocol_error("an event interrupts a record")),
            (tag, None) => Ok(Turn::Event(
                Event::decode(tag, chunk.value, body).map_err(|fault| reader.protocol_error(fault))?,
            )),
        };
        if tag::is_last(chunk.tag) {
            self.reader.take().into_iter().for_each(ChannelReader::acknowledge);
        } else {
            reader.release();
        }
        outcome
    }
}
