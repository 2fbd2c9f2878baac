//! One channel of a gate: it turns its reader's chunks into runs of records and events.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tidegate_shm::{Chunk, DATA, Glance, Reader, prefetch};
use tidegate_transport::record::{OVERTAKEN, barrier_flags, tag};
use tidegate_transport::{
    Acknowledgement, ChannelReader, Error, ErrorExt, ErrorKind, Position, Result, limits,
};

use super::assembly::{Assembly, AssemblyBudget};
use super::records::{PREFETCH_BYTES, Run};
use crate::Event;
use crate::metrics::probe::ChannelProbe;

/// What one turn of a channel gave.
pub(super) enum Turn {
    /// Whole records, in place.
    Records(Chunk),
    /// What was put back or put together.
    Run(Run),
    Event(Event),
    Announced {
        event: Event,
        follows_end_of_data: bool,
    },
    /// The channel's end. Its producer is not told until [`Channel::acknowledge_end`].
    End,
    /// The acknowledgement of its end has left the process.
    Acknowledged {
        reports_end: bool,
    },
    /// It has lost its connection, or has another.
    Connection {
        is_up: bool,
    },
    /// A [`Returned::EarlierError`].
    EarlierError(Error),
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
    reader: Option<ChannelReader>,
    /// Its next turn has more to do than to read: it was signalled or paused, something was put back, and so on.
    needs_attention: bool,
    /// It is a ring that the gate watches.
    is_polled: bool,
    /// The scheduler's last round in which it gave something.
    pub(super) busy_round: u32,
    /// Apart from the fields above, which every read uses.
    state: Box<ChannelState>,
}

struct ChannelState {
    paused: bool,
    /// Whether its barriers are reported ahead of its data.
    announces: bool,
    limit_bytes: Option<usize>,
    returned: VecDeque<Returned>,
    assembly: Option<Assembly>,
    budget: Arc<AssemblyBudget>,
    probe: Arc<ChannelProbe>,
    /// The reader, between the channel's end and the acknowledgement of it.
    finished: Option<ChannelReader>,
    /// An acknowledgement that has yet to leave the process, and whether the end is reported then.
    leaving: Option<(Acknowledgement, bool)>,
    /// The records of its stream that come before the first that it has delivered.
    records_before: u64,
    /// Its position when it lost its reader.
    last_position: Option<Position>,
    /// Likewise: see [`Channel::subscribed_at`].
    subscribed_at: Option<Position>,
}

impl Channel {
    pub(super) fn new(reader: ChannelReader, probe: Arc<ChannelProbe>, budget: Arc<AssemblyBudget>) -> Self {
        let state = ChannelState {
            paused: false,
            announces: false,
            limit_bytes: None,
            returned: VecDeque::new(),
            assembly: None,
            budget,
            probe,
            finished: None,
            leaving: None,
            records_before: 0,
            last_position: None,
            subscribed_at: None,
        };
        Self {
            reader: Some(reader),
            needs_attention: true,
            is_polled: false,
            busy_round: 0,
            state: state.into(),
        }
    }

    /// The start of each turn. After [`Glance::Other`], [`Channel::attend`] does the rest.
    #[inline(always)]
    pub(super) fn glance(&mut self) -> Glance {
        if self.needs_attention {
            return Glance::Other;
        }
        self.reader.as_mut().map_or(Glance::Other, ChannelReader::glance)
    }

    #[inline(always)]
    pub(super) fn reader(&self) -> Option<&ChannelReader> {
        self.reader.as_ref()
    }

    /// The application is done with the current chunk.
    #[inline(always)]
    pub(super) fn release(&mut self) {
        if let Some(reader) = &mut self.reader {
            reader.release();
        }
    }

    /// The rest of a turn that a glance does not settle. An error ends the channel, and the caller must
    /// close it.
    pub(super) fn attend(&mut self) -> Result<Turn> {
        let turn = self.turn();
        let ChannelState { paused, announces, returned, assembly, .. } = &*self.state;
        let is_plain = !paused && !announces && returned.is_empty() && assembly.is_none();
        self.needs_attention = !is_plain || !self.reader.as_ref().is_some_and(ChannelReader::is_plain);
        // A paused ring needs watching only if its barriers are to be announced.
        self.is_polled = (!paused || *announces) && self.reader().and_then(ChannelReader::ring).is_some();
        turn
    }

    fn turn(&mut self) -> Result<Turn> {
        if self.needs_attention
            && let Some(turn) = self.before_reading()?
        {
            return Ok(turn);
        }
        let Some(reader) = &mut self.reader else { return Ok(Turn::Empty) };
        match reader.advance()? {
            None => Ok(Turn::Empty),
            Some(chunk) if chunk.tag != DATA => self.on_event(chunk),
            Some(chunk) if chunk.value == 0 && self.state.assembly.is_none() => Ok(Turn::Records(chunk)),
            Some(chunk) => {
                let turn = self.state.on_part(chunk, reader).inspect_err(|_| reader.discount(chunk));
                reader.release();
                turn
            }
        }
    }

