//! The library's builders, set up from names and values.
//!
//! A setting has the name of its builder's method. `python/tests/test_parity.py` fails if one is missing here.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use tidegate::{
    Address, CheckpointMode, Compression, Driver, Error, Flush, GateBuilder, GateHandle, InputBuilder, Node,
    NodeBuilder, PartitionBuilder, Result, Resume, Store, Wait, WhenBehind,
};

use crate::{TaskEvents, invalid};

/// One setting. Sizes are in bytes, times in seconds, switches `true` or `false`, and lists have commas.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    /// The name of the builder's method.
    pub name: &'a str,
    /// Text, except for a secret or a path.
    pub value: &'a [u8],
}

impl<'a> Setting<'a> {
    fn wrong(&self, why: impl Display) -> Error {
        invalid(format_args!("option {}=\"{}\": {why}", self.name, self.value.escape_ascii()))
    }

    fn unknown(&self) -> Error {
        invalid(format_args!("there is no option {:?}", self.name))
    }

    fn text(&self) -> Result<&'a str> {
        str::from_utf8(self.value).map_err(|error| self.wrong(error))
    }

    fn parse<T: FromStr<Err: Display>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|error| self.wrong(error))
    }

    /// A time too long for a `Duration` is endless.
    fn seconds(&self) -> Result<Duration> {
        match self.parse::<f64>()? {
            seconds @ 0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
            _ => Err(self.wrong("a time must be 0 or more seconds")),
        }
    }

    /// The value as a path.
    pub fn path(&self) -> &'a Path {
        Path::new(OsStr::from_bytes(self.value))
    }

    fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.value.split(|&byte| byte == b',').filter(|_| !self.value.is_empty());
        items.map(|value| read(&Self { value, ..*self })).collect()
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(word, _)| word.as_bytes() == self.value);
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let words = Vec::from_iter(choices.iter().map(|(word, _)| word));
            self.wrong(format_args!("{} must be one of {words:?}", self.name))
        })
    }
}

