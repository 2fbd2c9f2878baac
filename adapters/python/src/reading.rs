//! The read loop that gates, inputs and stages share, for threads and for tasks.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, Waker};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tidegate::{Bytes, Event, Records};
use tidegate_arrow::Decoder;
use tidegate_binding::{Notice, Source, Step, copied_on_fork};

use crate::arrow::ArrowBatch;
use crate::buffer::{copy_to_bytes, view_of};
use crate::error::{OrRaise, exception, invalid};
use crate::event::{self, classes};
use crate::settings::Seconds;
use crate::wait::{TURNS_PER_SIGNAL_CHECK, Waiting, copying};

const NOTHING: &str = "nothing arrived";

/// Who reads.
pub(crate) enum Caller {
    Thread(Waiting),
    Task(Waker),
}

impl Caller {
    #[inline]
    pub(crate) fn thread(timeout: Option<Seconds>) -> Self {
        Self::Thread(Waiting::new(timeout))
    }

    /// Reads until `take` makes something of an item. `None` at the end, and `Pending` only for a task.
    #[inline]
    fn read<T>(
        &mut self,
        py: Python<'_>,
        source: &mut Source,
        mut take: impl FnMut(Step<'_>) -> PyResult<Option<T>>,
    ) -> Read<T> {
        let mut skipped = 0;
        loop {
            let source = &mut *source;
            let polled = match self {
                Self::Thread(waiting) => waiting.attempt(py, move |time| source.next_within(Some(time))),
                Self::Task(waker) => source.poll_next(&mut Context::from_waker(waker)),
            };
            let is_pending = polled.is_pending();
            if let Poll::Ready(item) = polled {
                let Some((item, _)) = item.or_raise(py)? else { return Ok(Poll::Ready(None)) };
                if let Some(taken) = take(item)? {
                    return Ok(Poll::Ready(Some(taken)));
                }
                skipped += 1;
            }
            // An endless series of skipped events must not hide a timeout, a signal or other tasks.
            let must_pause = is_pending || skipped % TURNS_PER_SIGNAL_CHECK == 0;
            match self {
                Self::Thread(waiting) if must_pause => waiting.go_on(py, NOTHING, None)?,
                Self::Thread(waiting) => waiting.begin(0),
                Self::Task(_) if is_pending => return Ok(Poll::Pending),
                Self::Task(waker) if must_pause => {
                    waker.wake_by_ref();
                    return Ok(Poll::Pending);
                }
                Self::Task(_) => {}
            }
        }
    }
}

pub(crate) type Object<'py> = Bound<'py, PyAny>;
pub(crate) type Read<T> = PyResult<Poll<Option<T>>>;

/// What a thread has read: an object, or `None` at the end.
#[inline]
pub(crate) fn ready<T>(read: Poll<Option<T>>) -> Option<T> {
    let Poll::Ready(read) = read else { unreachable!("a thread waits") };
    read
}

/// What a read makes of a record.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// Copies of up to so many.
    Bytes(usize),
    View,
    Arrow,
}

impl Form {
    pub(crate) fn new(py: Python<'_>, name: &str, max_records: usize) -> PyResult<Self> {
        match name {
            _ if max_records == 0 => Err(invalid(py, "max_records must be at least 1")),
            "bytes" => Ok(Self::Bytes(max_records)),
            "view" => Ok(Self::View),
            "arrow" => Ok(Self::Arrow),
            _ => Err(invalid(
                py,
                format_args!("form must be bytes, view, array, object or arrow, not {name:?}"),
            )),
        }
    }
}

/// A source, and what its reads remember.
pub(crate) struct Reading {
    pub(crate) source: Source,
    pub(crate) descriptor: Option<OwnedFd>,
    decoders: HashMap<usize, Decoder>,
    /// A batch that was read for its schema, and comes next.
    pub(crate) peeked: Option<RecordBatch>,
}

/// A record that stays where it is, or an event.
enum Kept<'py> {
    Record { channel: usize, timestamp: Option<i64>, bytes: Bytes },
    Event(Object<'py>),
}

impl Reading {
    pub(crate) fn new(source: Source) -> Self {
        Self { source, descriptor: None, decoders: HashMap::new(), peeked: None }
    }

    /// Fails while a batch waits here, which anything that goes straight to the source would pass over.
    #[inline]
    pub(crate) fn check_nothing_peeked(&self, py: Python<'_>) -> PyResult<()> {
        const PEEKED: &str =
            "a batch was read for a stream's schema; scan the stream or call read_arrow first";
        if self.peeked.is_some() { Err(invalid(py, PEEKED)) } else { Ok(()) }
    }

