//! One channel of a gate: it turns its reader's chunks into runs of records and events.

use std::collections::VecDeque;
use std::sync::Arc;

use tidegate_shm::DATA;
use tidegate_transport::record::{barrier_flags, tag};
use tidegate_transport::{
    Acknowledgement, ChannelReader, ChunkInfo, Error, ErrorExt, Position, Result, limits,
};

use super::assembly::{Assembly, AssemblyBudget};
use super::records::{Records, Run};
use super::signals::SetId;
use crate::probe::ChannelProbe;
use crate::{Barrier, Event};

/// What one turn of a channel gave.
pub(super) enum Turn {
    Records,
    Event(Event),
    Announced {
        barrier: Barrier,
        follows_end_of_data: bool,
    },
    /// The channel's end. Its producer is not told until [`Channel::acknowledge_end`].
    End,
    /// The acknowledgement of its end has left the process.
    Acknowledged {
        reports_end: bool,
    },
    /// A [`Returned::EarlierError`].
    EarlierError(Box<Error>),
    /// It made progress but has nothing to report yet, as after one part of a large record.
    Busy,
    /// Nothing is there to read.
    Empty,
}

/// Something that a channel gives before it reads on, such as what an input has handed back.
pub(crate) enum Returned {
    Records(Run),
    Event(Event),
    /// An error that ends the channel when it is reported.
    Error(Error),
    /// An error that has ended the channel already. It is only reported, as a replacement may have
    /// come since.
    EarlierError(Error),
}

pub(super) struct Channel {
    /// `None` once it has ended.
    pub(super) reader: Option<ChannelReader>,
    pub(super) paused: bool,
    /// Whether its barriers are reported ahead of its data.
    pub(super) announces: bool,
    pub(super) run: Option<Run>,
    pub(super) probe: Arc<ChannelProbe>,
    returned: VecDeque<Returned>,
    assembly: Option<Assembly>,
    budget: Arc<AssemblyBudget>,
    limit_bytes: Option<usize>,
    /// The ready set in which its producer signals it. `None` once it has ended.
    pub(super) signal_set: Option<SetId>,
    /// The reader, between the channel's end and the acknowledgement of it.
    finished: Option<Box<ChannelReader>>,
    /// An acknowledgement that has yet to leave the process, and whether the end is reported then.
    leaving: Option<(Acknowledgement, bool)>,
    /// The records of its stream that come before the first that it has delivered.
    records_before: u64,
    /// Its position when it lost its reader.
    last_position: Option<Box<Position>>,
}

impl Channel {
    /// A channel that has no reader yet.
    pub(super) fn new(probe: Arc<ChannelProbe>, budget: Arc<AssemblyBudget>) -> Self {
        Self {
            reader: None,
            paused: false,
            announces: false,
            run: None,
            probe,
            returned: VecDeque::new(),
            assembly: None,
            budget,
            limit_bytes: None,
            signal_set: None,
            finished: None,
            leaving: None,
            records_before: 0,
            last_position: None,
        }
    }

    /// Starts to read from the channel's first producer, or from a replacement.
    pub(super) fn attach(&mut self, mut reader: ChannelReader, signal_set: Option<SetId>) {
        self.limit_bytes.into_iter().for_each(|bytes| reader.set_window(Some(bytes as u64)));
        (self.reader, self.signal_set) = (Some(reader), signal_set);
    }

