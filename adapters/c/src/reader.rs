//! What gates and inputs share: the item that a read lends out, and kept records.

use std::task::Poll;
use std::time::Duration;

use tidegate::{InputItem, Records};

use crate::borrowed::{Bytes, Record};
use crate::code::{Code, Outcome, channel_number, free, invalid, timeout};
use crate::event::{Event, LentEvent, TIDEGATE_RECORDS};
use crate::lender::{Lender, Lends};

/// The most records in an item. Their descriptions fit the first-level cache beside the records.
const RECORDS_PER_ITEM: usize = 256;

/// A run of records from one channel, or an event. Later versions may add fields at the end.
#[repr(C)]
pub struct Item {
    /// The channel's place in the list that the gate was opened with, or TIDEGATE_NO_CHANNEL.
    channel: i64,
    /// The records, where they were written or received. Each starts at the partition's alignment.
    records: *const Record,
    /// At least 1 if the event's kind is TIDEGATE_RECORDS, and otherwise 0.
    count: usize,
    event: Event,
}

/// A record that outlives its item, its gate and its node. Any number of threads may use it at once.
pub struct Kept(tidegate::Bytes);

pub(crate) enum Step<'a> {
    Records(Records<'a>),
    Event(Option<usize>, LentEvent),
}

type Polled<T> = Poll<tidegate::Result<Option<T>>>;

/// A gate or an input.
pub(crate) trait Source: for<'a> Lends<Loan<'a> = Records<'a>> {
    fn step(&mut self, timeout: Option<Duration>) -> Polled<Step<'_>>;
}

macro_rules! next_within {
    ($source:expr, $timeout:expr) => {
        match $timeout {
            None => Poll::Ready($source.next()),
            Some(time) if time.is_zero() => $source.try_next(),
            Some(time) => $source.next_timeout(time),
        }
    };
}

impl Source for tidegate::Gate {
    fn step(&mut self, timeout: Option<Duration>) -> Polled<Step<'_>> {
        next_within!(self, timeout).map_ok(|item| match item? {
            tidegate::Item::Records(records) => Some(Step::Records(records)),
            tidegate::Item::Event { channel, event } => {
                Some(Step::Event(Some(channel), Event::of_gate(event)))
            }
            _ => Some(Step::Event(None, Event::unknown())),
        })
    }
}

impl Source for tidegate::Input {
    fn step(&mut self, timeout: Option<Duration>) -> Polled<Step<'_>> {
        next_within!(self, timeout).map_ok(|item| match item? {
            InputItem::Records(records) => Some(Step::Records(records)),
            InputItem::Event(event) => {
                let (channel, event) = Event::of_input(event);
                Some(Step::Event(channel, event))
            }
        })
    }
}

pub(crate) struct Reader<S: Source> {
    /// Its loan is the run that the item came from, with the records that did not fit still in it.
    lender: Lender<S>,
    item: Item,
    records: [Record; RECORDS_PER_ITEM],
    payload: tidegate::Bytes,
}

impl<S: Source> Reader<S> {
    pub(crate) fn new(source: S) -> Self {
        Self {
            lender: Lender::new(source),
            item: Item {
                channel: 0,
                records: std::ptr::null(),
                count: 0,
                event: Event::plain(TIDEGATE_RECORDS),
            },
            records: [Record::lend(None, &[]); RECORDS_PER_ITEM],
            payload: tidegate::Bytes::new(),
        }
    }

    /// Ends the life of the last item.
    pub(crate) fn source(&mut self) -> &mut S {
        self.lender.end_loan(|records| records.put_back());
        self.lender.owner()
    }

    pub(crate) fn into_source(mut self) -> S {
        self.source();
        self.lender.into_owner()
    }

    pub(crate) fn read(&mut self, timeout_ns: i64) -> Outcome<*const Item> {
        self.source();
        let described = &mut self.records;
        let (channel, count, (event, payload)) =
            self.lender.lend(|source| match source.step(timeout(timeout_ns))? {
                Poll::Pending => Err(Code::TidegateTimedOut.because("nothing arrived in time", None)),
                Poll::Ready(None) => Err(Code::TidegateEnd.because("every channel has ended", None)),
                Poll::Ready(Some(Step::Event(channel, event))) => Ok((None, (channel, 0, event))),
                Poll::Ready(Some(Step::Records(mut records))) => {
                    let (channel, mut count) = (records.channel(), 0);
                    while count < RECORDS_PER_ITEM
                        && let Some((timestamp, record)) = records.next_timestamped()
                    {
                        described[count] = Record::lend(timestamp, record);
                        count += 1;
                    }
                    Ok((
                        Some(records),
                        (Some(channel), count, (Event::plain(TIDEGATE_RECORDS), tidegate::Bytes::new())),
                    ))
                }
            })?;
        self.payload = payload;
        self.item = Item { channel: channel_number(channel), records: self.records.as_ptr(), count, event };
        Ok(&self.item)
    }

    pub(crate) fn keep(&self, index: usize) -> Outcome<Kept> {
        let record = self.records[..self.item.count].get(index).filter(|_| self.lender.is_lent());
        let record =
            record.ok_or_else(|| invalid(format_args!("the last item has no record {index}")))?.bytes();
        let record = record.get()?;
        let kept = self.lender.with_loan(|records| records.keep(record)).unwrap_or_default();
        Ok(Kept(tidegate_fork::copied_on_fork(kept)))
    }
}

/// The kept record's bytes, which last until it is freed. NULL gives none.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_kept_bytes(kept: Option<&Kept>) -> Bytes {
    Bytes::lend(kept.map_or(&[], |kept| &kept.0))
}

/// Frees it, and so lets its buffer be used again.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_kept_free(kept: Option<Box<Kept>>) {
    free(kept);
}