    /// The next record as `bytes`.
    #[inline]
    pub(crate) fn bytes<'py>(&mut self, py: Python<'py>, mut caller: Caller) -> Read<Object<'py>> {
        self.check_nothing_peeked(py)?;
        caller.read(py, &mut self.source, |step| {
            let Step::Records(mut records) = step else { return Ok(None) };
            let first = records.iter().next().map(|record| copy_to_bytes(py, record)).transpose();
            if first.is_ok() {
                records.next();
            }
            records.put_back();
            first
        })
    }

    fn kept<'py>(&mut self, py: Python<'py>, mut caller: Caller, events: bool) -> Read<Kept<'py>> {
        self.check_nothing_peeked(py)?;
        caller.read(py, &mut self.source, |step| match step {
            Step::Records(mut records) => {
                let first = records.next_timestamped().map(|(timestamp, record)| Kept::Record {
                    channel: records.channel(),
                    timestamp,
                    bytes: copied_on_fork(records.keep(record)),
                });
                records.put_back();
                Ok(first)
            }
            Step::Notice(channel, notice) => {
                if let (Some(channel), Notice::Event(Event::End)) = (channel, &notice) {
                    self.decoders.remove(&channel);
                }
                Ok(if events { event::to_python(py, notice, channel)?.map(Kept::Event) } else { None })
            }
        })
    }

    /// The next record as a `memoryview`.
    pub(crate) fn view<'py>(&mut self, py: Python<'py>, caller: Caller) -> Read<Object<'py>> {
        and_then(self.kept(py, caller, false), |kept| match kept {
            Kept::Record { bytes, .. } => view_of(py, bytes),
            Kept::Event(_) => unreachable!("events are skipped"),
        })
    }

    /// The next record as a batch.
    pub(crate) fn batch(&mut self, py: Python<'_>, caller: Caller) -> Read<RecordBatch> {
        if let Some(batch) = self.peeked.take() {
            return Ok(Poll::Ready(Some(batch)));
        }
        and_then(self.kept(py, caller, false), |kept| match kept {
            Kept::Record { channel, bytes, .. } => self.decode(py, channel, bytes),
            Kept::Event(_) => unreachable!("events are skipped"),
        })
    }

    fn decode(&mut self, py: Python<'_>, channel: usize, record: Bytes) -> PyResult<RecordBatch> {
        let decoder = self.decoders.entry(channel).or_default();
        copying(py, record.len(), || decoder.decode(&Buffer::from(record))).or_else(|cause| {
            self.decoders.remove(&channel);
            // An input would count a cancelled channel as finished, so there the application decides.
            self.source.gate().map_or(Ok(()), |gate| gate.cancel(channel)).or_raise(py)?;
            Err(exception(py, "Codec", tidegate_arrow::Error::Decode { channel, cause }, Some(channel)))
        })
    }

    /// A `tidegate.Records`, or with `events` an event. Only copies come several at a time, as each record that
    /// stays in place holds a buffer.
    pub(crate) fn item<'py>(
        &mut self,
        py: Python<'py>,
        mut caller: Caller,
        form: Form,
        events: bool,
    ) -> Read<Object<'py>> {
        if let Form::Bytes(max_records) = form {
            self.check_nothing_peeked(py)?;
            return caller.read(py, &mut self.source, |step| match step {
                Step::Records(records) => copy_run(py, records, max_records),
                Step::Notice(channel, notice) if events => event::to_python(py, notice, channel),
                Step::Notice(..) => Ok(None),
            });
        }
        and_then(self.kept(py, caller, events), |kept| match kept {
            Kept::Event(event) => Ok(event),
            Kept::Record { channel, timestamp, bytes } => {
                let value = match form {
                    Form::Arrow => Bound::new(py, ArrowBatch(self.decode(py, channel, bytes)?))?.into_any(),
                    _ => view_of(py, bytes)?,
                };
                new_run(py, channel, [Ok((timestamp, value))]).map(Bound::into_any)
            }
        })
    }
}

/// Converts what was read, if anything was.
pub(crate) fn and_then<T, U>(read: Read<T>, convert: impl FnOnce(T) -> PyResult<U>) -> Read<U> {
    let Poll::Ready(read) = read? else { return Ok(Poll::Pending) };
    read.map(convert).transpose().map(Poll::Ready)
}

/// A `tidegate.Records`.
fn new_run<'py>(
    py: Python<'py>,
    channel: usize,
    records: impl IntoIterator<Item = PyResult<(Option<i64>, Object<'py>)>>,
) -> PyResult<Bound<'py, PyList>> {
    let run = classes(py)?.getattr(intern!(py, "Records"))?.call0()?.cast_into::<PyList>()?;
    let timestamps = PyList::empty(py);
    for record in records {
        let (timestamp, value) = record?;
        run.append(value)?;
        timestamps.append(timestamp)?;
    }
    run.setattr(intern!(py, "channel"), channel)?;
    run.setattr(intern!(py, "timestamps"), timestamps)?;
    Ok(run)
}

/// Copies of up to `max_records`. The others are put back, or all if that fails.
fn copy_run<'py>(
    py: Python<'py>,
    mut records: Records<'_>,
    max_records: usize,
) -> PyResult<Option<Object<'py>>> {
    let copies =
        records.timestamped().take(max_records).map(|(time, record)| Ok((time, copy_to_bytes(py, record)?)));
    let run = new_run(py, records.channel(), copies);
    records.by_ref().take(run.as_ref().map_or(0, |run| run.len())).for_each(drop);
    records.put_back();
    run.map(|run| (!run.is_empty()).then(|| run.into_any()))
}
