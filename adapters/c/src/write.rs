//! The calls that write.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use tidegate::{Destination, Element, Error, ErrorKind};

use crate::borrowed::{Bytes, Record, slice};
use crate::code::{Code, Outcome, give, guard, invalid, required, timeout};
use crate::event::Event;
use crate::partition::{Partition, Sink, own, unclaimed};

/// In place of a subpartition's number: every subpartition.
pub const TIDEGATE_ALL: i64 = -1;
/// In place of a subpartition's number: each subpartition in turn.
pub const TIDEGATE_ROUND_ROBIN: i64 = -2;

#[cold]
fn write_failure(error: Error) -> Code {
    match error.kind() {
        ErrorKind::TimedOut => Code::TidegateBackpressure.because(&error, error.channel()),
        _ => error.into(),
    }
}

#[inline]
fn subpartition(to: i64) -> Outcome<usize> {
    to.try_into().map_err(|_| invalid(format_args!("there is no subpartition {to}")))
}

#[inline(always)]
fn send(partition: &mut Partition, to: i64, element: Element<'_>, timeout_ns: i64) -> Outcome {
    let to = match to {
        TIDEGATE_ALL => Destination::All,
        TIDEGATE_ROUND_ROBIN => Destination::RoundRobin,
        _ => subpartition(to)?.into(),
    };
    if let Sink::Staged(..) = partition.sink {
        return partition.sink.output(|output| Ok(output.send(to, element)?));
    }
    let mut sending = unclaimed(Some(partition))?.owner().send(to, element);
    match timeout(timeout_ns) {
        None => sending.wait(),
        Some(time) if time.is_zero() => sending.try_now(),
        Some(time) => sending.wait_timeout(time),
    }
    .map_err(write_failure)
}

/// Copies one record to subpartition `to`, TIDEGATE_ALL or TIDEGATE_ROUND_ROBIN.
/// With a timeout of 0, a record over the option max_reserve_bytes may never fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_write(
    partition: Option<&mut Partition>,
    to: i64,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
) -> Code {
    guard(|| {
        // SAFETY: the header asks for `size` bytes at `data`.
        let record = unsafe { slice(data.cast::<u8>(), size, "data") }?;
        let partition = required(partition, "partition")?;
        match (&mut partition.sink, usize::try_from(to)) {
            // The usual call has the shortest path.
            (Sink::Own(lender), Ok(subpartition)) if timeout_ns < 0 && !lender.is_lent() => {
                lender.owner().write(subpartition, record).map_err(write_failure)
            }
            _ => send_out_of_line(partition, to, tidegate::Record::new(record).into(), timeout_ns),
        }
    })
}

#[inline(never)]
fn send_out_of_line(partition: &mut Partition, to: i64, element: Element<'_>, timeout_ns: i64) -> Outcome {
    send(partition, to, element, timeout_ns)
}

/// Writes `count` records in order, each with its timestamp if it has one. The timeout is for each.
/// `written` counts those that went, whatever the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_write_many(
    partition: Option<&mut Partition>,
    to: i64,
    records: *const Record,
    count: usize,
    timeout_ns: i64,
    written: Option<&mut MaybeUninit<usize>>,
) -> Code {
    guard(|| {
        let (written, partition) =
            (required(written, "written")?.write(0), required(partition, "partition")?);
        // SAFETY: the header asks for `count` records at `records`.
        for record in unsafe { slice(records, count, "records") }? {
            send(partition, to, record.get()?.into(), timeout_ns)?;
            *written += 1;
        }
        Ok(())
    })
}

/// Writes `count` parts as one record.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_write_gather(
    partition: Option<&mut Partition>,
    to: i64,
    parts: *const Bytes,
    count: usize,
    timeout_ns: i64,
) -> Code {
    guard(|| {
        // SAFETY: the header asks for `count` parts at `parts`.
        let parts: Vec<_> =
            unsafe { slice(parts, count, "parts") }?.iter().map(Bytes::get).collect::<Outcome<_>>()?;
        send_out_of_line(
            required(partition, "partition")?,
            to,
            tidegate::Record::vectored(&parts).into(),
            timeout_ns,
        )
    })
}

/// Claims `size` bytes of subpartition `to`, up to the option max_reserve_bytes, to fill in place.
/// They hold old data. `data` lasts until the claim is committed or abandoned, or the partition is
/// finished or freed, which abandons it. Meanwhile other calls that write are refused.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_claim(
    partition: Option<&mut Partition>,
    to: i64,
    size: usize,
    timeout_ns: i64,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> Code {
    give(data, std::ptr::null_mut(), || {
        let to = subpartition(to)?;
        unclaimed(partition)?.lend(|partition| {
            let mut claim = match timeout(timeout_ns) {
                None => partition.reserve(to, size),
                Some(time) if time.is_zero() => partition.try_reserve(to, size),
                Some(time) => partition.reserve_timeout(to, size, time),
            }
            .map_err(write_failure)?;
            let data = claim.as_mut_ptr().cast();
            Ok((Some(claim), data))
        })
    })
}

/// Writes the claim's first `size` bytes as a record. If `size` is too large, the claim stays open.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_commit(partition: Option<&mut Partition>, size: usize) -> Code {
    guard(|| {
        let lender = own(partition)?;
        let claimed =
            lender.with_loan(|claim| claim.len()).ok_or_else(|| invalid("the partition has no claim"))?;
        if size > claimed {
            return Err(invalid(format_args!("cannot commit {size} bytes of a claim of {claimed}")));
        }
        lender.end_loan(|mut claim| {
            claim.truncate(size);
            claim.commit();
        });
        Ok(())
    })
}

/// Drops the partition's claim, if it has one. Nothing of it arrives.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_abandon(partition: Option<&mut Partition>) -> Code {
    guard(|| own(partition).map(|lender| _ = lender.owner()))
}

/// Sends `event` to subpartition `to` or to TIDEGATE_ALL, after the records so far, and flushes.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_emit(
    partition: Option<&mut Partition>,
    to: i64,
    event: Option<&Event>,
    timeout_ns: i64,
) -> Code {
    guard(|| {
        send_out_of_line(
            required(partition, "partition")?,
            to,
            (&required(event, "event")?.get()?).into(),
            timeout_ns,
        )
    })
}

/// Makes every record so far visible to its consumer. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_flush(partition: Option<&mut Partition>) -> Code {
    guard(|| match partition {
        Some(Partition { sink: sink @ Sink::Staged(..), .. }) => sink.output(|output| {
            output.flush();
            Ok(())
        }),
        own => unclaimed(own).map(|lender| lender.owner().flush()),
    })
}

/// Waits until `subpartition` takes the option overdraft_bytes of records without a wait.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_wait_for_room(
    partition: Option<&mut Partition>,
    subpartition: usize,
    timeout_ns: i64,
) -> Code {
    let time = timeout(timeout_ns).unwrap_or(std::time::Duration::MAX);
    guard(|| unclaimed(partition)?.owner().room_timeout(subpartition, time).map_err(write_failure))
}
