//! The read loop that gates and inputs share, for threads and for tasks.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyList};
use tidegate::{InputItem, Item, Records};

use crate::buffer::copy_to_bytes;
use crate::error::{OrRaise, invalid};
use crate::event::classes;
use crate::settings::Seconds;
use crate::slot::{Guard, Slot};
use crate::wait::{TURNS_PER_SIGNAL_CHECK, Waiting};

type Polled<T> = Poll<tidegate::Result<Option<T>>>;

/// A gate or an input.
pub(crate) trait Source: Send {
    type Item<'a>: Send
    where
        Self: 'a;

    fn next_within(&mut self, time: Duration) -> Polled<Self::Item<'_>>;
    fn poll(&mut self, cx: &mut Context<'_>) -> Polled<Self::Item<'_>>;
}

macro_rules! source {
    ($source:ty, $item:ident) => {
        impl Source for $source {
            type Item<'a> = $item<'a>;

            #[inline]
            fn next_within(&mut self, time: Duration) -> Polled<$item<'_>> {
                if time.is_zero() { self.try_next() } else { self.next_timeout(time) }
            }

            fn poll(&mut self, cx: &mut Context<'_>) -> Polled<$item<'_>> {
                self.poll_next(cx)
            }
        }
    };
}
source!(tidegate::Gate, Item);
source!(tidegate::Input, InputItem);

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
    pub(crate) fn read<S: Source, T>(
        &mut self,
        py: Python<'_>,
        source: &mut S,
        mut take: impl FnMut(S::Item<'_>) -> PyResult<Option<T>>,
    ) -> PyResult<Poll<Option<T>>> {
        let mut skipped = 0;
        loop {
            let source = &mut *source;
            let polled = match self {
                Self::Thread(waiting) => waiting.attempt(py, move |time| source.next_within(time)),
                Self::Task(waker) => source.poll(&mut Context::from_waker(waker)),
            };
            let is_pending = polled.is_pending();
            if let Poll::Ready(item) = polled {
                let Some(item) = item.or_raise(py)? else { return Ok(Poll::Ready(None)) };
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

/// What a thread has read: an object, or `None` at the end.
#[inline]
pub(crate) fn ready<T>(read: Poll<Option<T>>) -> Option<T> {
    let Poll::Ready(read) = read else { unreachable!("a thread waits") };
    read
}

/// Runs `read` for a task. `False` stands for `Pending`.
pub(crate) fn poll_slot<'py, T>(
    py: Python<'py>,
    slot: &Slot<T>,
    read: impl FnOnce(&mut Guard<'_, T>, Caller) -> PyResult<Poll<Option<Object<'py>>>>,
) -> PyResult<Option<Object<'py>>> {
    let (caller, mut guard) = (Caller::Task(slot.waker(py)?), slot.lock(py)?);
    let Poll::Ready(read) = read(&mut guard, caller)? else {
        guard.park();
        return Ok(Some(PyBool::new(py, false).to_owned().into_any()));
    };
    Ok(read)
}

/// Converts the first record, and puts the others back. All go back if that fails.
#[inline]
pub(crate) fn take_first<T>(
    mut records: Records<'_>,
    convert: impl FnOnce(&Records<'_>, &[u8]) -> PyResult<T>,
) -> PyResult<Option<T>> {
    let first = records.iter().next().map(|record| convert(&records, record)).transpose();
    if first.is_ok() {
        records.next();
    }
    records.put_back();
    first
}

pub(crate) fn check_limit(py: Python<'_>, max_records: usize) -> PyResult<()> {
    if max_records == 0 { Err(invalid(py, "max_records must be at least 1")) } else { Ok(()) }
}

/// Up to `max_records` as a `tidegate.Records`. The others are put back, or all if that fails.
pub(crate) fn take_run<'py>(
    py: Python<'py>,
    mut records: Records<'_>,
    max_records: usize,
) -> PyResult<Option<Object<'py>>> {
    let copy = || {
        let run = classes(py)?.getattr(intern!(py, "Records"))?.call0()?.cast_into::<PyList>()?;
        let timestamps = PyList::empty(py);
        for (timestamp, record) in records.timestamped().take(max_records) {
            run.append(copy_to_bytes(py, record)?)?;
            timestamps.append(timestamp)?;
        }
        run.setattr(intern!(py, "channel"), records.channel())?;
        run.setattr(intern!(py, "timestamps"), timestamps)?;
        Ok::<_, PyErr>(run)
    };
    let run = copy();
    records.by_ref().take(run.as_ref().map_or(0, |run| run.len())).for_each(drop);
    records.put_back();
    run.map(|run| (!run.is_empty()).then(|| run.into_any()))
}