    fn before_reading(&mut self) -> Result<Option<Turn>> {
        let ChannelState { paused, announces, returned, leaving, .. } = &mut *self.state;
        if let Some(reader) = &mut self.reader {
            if reader.apply_update() {
                return Ok(Some(Turn::Connection { is_up: true }));
            }
            if *announces && let Some(announcement) = reader.announcement()? {
                let event = Event::announced(&announcement.body, announcement.flags)
                    .map_err(|fault| reader.protocol_error(fault))?;
                let follows_end_of_data = announcement.flags & barrier_flags::AFTER_END_OF_DATA != 0;
                return Ok(Some(Turn::Announced { event, follows_end_of_data }));
            }
        }
        let has_left = |(leaving, reports_end): &mut (Acknowledgement, bool)| {
            leaving.has_left() && !(*paused && *reports_end)
        };
        if let Some((_, reports_end)) = leaving.take_if(has_left) {
            return Ok(Some(Turn::Acknowledged { reports_end }));
        }
        if *paused {
            return Ok(Some(Turn::Empty));
        }
        let turn = |returned| match returned {
            Returned::Records(run) => Ok(Turn::Run(run)),
            Returned::Event(Event::End) => Ok(Turn::End),
            Returned::Event(event) => Ok(Turn::Event(event)),
            Returned::Error(error) => Err(error),
            Returned::EarlierError(error) => Ok(Turn::EarlierError(error)),
        };
        returned.pop_front().map(turn).transpose()
    }

