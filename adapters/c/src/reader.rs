//! What gates, inputs and stages share: the item that a read lends out, and kept records.

use std::task::Poll;
use std::time::Instant;

use tidegate::Output;
use tidegate_binding::{Source, Step, copied_on_fork};

use crate::borrowed::{Bytes, Record};
use crate::code::{Code, Outcome, channel_number, free, invalid, timeout};
use crate::event::{Event, TIDEGATE_RECORDS};
use crate::lender::Lender;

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

/// A record or other bytes that outlive their item, gate and node. Any number of threads may use it at once.
pub struct Kept(pub(crate) tidegate::Bytes);

pub(crate) struct Reader {
    /// Its loan is the run that the item came from, with the records that did not fit still in it.
    lender: Lender<Source>,
    item: Item,
    records: [Record; RECORDS_PER_ITEM],
    payload: tidegate::Bytes,
    /// What a stage's timer is to be set to before the next read. Doing it at once would end the item.
    pub(crate) next_timer: Option<Option<Instant>>,
}

impl Reader {
    pub(crate) fn new(source: Source) -> Self {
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
            next_timer: None,
        }
    }

    /// Ends the life of the last item.
    pub(crate) fn source(&mut self) -> &mut Source {
        self.lender.end_loan(|(records, _)| records.put_back());
        self.lender.owner()
    }

    pub(crate) fn into_source(mut self) -> Source {
        self.source();
        self.lender.into_owner()
    }

    pub(crate) fn read(&mut self, timeout_ns: i64) -> Outcome<*const Item> {
        self.source();
        if let Some(time) = self.next_timer.take() {
            self.source().stage()?.set_timer(time);
        }
        let described = &mut self.records;
        let (channel, count, (event, payload)) =
            self.lender.lend(|source| match source.next_within(timeout(timeout_ns))? {
                Poll::Pending => Err(Code::TidegateTimedOut.because("nothing arrived in time", None)),
                Poll::Ready(None) => Err(Code::TidegateEnd.because("every channel has ended", None)),
                Poll::Ready(Some((Step::Notice(channel, notice), _))) => {
                    Ok((None, (channel, 0, Event::of(notice))))
                }
                Poll::Ready(Some((Step::Records(mut records), outputs))) => {
                    let (channel, mut count) = (records.channel(), 0);
                    while count < RECORDS_PER_ITEM
                        && let Some((timestamp, record)) = records.next_timestamped()
                    {
                        described[count] = Record::lend(timestamp, record);
                        count += 1;
                    }
                    Ok((
                        Some((records, outputs)),
                        (Some(channel), count, (Event::plain(TIDEGATE_RECORDS), tidegate::Bytes::new())),
                    ))
                }
            })?;
        self.payload = payload;
        self.item = Item { channel: channel_number(channel), records: self.records.as_ptr(), count, event };
        Ok(&self.item)
    }

    /// Calls `call` with a stage's output. The last item stays valid.
    pub(crate) fn output<R>(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut Output) -> Outcome<R>,
    ) -> Outcome<R> {
        if !self.lender.is_lent() {
            return call(Source::output(self.lender.owner().stage()?.outputs(), index)?);
        }
        self.lender.with_loan_mut(|(_, outputs)| call(Source::output(outputs, index)?)).expect("it is lent")
    }

    pub(crate) fn keep(&self, index: usize) -> Outcome<Kept> {
        let record = self.records[..self.item.count].get(index).filter(|_| self.lender.is_lent());
        let record =
            record.ok_or_else(|| invalid(format_args!("the last item has no record {index}")))?.bytes();
        let record = record.get()?;
        let kept = self.lender.with_loan(|(records, _)| records.keep(record)).unwrap_or_default();
        Ok(Kept(copied_on_fork(kept)))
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
