//! A partition's opening, its keys, its descriptor and its end.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use tidegate::{Compression, Flush, PartitionBuilder, Store};

use crate::borrowed::{Bytes, Options, Text};
use crate::code::{Code, Outcome, create, free, give, guard, invalid, required, timeout};
use crate::lender::Lender;
use crate::node::Node;
use crate::options::{self, Setting};

/// One producer's output, with a subpartition for each consumer. One thread at a time may use it.
pub struct Partition {
    pub(crate) lender: Lender<tidegate::Partition>,
    key_groups: tidegate::KeyGroups,
}

/// The end of a partition, on its way to the consumers. One thread at a time may use it.
pub struct Finish(tidegate::Finish);

/// The handle, unless it has an open claim.
#[inline]
pub(crate) fn unclaimed(partition: Option<&mut Partition>) -> Outcome<&mut Lender<tidegate::Partition>> {
    let lender = &mut required(partition, "partition")?.lender;
    if lender.is_lent() {
        Err(invalid("the partition has a claim to commit or abandon first"))
    } else {
        Ok(lender)
    }
}

fn configure(builder: PartitionBuilder, option: &Setting<'_>) -> Outcome<PartitionBuilder> {
    Ok(match (option.name, option.value) {
        ("subpartitions", _) => builder.subpartitions(option.parse()?),
        ("alignment", _) => builder.alignment(option.parse()?),
        ("flush", b"every_record") => builder.flush(Flush::EveryRecord),
        ("flush", b"manual") => builder.flush(Flush::Manual),
        ("flush", _) => builder.flush(Flush::Interval(option.seconds()?)),
        ("compression", _) => builder.compression(option.choice(&[("lz4", Compression::Lz4)])?),
        ("pool_bytes", _) => builder.pool_bytes(option.parse()?),
        ("max_reserve_bytes", _) => builder.max_reserve_bytes(option.parse()?),
        ("key_groups", _) => builder.key_groups(option.parse()?),
        ("random_first_turn", _) => builder.random_first_turn(option.parse()?),
        _ => return Err(option.unknown()),
    })
}

fn open(builder: PartitionBuilder, options: &Options) -> Outcome<Partition> {
    let mut store: Option<Store> = None;
    let builder = options::fold(options, builder, |builder, option| {
        store = Some(match (option.name, store.take()) {
            ("store", _) => Store::new(option.path()),
            ("store_max_bytes", Some(store)) => store.max_bytes(option.parse()?),
            ("store_keep_bytes", Some(store)) => store.keep_bytes(option.parse()?),
            ("store_replace", Some(store)) => store.replace(option.parse()?),
            (name, None) if name.starts_with("store_") => {
                return Err(invalid(format_args!("{name} must follow store")));
            }
            (_, unchanged) => {
                store = unchanged;
                return configure(builder, &option);
            }
        });
        Ok(builder)
    })?;
    let partition = store.into_iter().fold(builder, PartitionBuilder::store).open()?;
    Ok(Partition { key_groups: partition.key_groups(), lender: Lender::new(partition) })
}

/// Opens a partition that consumers find under `name`. It does not wait for any. Its options:
///   subpartitions, alignment, flush (seconds, every_record or manual), compression (lz4),
///   pool_bytes, max_reserve_bytes, key_groups, random_first_turn,
///   store (a folder), and after it store_max_bytes, store_keep_bytes and store_replace.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_open(
    node: Option<&Node>,
    name: Text,
    options: Options,
    partition: Option<&mut MaybeUninit<Option<Box<Partition>>>>,
) -> Code {
    create(partition, || open(required(node, "node")?.node.partition(name.get("name")?), &options))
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

/// Ends every channel after its last record, and frees the partition whatever the result. It never
/// waits. With a `failure` the consumers get that reason in place of the end, and with NULL they do not.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_finish(
    partition: Option<Box<Partition>>,
    failure: Text,
    finish: Option<&mut MaybeUninit<Option<Box<Finish>>>>,
) -> Code {
    create(finish, || {
        let partition = required(partition, "partition")?.lender.into_owner();
        Ok(Finish(match failure.bytes() {
            Some(reason) => partition.fail(String::from_utf8_lossy(reason)),
            None => partition.finish(),
        }))
    })
}

/// Frees a partition that was not finished. Its consumers get TIDEGATE_PRODUCER_FAILED.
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

/// Frees it. That withdraws nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_finish_free(finish: Option<Box<Finish>>) {
    free(finish);
}