    fn on_event(&mut self, chunk: Chunk) -> Result<Turn> {
        let reader = self.reader.as_mut().expect("it has just delivered");
        let body = reader.bytes();
        let outcome = match (chunk.tag, self.state.assembly.take()) {
            (tag::ABANDON, _) if reader.is_reconnecting() => Ok(Turn::Connection { is_up: false }),
            (tag::ABANDON, _) => Ok(Turn::Busy),
            (tag::FAIL, _) => {
                let reason = String::from_utf8_lossy(&body[..body.len().min(limits::REASON_BYTES)]);
                let partition = &reader.handle().partition;
                Err(match chunk.value & OVERTAKEN {
                    0 => Error::producer_failed(partition, &reason),
                    _ => {
                        Error::new(ErrorKind::NoSuchPosition, format!("partition \"{partition}\": {reason}"))
                    }
                })
            }
            (_, Some(_)) => return Err(reader.protocol_error("an event interrupts a record")),
            (tag::END, None) => {
                self.state.finished = self.take_reader();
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

    /// Takes back a run that was lent. What is unread of it comes first at the channel's next turn.
    pub(super) fn take_back(&mut self, run: Run) -> Result<()> {
        if let Some(reader) = self.reader.as_ref().filter(|_| run.is_malformed()) {
            return Err(reader.protocol_error("a record overruns its buffer"));
        }
        if run.unread_bytes() > 0 {
            self.state.returned.push_front(Returned::Records(run));
            self.needs_attention = true;
        } else if run.is_in_place() {
            self.release();
        }
        Ok(())
    }

    /// Puts `items` in front of all that is unread. An error that ends the channel goes last.
    pub(super) fn give_back(&mut self, items: impl IntoIterator<Item = Returned>) {
        let (errors, mut queue): (VecDeque<_>, VecDeque<_>) =
            items.into_iter().partition(|item| matches!(item, Returned::Error(_)));
        queue.extend(self.state.returned.drain(..).chain(errors));
        (self.state.returned, self.needs_attention) = (queue, true);
    }

    /// Goes on with the reader of a failed channel's replacement.
    pub(super) fn replace(&mut self, mut reader: ChannelReader) {
        self.state.limit_bytes.into_iter().for_each(|bytes| reader.set_window(Some(bytes as u64)));
        (self.reader, self.needs_attention) = (Some(reader), true);
    }

    /// Frees all that the channel holds. Before its end is acknowledged, that cancels it.
    pub(super) fn close(&mut self) {
        let (_reader, state) = (self.take_reader(), &mut *self.state);
        (state.assembly, state.finished, state.leaving, state.returned) = Default::default();
    }

    pub(super) fn acknowledge_end(&mut self, reports_end: bool) {
        let acknowledgement = self.state.finished.take().and_then(ChannelReader::acknowledge);
        self.state.leaving = acknowledgement.map(|acknowledgement| (acknowledgement, reports_end));
    }

    fn take_reader(&mut self) -> Option<ChannelReader> {
        self.state.subscribed_at = self.reader.as_ref()?.subscribed_at();
        (self.state.last_position, self.needs_attention, self.is_polled) = (self.position(None), true, false);
        self.reader.take()
    }

    /// The position after what the application has taken. `lent` is the channel's run, if it has it.
    pub(super) fn position(&self, lent: Option<&Run>) -> Option<Position> {
        let unread = |run: &Run| if run.unread_bytes() > 0 { u64::from(run.unread_records()) } else { 0 };
        let (mut records, mut events) = (lent.map_or(0, unread), 0);
        let Some(reader) = &self.reader else {
            // What was given back after the end is not counted any more.
            return self.state.last_position.filter(|_| self.state.returned.is_empty() && lent.is_none());
        };
        for returned in &self.state.returned {
            match returned {
                Returned::Records(run) => records += unread(run),
                Returned::Event(Event::Gap(missed)) => records += missed,
                Returned::Event(event) => events += u64::from(*event != Event::End),
                Returned::Error(_) | Returned::EarlierError(_) => {}
            }
        }
        reader.position_less(records, events)
    }

    /// Where a stored partition with the channel's stream has the record after the `taken` ones.
    pub(super) fn next_in_stream(&mut self, taken: u64) -> Position {
        // A replacement that has never opened knows only where it was to start.
        let known = self.position(None).filter(|&position| position != Position::START || taken == 0);
        if let Some(records) = known.and_then(|position| position.records()) {
            self.state.records_before = records.wrapping_sub(taken);
        }
        known.unwrap_or(Position::after_records(self.state.records_before.wrapping_add(taken)))
    }

    /// If it has turned out to read a shared partition: where it was asked to start. It stays known after the end.
    pub(super) fn subscribed_at(&self) -> Option<Position> {
        self.reader().map_or(self.state.subscribed_at, ChannelReader::subscribed_at)
    }

    /// Whether its end or its error is still to be reported.
    pub(super) fn is_open(&self) -> bool {
        self.reader.is_some() || !self.state.returned.is_empty() || self.is_acknowledging()
    }

    pub(super) fn is_acknowledging(&self) -> bool {
        self.state.leaving.is_some()
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.needs_attention && self.state.paused
    }

    /// True if that is a change.
    pub(super) fn set_paused(&mut self, paused: bool) -> bool {
        self.on_change(|state| std::mem::replace(&mut state.paused, paused) != paused)
    }

    /// True if that is a change.
    pub(super) fn set_announces(&mut self, announces: bool) -> bool {
        self.on_change(|state| std::mem::replace(&mut state.announces, announces) != announces)
    }

    fn on_change(&mut self, change: impl FnOnce(&mut ChannelState) -> bool) -> bool {
        let has_changed = change(&mut self.state);
        self.needs_attention |= has_changed;
        has_changed
    }

    pub(super) fn limit_bytes(&self) -> Option<usize> {
        self.state.limit_bytes
    }

    pub(super) fn set_limit(&mut self, bytes: Option<usize>) {
        if std::mem::replace(&mut self.state.limit_bytes, bytes) != bytes
            && let Some(reader) = &mut self.reader
        {
            reader.set_window(bytes.map(|bytes| bytes as u64));
        }
    }

    pub(super) fn probe(&self) -> &ChannelProbe {
        &self.state.probe
    }

    /// The current chunk's bytes, to keep in place. `None` past the channel's allowance.
    pub(super) fn keep(&self) -> Option<Bytes> {
        self.reader()?.keep()
    }

    pub(super) fn on_signal(&mut self) {
        self.needs_attention = true;
    }

    #[inline(always)]
    pub(super) fn is_polled(&self) -> bool {
        self.is_polled
    }

    /// Asks for a signal when more comes. False if more has come already.
    pub(super) fn want_signal(&self) -> bool {
        self.reader().is_none_or(ChannelReader::want_signal)
    }

    /// Asks its ring's next flush to ring the doorbell. False if more has come already.
    pub(super) fn want_wake_up(&self) -> bool {
        self.reader().and_then(ChannelReader::ring).is_none_or(Reader::want_wake_up)
    }

    /// Whether its ring was flushed since the last turn. With `prefetches`, the cache misses on the next
    /// record overlap with the one that tells of it.
    #[inline(always)]
    pub(super) fn has_news(&self, prefetches: bool) -> bool {
        let Some(ring) = self.reader().and_then(ChannelReader::ring) else { return false };
        let has_news = ring.has_news();
        if prefetches {
            ring.prefetch(128);
        }
        has_news
    }

    /// Starts to fetch this value.
    #[inline]
    pub(super) fn prefetch(&self) {
        [0, size_of::<Self>() - 1]
            .into_iter()
            .for_each(|at| prefetch((&raw const *self).cast::<u8>().wrapping_add(at)));
    }

    /// Starts to fetch what its next turn will read.
    #[inline]
    pub(super) fn warm(&self) {
        self.reader().into_iter().for_each(|reader| reader.warm(PREFETCH_BYTES / 2));
    }
}

impl ChannelState {
    /// Adds the reader's `chunk` to the record that is being put together.
    fn on_part(&mut self, chunk: Chunk, reader: &ChannelReader) -> Result<Turn> {
        let missing_bytes = chunk.len + chunk.value as usize;
        let mut assembly = match self.assembly.take() {
            Some(assembly) if assembly.missing_bytes == missing_bytes => assembly,
            Some(_) => return Err(reader.protocol_error("the parts of a record do not add up")),
            None => Assembly::new(&self.budget, missing_bytes)?,
        };
        assembly.add(reader.bytes())?;
        self.probe.count_copy(chunk.len);
        if chunk.value > 0 {
            self.assembly = Some(assembly);
            return Ok(Turn::Busy);
        }
        Ok(Turn::Run(Run::owned(assembly.finish()?, 1, reader.alignment())))
    }
}
