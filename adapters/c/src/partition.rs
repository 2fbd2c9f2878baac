//! A partition's opening, its keys, its descriptor and its end.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::rc::Weak;

use tidegate::{KeyGroups, Output};
use tidegate_binding::{TaskEvents, to_json};

use crate::borrowed::{Bytes, Options, Text};
use crate::code::{Code, Outcome, create, free, give, guard, invalid, required, timeout};
use crate::lender::Lender;
use crate::node::Node;
use crate::reader::Reader;
use crate::text::give_text;

/// One producer's output, with a subpartition for each consumer. One thread at a time may use it.
pub struct Partition {
    pub(crate) sink: Sink,
    pub(crate) key_groups: KeyGroups,
    pub(crate) task_events: Option<TaskEvents>,
}

pub(crate) enum Sink {
    Own(Lender<tidegate::Partition>),
    /// This output of a stage.
    Staged(Weak<RefCell<Reader>>, usize),
}

/// The end of a partition, on its way to the consumers. One thread at a time may use it.
pub struct Finish(tidegate::Finish);

const STAGED: &str = "the partition belongs to a stage, which waits for its room and ends it";

impl Sink {
    /// Calls `call` with the stage's output.
    pub(crate) fn output<R>(&self, call: impl FnOnce(&mut Output) -> Outcome<R>) -> Outcome<R> {
        let Self::Staged(stage, index) = self else { unreachable!("the caller has matched") };
        stage
            .upgrade()
            .ok_or_else(|| invalid("the partition's stage is freed"))?
            .borrow_mut()
            .output(*index, call)
    }
}

/// The handle, unless it is a stage's.
#[inline]
pub(crate) fn own(partition: Option<&mut Partition>) -> Outcome<&mut Lender<tidegate::Partition>> {
    match &mut required(partition, "partition")?.sink {
        Sink::Own(lender) => Ok(lender),
        Sink::Staged(..) => Err(invalid(STAGED)),
    }
}

/// The handle, unless it is a stage's or has an open claim.
#[inline]
pub(crate) fn unclaimed(partition: Option<&mut Partition>) -> Outcome<&mut Lender<tidegate::Partition>> {
    let lender = own(partition)?;
    if lender.is_lent() {
        Err(invalid("the partition has a claim to commit or abandon first"))
    } else {
        Ok(lender)
    }
}

/// Opens a partition that consumers find under `name`. It does not wait for any. Its options:
///   subpartitions, alignment, flush (seconds, every_record or manual), compression (lz4),
///   shared, pool_bytes, max_reserve_bytes, overdraft_bytes, key_groups, random_first_turn,
///   consumer_timeout, task_events,
///   store (a folder), and after it store_max_bytes, store_keep_bytes, store_keep_for,
///   store_segment_bytes, store_replace, store_append and store_append_after_barrier.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_open(
    node: Option<&Node>,
    name: Text,
    options: Options,
    partition: Option<&mut MaybeUninit<Option<Box<Partition>>>>,
) -> Code {
    create(partition, || {
        let (builder, task_events) = required(node, "node")?.partition(&name, &options)?;
        let partition = builder.open()?;
        Ok(Partition {
            key_groups: partition.key_groups(),
            sink: Sink::Own(Lender::new(partition)),
            task_events,
        })
    })
}

fn route(partition: Option<&Partition>, key: impl tidegate::Key) -> Outcome<i64> {
    Ok(required(partition, "partition")?.key_groups.subpartition(key) as i64)
}

/// The subpartition that owns `key`, as for an i64 in Rust and an int in Python.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_subpartition_of_int(
    partition: Option<&Partition>,
    key: i64,
    to: Option<&mut MaybeUninit<i64>>,
) -> Code {
    give(to, 0, || route(partition, key))
}

/// The subpartition that owns `key`, as for bytes in Rust and Python.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_subpartition_of_bytes(
    partition: Option<&Partition>,
    key: Bytes,
    to: Option<&mut MaybeUninit<i64>>,
) -> Code {
    give(to, 0, || route(partition, key.get()?))
}

