//! One channel of a gate: it turns its inlet's deliveries into runs of records and events.

use std::sync::Arc;

use tidegate_shm::DATA;
use tidegate_transport::record::tag;
use tidegate_transport::{Delivery, Error, Inlet, Result, limits};

use super::assembly::{Assembly, Workshop};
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
    pub(super) inlet: Option<Inlet>,
    pub(super) paused: bool,
    pub(super) run: Option<Run>,
    assembly: Option<Assembly>,
    probe: Arc<ChannelProbe>,
    workshop: Arc<Workshop>,
}

impl Channel {
    pub(super) fn new(inlet: Inlet, probe: Arc<ChannelProbe>, workshop: Arc<Workshop>) -> Self {
        Self { inlet: Some(inlet), paused: false, run: None, assembly: None, probe, workshop }
    }

    /// Lends what is unread of the run that the last turn reported.
    #[inline]
    pub(super) fn records(&self, index: usize) -> Records<'_> {
        self.run.as_ref().expect("a turn reported records").lend(index, self.inlet.as_ref(), &self.probe)
    }

    /// After a run was lent: gives its buffer back, unless some of it was put back.
    #[inline]
    pub(super) fn settle(&mut self) -> Result<()> {
        let (Some(run), Some(inlet)) = (&self.run, &mut self.inlet) else { return Ok(()) };
        if run.is_malformed() {
            return Err(inlet.protocol_error("a record overruns its buffer"));
        }
        if run.unread_bytes() == 0 {
            self.run = None;
            inlet.release();
        }
        Ok(())
    }

    /// Frees all that the channel holds. Before its end, that cancels it.
    pub(super) fn close(&mut self) {
        (self.run, self.assembly, self.inlet) = (None, None, None);
    }

    /// An error ends the channel, and the caller must close it.
    #[inline(always)]
    pub(super) fn turn(&mut self, announce: bool) -> Result<Turn> {
        let Some(inlet) = &mut self.inlet else { return Ok(Turn::Dry) };
        inlet.open_mail();
        if announce && let Some(announcement) = inlet.announcement()? {
            let barrier = Barrier::decode(&announcement.body).map_err(|fault| inlet.protocol_error(fault))?;
            return Ok(Turn::Announced(barrier));
        }
        if self.paused {
            return Ok(Turn::Dry);
        }
        if self.run.is_some() {
            return Ok(Turn::Records);
        }
        match inlet.advance()? {
            None => Ok(Turn::Dry),
            Some(delivery) if delivery.tag == DATA => self.on_data(delivery),
            Some(delivery) => self.on_note(delivery),
        }
    }

    #[inline(always)]
    fn on_data(&mut self, delivery: Delivery) -> Result<Turn> {
        let inlet = self.inlet.as_mut().expect("it has just delivered");
        let (len, remaining) = (inlet.bytes().len(), delivery.value as usize);
        self.probe.buffers.add(1);
        self.probe.bytes.add(len as u64);
        self.probe.records.add(delivery.records.into());
        if remaining == 0 && self.assembly.is_none() {
            self.run = Some(Run::in_place(len, delivery.records, delivery.alignment));
            return Ok(Turn::Records);
        }
        self.on_part(delivery)
    }

    #[inline(never)]
    fn on_part(&mut self, delivery: Delivery) -> Result<Turn> {
        let inlet = self.inlet.as_mut().expect("it has just delivered");
        let (len, remaining) = (inlet.bytes().len(), delivery.value as usize);
        let mut assembly = match self.assembly.take() {
            Some(assembly) if assembly.missing_bytes == len + remaining => assembly,
            Some(_) => return Err(inlet.protocol_error("the parts of a record do not add up")),
            None => Assembly::new(&self.workshop, len + remaining)?,
        };
        assembly.add(inlet.bytes())?;
        self.probe.count_copy(len);
        inlet.release();
        if remaining > 0 {
            self.assembly = Some(assembly);
            return Ok(Turn::Busy);
        }
        self.run = Some(Run::owned(assembly.finish()?, 1, delivery.alignment));
        Ok(Turn::Records)
    }

    #[inline(never)]
    fn on_note(&mut self, delivery: Delivery) -> Result<Turn> {
        let inlet = self.inlet.as_mut().expect("it has just delivered");
        let body = inlet.bytes();
        let outcome = match (delivery.tag, self.assembly.take()) {
            (tag::ABANDON, _) => Ok(Turn::Busy),
            (tag::FAIL, _) => {
                let reason = String::from_utf8_lossy(&body[..body.len().min(limits::REASON_BYTES)]);
                Err(Error::producer_failed(&inlet.handle().partition, &reason))
            }
            (_, Some(_)) => return Err(inlet.protocol_error("an event interrupts a record")),
            (tag, None) => Ok(Turn::Event(
                Event::decode(tag, delivery.value, body).map_err(|fault| inlet.protocol_error(fault))?,
            )),
        };
        if tag::is_last(delivery.tag) {
            self.inlet.take().into_iter().for_each(Inlet::acknowledge);
        } else {
            inlet.release();
        }
        outcome
    }
}