/// A node with `settings`.
pub fn node(settings: &[Setting<'_>]) -> Result<NodeBuilder> {
    const DRIVERS: [(&str, Driver); 3] =
        [("auto", Driver::Auto), ("uring", Driver::Uring), ("poll", Driver::Poll)];
    crate::warnings::print()?;
    settings.iter().try_fold(Node::builder(), |node, it| {
        Ok(match it.name {
            "listen" => node.listen(it.text()?),
            "serve_dialed_peers" => node.serve_dialed_peers(it.parse()?),
            "name" => node.name(it.text()?),
            "secret" => node.secret(it.value),
            "encrypt" => node.encrypt(it.parse()?),
            "tls_name" => node.tls_name(it.text()?),
            "insecure" => node.insecure(it.parse()?),
            "allow_user" => node.allow_user(it.parse()?),
            "memory_budget_bytes" => node.memory_budget_bytes(it.parse()?),
            "max_window_bytes" => node.max_window_bytes(it.parse()?),
            "max_record_bytes" => node.max_record_bytes(it.parse()?),
            "spill_threshold_bytes" => node.spill_threshold_bytes(it.parse()?),
            "spill_dir" => node.spill_dir(it.path()),
            "huge_pages" => node.huge_pages(it.parse()?),
            "observable" => node.observable(it.parse()?),
            "driver" => node.driver(it.choice(&DRIVERS)?),
            "caller_driven" => node.caller_driven(it.parse()?),
            "io_threads" => node.io_threads(it.parse()?),
            "pin_io_threads" => node.pin_io_threads(it.list(Setting::parse)?),
            "connections" => node.connections(it.parse()?),
            "zero_copy_send" => node.zero_copy_send(it.parse()?),
            "congestion_control" => node.congestion_control(it.text()?),
            "liveness_timeout" => node.liveness_timeout(it.seconds()?),
            "handshake_timeout" => node.handshake_timeout(it.seconds()?),
            _ => return Err(it.unknown()),
        })
    })
}

/// A partition with `settings`, and its task events if `task_events` asks for them. The settings of its store
/// follow `store`, and their names begin with `store_`.
pub fn partition(
    mut partition: PartitionBuilder,
    settings: &[Setting<'_>],
) -> Result<(PartitionBuilder, Option<TaskEvents>)> {
    let (mut store, mut has_task_events) = (None, false);
    for it in settings {
        match it.name {
            "task_events" => has_task_events = it.parse()?,
            "store" => store = Some(Store::new(it.path())),
            name if name.starts_with("store_") => {
                let begun = store.ok_or_else(|| invalid(format_args!("{name} must follow store")))?;
                store = Some(store_with(begun, it)?);
            }
            _ => partition = partition_with(partition, it)?,
        }
    }
    let partition = store.into_iter().fold(partition, PartitionBuilder::store);
    if !has_task_events {
        return Ok((partition, None));
    }
    let (handler, events) = TaskEvents::new();
    Ok((partition.on_task_event(handler), Some(events)))
}

fn partition_with(partition: PartitionBuilder, it: &Setting<'_>) -> Result<PartitionBuilder> {
    Ok(match it.name {
        "subpartitions" => partition.subpartitions(it.parse()?),
        "alignment" => partition.alignment(it.parse()?),
        "flush" => partition.flush(match it.seconds() {
            Err(_) if it.parse::<f64>().is_err() => {
                it.choice(&[("every_record", Flush::EveryRecord), ("manual", Flush::Manual)])?
            }
            interval => Flush::Interval(interval?),
        }),
        "compression" => partition.compression(it.choice(&[("lz4", Compression::Lz4)])?),
        "shared" => partition.shared(it.parse()?),
        "pool_bytes" => partition.pool_bytes(it.parse()?),
        "max_reserve_bytes" => partition.max_reserve_bytes(it.parse()?),
        "overdraft_bytes" => partition.overdraft_bytes(it.parse()?),
        "key_groups" => partition.key_groups(it.parse()?),
        "random_first_turn" => partition.random_first_turn(it.parse()?),
        "consumer_timeout" => partition.consumer_timeout(it.seconds()?),
        _ => return Err(it.unknown()),
    })
}

fn store_with(store: Store, it: &Setting<'_>) -> Result<Store> {
    Ok(match it.name {
        "store_max_bytes" => store.max_bytes(it.parse()?),
        "store_keep_bytes" => store.keep_bytes(it.parse()?),
        "store_keep_for" => store.keep_for(it.seconds()?),
        "store_segment_bytes" => store.segment_bytes(it.parse()?),
        "store_replace" => store.replace(it.parse()?),
        "store_append" => store.append(it.parse()?),
        "store_append_after_barrier" => store.append_after_barrier(it.parse()?),
        _ => return Err(it.unknown()),
    })
}

/// A gate over `channels`, with `settings`.
pub fn gate(node: &Node, channels: &[Channel<'_>], settings: &[Setting<'_>]) -> Result<GateBuilder> {
    const BEHIND: [(&str, WhenBehind); 3] =
        [("wait", WhenBehind::Wait), ("fail", WhenBehind::Fail), ("skip", WhenBehind::Skip)];
    let gate = channels.iter().try_fold(node.gate(), |gate, channel| channel.open_with(gate))?;
    settings.iter().try_fold(gate, |gate, it| {
        Ok(match it.name {
            "name" => gate.name(it.text()?),
            "wait" => gate.wait(it.choice(&[("default", Wait::Default), ("spin", Wait::Spin)])?),
            "request_timeout" => gate.request_timeout(it.seconds()?),
            "backoff" => match it.list(Setting::seconds)?[..] {
                [initial, max] => gate.backoff(initial, max),
                _ => return Err(it.wrong("expected the first and the longest pause")),
            },
            "reconnect" => gate.reconnect(it.parse()?),
            "when_behind" => gate.when_behind(it.choice(&BEHIND)?),
            "defer_acknowledgements" => gate.defer_acknowledgements(it.parse()?),
            _ => return Err(it.unknown()),
        })
    })
}

/// Applies one setting to an input, which stays in its place if that is refused.
pub(crate) fn input(input: &mut Option<InputBuilder>, it: &Setting<'_>) -> Result<()> {
    const MODES: [(&str, CheckpointMode); 3] = [
        ("exactly_once", CheckpointMode::ExactlyOnce),
        ("at_least_once", CheckpointMode::AtLeastOnce),
        ("unaligned", CheckpointMode::Unaligned),
    ];
    fn set<T>(input: &mut Option<InputBuilder>, method: fn(InputBuilder, T) -> InputBuilder, value: T) {
        *input = input.take().map(|builder| method(builder, value));
    }
    match it.name {
        "mode" => set(input, InputBuilder::mode, it.choice(&MODES)?),
        "consumers" => set(input, InputBuilder::consumers, it.parse()?),
        "alignment_timeout" => set(input, InputBuilder::alignment_timeout, it.seconds()?),
        "aligned_first" => set(input, InputBuilder::aligned_first, it.seconds()?),
        "max_state_bytes" => set(input, InputBuilder::max_state_bytes, it.parse()?),
        "debloat" => set(input, InputBuilder::debloat, it.seconds()?),
        "partial_restart" => set(input, InputBuilder::partial_restart, it.parse()?),
        _ => return Err(it.unknown()),
    }
    Ok(())
}

/// One subpartition to read.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    /// `None` is the gate's own node. When a gate opens, `unknown` leaves it to [`GateHandle::locate`].
    pub address: Option<&'a str>,
    /// The partition's name.
    pub partition: &'a str,
    /// The subpartition's number.
    pub subpartition: usize,
    /// Where to start, as text.
    pub position: Option<&'a str>,
}

/// The address in `text`, or without that the caller's own node.
pub fn address(text: Option<&str>) -> Result<Address> {
    text.map_or(Ok(Address::this_node()), str::parse)
}

impl Channel<'_> {
    fn open_with(&self, gate: GateBuilder) -> Result<GateBuilder> {
        let gate = match self.address {
            Some("unknown") => gate.unknown_channel(self.partition, self.subpartition),
            known => gate.channel(address(known)?, self.partition, self.subpartition),
        };
        Ok(self.position.map(str::parse).transpose()?.into_iter().fold(gate, GateBuilder::starting_at))
    }

    /// Adds it to a running gate, and returns its number.
    pub fn add_to(&self, gate: &GateHandle) -> Result<usize> {
        let address = address(self.address)?;
        match self.position {
            Some(position) => {
                gate.add_channel_at(address, self.partition, self.subpartition, position.parse()?)
            }
            None => gate.add_channel(address, self.partition, self.subpartition),
        }
    }

    /// Makes it the producer of the failed channel `number`. `at` is the number of records that the caller says
    /// it goes on after. Without that the caller accepts a gap, and may give a position.
    pub fn replace(&self, gate: &GateHandle, number: usize, at: Option<u64>) -> Result<()> {
        let resume = match (at, self.position) {
            (Some(records), None) => Resume::At(records),
            (None, None) => Resume::AcceptGap,
            (None, Some(position)) => Resume::From(position.parse()?),
            (Some(_), Some(_)) => return Err(invalid("a replacement with a position must accept a gap")),
        };
        gate.replace_channel(number, address(self.address)?, self.partition, self.subpartition, resume)
    }
}