/// The subpartition that owns `key`, which is UTF-8, as for a str in Rust and Python.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_subpartition_of_text(
    partition: Option<&Partition>,
    key: Text,
    to: Option<&mut MaybeUninit<i64>>,
) -> Code {
    give(to, 0, || route(partition, key.get("key")?))
}

/// A descriptor for poll or epoll, which the caller closes and never reads. It becomes readable when a
/// write that got TIDEGATE_BACKPRESSURE may find room. Then call tidegate_partition_clear_fd, and after
/// that try again all that was refused.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_fd(
    partition: Option<&mut Partition>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> Code {
    give(fd, -1, || Ok(unclaimed(partition)?.owner().readiness_fd()?.into_raw_fd()))
}

/// Makes the partition's descriptor unreadable. The next write that finds no room arms it.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_clear_fd(partition: Option<&mut Partition>) -> Code {
    guard(|| unclaimed(partition).map(|lender| lender.owner().clear_readiness()))
}

/// Where this writer began in a subpartition of its stored partition: after so many `records`, and after the
/// barrier `barrier_id`, which is 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_append_point(
    partition: Option<&mut Partition>,
    subpartition: usize,
    records: Option<&mut MaybeUninit<u64>>,
    barrier_id: Option<&mut MaybeUninit<u64>>,
) -> Code {
    give(records, 0, || {
        let barrier_id = required(barrier_id, "barrier_id")?.write(0);
        let point = unclaimed(partition)?.owner().append_point(subpartition);
        let point =
            point.ok_or_else(|| invalid(format_args!("there is no stored subpartition {subpartition}")))?;
        *barrier_id = point.barrier.unwrap_or(0);
        Ok(point.records)
    })
}

/// A snapshot, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_metrics(
    partition: Option<&mut Partition>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> Code {
    give_text(json, || match partition {
        Some(Partition { sink: sink @ Sink::Staged(..), .. }) => {
            sink.output(|output| Ok(to_json(&output.metrics())))
        }
        own => Ok(to_json(&unclaimed(own)?.owner().metrics())),
    })
}

/// Ends one channel after its last record, or with a `failure` fails it. It never waits, and TIDEGATE_ALL
/// skips that channel from now on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_subpartition_finish(
    partition: Option<&mut Partition>,
    subpartition: usize,
    failure: Text,
) -> Code {
    guard(|| {
        let partition = unclaimed(partition)?.owner();
        Ok(match failure.bytes() {
            Some(reason) => partition.fail_subpartition(subpartition, String::from_utf8_lossy(reason)),
            None => partition.finish_subpartition(subpartition),
        }?)
    })
}

/// Ends every channel after its last record, and frees the partition whatever the result. It never
/// waits. With a `failure` the consumers get that reason in place of the end, and with NULL they do not.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_finish(
    partition: Option<Box<Partition>>,
    failure: Text,
    finish: Option<&mut MaybeUninit<Option<Box<Finish>>>>,
) -> Code {
    create(finish, || {
        let Sink::Own(lender) = required(partition, "partition")?.sink else { return Err(invalid(STAGED)) };
        let partition = lender.into_owner();
        Ok(Finish(match failure.bytes() {
            Some(reason) => partition.fail(String::from_utf8_lossy(reason)),
            None => partition.finish(),
        }))
    })
}

/// Frees a partition that was not finished. Its consumers get TIDEGATE_PRODUCER_FAILED.
/// The output of a stage stays with that.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_free(partition: Option<Box<Partition>>) {
    free(partition);
}

/// Waits until every consumer has read the end or, for a stored partition, until it is durable.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_finish_wait(finish: Option<&mut Finish>, timeout_ns: i64) -> Code {
    guard(|| {
        Ok(required(finish, "finish")?
            .0
            .wait_timeout(timeout(timeout_ns).unwrap_or(std::time::Duration::MAX))?)
    })
}

/// Stops waiting for the consumers that have not come, which get `reason` as the producer's failure.
/// It frees `finish` whatever the result.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_finish_abort(finish: Option<Box<Finish>>, reason: Text) -> Code {
    guard(|| {
        required(finish, "finish")?.0.abort(reason.get("reason")?);
        Ok(())
    })
}

/// Frees it. That withdraws nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_finish_free(finish: Option<Box<Finish>>) {
    free(finish);
}