    /// Whether its end or its error is still to be reported.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.reader.is_some() || !self.returned.is_empty() || self.is_acknowledging()
    }

    #[inline]
    pub(super) fn is_acknowledging(&self) -> bool {
        self.leaving.is_some()
    }

    pub(super) fn limit_bytes(&self) -> Option<usize> {
        self.limit_bytes
    }

    pub(super) fn set_limit(&mut self, bytes: Option<usize>) {
        if std::mem::replace(&mut self.limit_bytes, bytes) != bytes
            && let Some(reader) = &mut self.reader
        {
            reader.set_window(bytes.map(|bytes| bytes as u64));
        }
    }

    /// The whole records that it has taken from its producers.
    pub(super) fn records_taken(&self) -> u64 {
        self.probe.records.get()
    }

    /// The position after what the application has taken.
    pub(super) fn position(&self) -> Option<Position> {
        let Some(reader) = &self.reader else {
            // What was given back after the end is not counted any more.
            return self
                .last_position
                .as_deref()
                .copied()
                .filter(|_| self.returned.is_empty() && self.run.is_none());
        };
        let unread = |run: &Run| if run.unread_bytes() > 0 { u64::from(run.unread_records()) } else { 0 };
        let (mut records, mut events) = (self.run.as_ref().map_or(0, unread), 0);
        for returned in &self.returned {
            match returned {
                Returned::Records(run) => records += unread(run),
                Returned::Event(event) => events += u64::from(*event != Event::End),
                Returned::Error(_) | Returned::EarlierError(_) => {}
            }
        }
        reader.position_less(records, events)
    }

    /// Where a stored partition with the channel's stream has the record after those that were taken.
    pub(super) fn next_in_stream(&mut self) -> Position {
        let taken = self.records_taken();
        // A replacement that has never opened knows only where it was to start.
        let known = self.position().filter(|&position| position != Position::START || taken == 0);
        if let Some(records) = known.and_then(|position| position.records()) {
            self.records_before = records.wrapping_sub(taken);
        }
        known.unwrap_or(Position::after_records(self.records_before.wrapping_add(taken)))
    }

    fn take_reader(&mut self) -> Option<ChannelReader> {
        self.reader.as_ref()?;
        self.last_position = self.position().map(Box::new);
        self.reader.take()
    }

    /// Puts `items` in front of all that is unread. An error that ends the channel goes last.
    pub(super) fn give_back(&mut self, items: impl IntoIterator<Item = Returned>) {
        let (errors, mut queue): (VecDeque<_>, VecDeque<_>) =
            items.into_iter().partition(|item| matches!(item, Returned::Error(_)));
        if !queue.is_empty() {
            // A malformed run stays, and is reported when its turn comes.
            let _ = self.release_if_read();
            queue.extend(self.run.take().map(Returned::Records));
        }
        queue.extend(self.returned.drain(..).chain(errors));
        self.returned = queue;
    }

    /// Lends what is unread of the run that the last turn reported.
    #[inline(always)]
    pub(super) fn records(&self, index: usize) -> Records<'_> {
        self.run.as_ref().expect("a turn reported records").lend(index, self.reader.as_ref(), &self.probe)
    }

    /// After a run was lent: gives its buffer back, unless some of it was put back.
    #[inline]
    pub(super) fn release_if_read(&mut self) -> Result<()> {
        let Some(run) = &self.run else { return Ok(()) };
        if run.is_malformed()
            && let Some(reader) = &self.reader
        {
            return Err(reader.protocol_error("a record overruns its buffer"));
        }
        if run.unread_bytes() == 0 {
            self.reader.iter_mut().filter(|_| run.is_in_place()).for_each(ChannelReader::release);
            self.run = None;
        }
        Ok(())
    }

    /// Frees all that the channel holds. Before its end is acknowledged, that cancels it.
    pub(super) fn close(&mut self) {
        let _reader = self.take_reader();
        (self.run, self.assembly, self.finished, self.leaving) = (None, None, None, None);
        self.returned = VecDeque::new();
    }

    /// True if the acknowledgement has yet to leave the process.
    pub(super) fn acknowledge_end(&mut self, reports_end: bool) -> bool {
        let acknowledgement = self.finished.take().and_then(|reader| reader.acknowledge());
        self.leaving = acknowledgement.map(|acknowledgement| (acknowledgement, reports_end));
        self.is_acknowledging()
    }

    /// An error ends the channel, and the caller must close it.
    #[inline(always)]
    pub(super) fn turn(&mut self) -> Result<Turn> {
        if let Some(reader) = &mut self.reader {
            reader.apply_update();
            if self.announces
                && let Some(announcement) = reader.announcement()?
            {
                let barrier = Barrier::decode(&announcement.body, announcement.flags)
                    .map_err(|fault| reader.protocol_error(fault))?;
                let follows_end_of_data = announcement.flags & barrier_flags::AFTER_END_OF_DATA != 0;
                return Ok(Turn::Announced { barrier, follows_end_of_data });
            }
        } else if let Some((_, reports_end)) = self
            .leaving
            .take_if(|(leaving, reports_end)| leaving.has_left() && !(self.paused && *reports_end))
        {
            return Ok(Turn::Acknowledged { reports_end });
        }
        if self.paused {
            return Ok(Turn::Empty);
        }
        if self.run.is_some() {
            return Ok(Turn::Records);
        }
        if !self.returned.is_empty() {
            return self.next_returned();
        }
        let Some(reader) = &mut self.reader else { return Ok(Turn::Empty) };
        match reader.advance()? {
            None => Ok(Turn::Empty),
            Some(chunk) if chunk.tag == DATA => self.on_data(chunk),
            Some(chunk) => self.on_event(chunk),
        }
    }

    #[cold]
    fn next_returned(&mut self) -> Result<Turn> {
        Ok(match self.returned.pop_front() {
            Some(Returned::Records(run)) => {
                self.run = Some(run);
                Turn::Records
            }
            Some(Returned::Event(Event::End)) => Turn::End,
            Some(Returned::Event(event)) => Turn::Event(event),
            Some(Returned::Error(error)) => return Err(error),
            Some(Returned::EarlierError(error)) => Turn::EarlierError(error.into()),
            None => Turn::Empty,
        })
    }

    /// The short form of a turn, for a ring whose writer flushes small runs into one buffer. True if
    /// it has a run now. If not, nothing has changed.
    #[inline(always)]
    pub(super) fn short_turn(&mut self) -> bool {
        if self.paused || self.run.is_some() || self.assembly.is_some() || !self.returned.is_empty() {
            return false;
        }
        let Some(chunk) = self.reader.as_mut().and_then(ChannelReader::advance_in_slot) else { return false };
        self.start_run(chunk);
        true
    }

    #[inline(always)]
    fn on_data(&mut self, chunk: ChunkInfo) -> Result<Turn> {
        if chunk.value > 0 || self.assembly.is_some() {
            return self.on_part(chunk);
        }
        self.start_run(chunk);
        Ok(Turn::Records)
    }

    #[inline(always)]
    fn start_run(&mut self, chunk: ChunkInfo) {
        self.probe.count_buffer(chunk.len);
        self.probe.records.add(chunk.records.into());
        self.run = Some(Run::in_place(chunk.len, chunk.records, chunk.alignment));
    }

    #[inline(never)]
    fn on_part(&mut self, chunk: ChunkInfo) -> Result<Turn> {
        let reader = self.reader.as_mut().expect("it has just delivered");
        let (len, remaining) = (chunk.len, chunk.value as usize);
        self.probe.count_buffer(len);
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
        self.probe.records.add(1);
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
            (tag::END, None) => {
                self.finished = self.take_reader().map(Box::new);
                return Ok(Turn::End);
            }
            (tag, None) => Ok(Turn::Event(
                Event::decode(tag, chunk.value, body).map_err(|fault| reader.protocol_error(fault))?,
            )),
        };
        if tag::is_last(chunk.tag) {
            self.take_reader().and_then(ChannelReader::acknowledge);
        } else {
            reader.release();
        }
        outcome
    }
}
