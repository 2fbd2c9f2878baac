//! The gate.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use tidegate::{Address, GateBuilder, Wait};

use crate::borrowed::{Options, Text, slice};
use crate::code::{Code, Outcome, create, free, give, guard, invalid, required};
use crate::node::Node;
use crate::options::{self, Setting};
use crate::reader::{Item, Kept, Reader};

/// One consumer's input: any mix of local and remote channels, read fairly as one.
/// One thread at a time may use it.
pub struct Gate {
    pub(crate) reader: Reader<tidegate::Gate>,
    position: CString,
}

/// One subpartition to read.
#[repr(C)]
pub struct Channel {
    /// Where its node listens. NULL is the gate's own node.
    address: Text,
    partition: Text,
    subpartition: usize,
    /// NULL, or where to start in a stored partition: "start", "oldest", "record:N", "barrier:ID", or
    /// what tidegate_gate_position gave.
    position: Text,
}

impl Gate {
    pub(crate) fn new(gate: tidegate::Gate) -> Self {
        Self { reader: Reader::new(gate), position: CString::default() }
    }
}

fn source(gate: Option<&mut Gate>) -> Outcome<&mut tidegate::Gate> {
    Ok(required(gate, "gate")?.reader.source())
}

fn add(builder: GateBuilder, channel: &Channel) -> Outcome<GateBuilder> {
    let address = channel.address.optional("address")?.map_or(Ok(Address::this_node()), str::parse)?;
    let builder = builder.channel(address, channel.partition.get("partition")?, channel.subpartition);
    let position = channel.position.optional("position")?.map(str::parse).transpose()?;
    Ok(position.into_iter().fold(builder, GateBuilder::starting_at))
}

fn configure(builder: GateBuilder, option: Setting<'_>) -> Outcome<GateBuilder> {
    Ok(match option.name {
        "name" => builder.name(option.text()?),
        "wait" => builder.wait(option.choice(&[("default", Wait::Default), ("spin", Wait::Spin)])?),
        "request_timeout" => builder.request_timeout(option.seconds()?),
        "reconnect" => builder.reconnect(option.parse()?),
        _ => return Err(option.unknown()),
    })
}

/// Opens a gate over `count` channels. It does not wait: a read reports a channel that cannot be opened.
/// Its options: name, wait (default or spin), request_timeout, reconnect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_gate_open(
    node: Option<&Node>,
    channels: *const Channel,
    count: usize,
    options: Options,
    gate: Option<&mut MaybeUninit<Option<Box<Gate>>>>,
) -> Code {
    create(gate, || {
        // SAFETY: the header asks for `count` channels at `channels`.
        let channels = unsafe { slice(channels, count, "channels") }?;
        let builder = channels.iter().try_fold(required(node, "node")?.node.gate(), add)?;
        Ok(Gate::new(options::fold(&options, builder, configure)?.open()?))
    })
}

/// Reads the next run of records or event. The item and all that it points to last until the next call
/// on the gate, other than tidegate_gate_keep. Once every channel has ended, it gives TIDEGATE_END.
/// A failure with a tidegate_error_channel ends that channel alone, and the next read goes on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_read(
    gate: Option<&mut Gate>,
    timeout_ns: i64,
    item: Option<&mut MaybeUninit<*const Item>>,
) -> Code {
    give(item, std::ptr::null(), || required(gate, "gate")?.reader.read(timeout_ns))
}

/// Keeps record `index` of the last item, in place. Once the channel's kept records hold their allowance
/// of buffers it is a copy, so keeping never stalls a channel. A forked child gets its own copy.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_keep(
    gate: Option<&Gate>,
    index: usize,
    kept: Option<&mut MaybeUninit<Option<Box<Kept>>>>,
) -> Code {
    create(kept, || required(gate, "gate")?.reader.keep(index))
}

/// A descriptor for poll or epoll, which the caller closes and never reads. Whenever it is readable, read
/// with a timeout of 0 until that gives TIDEGATE_TIMED_OUT, which arms it again.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_fd(gate: Option<&mut Gate>, fd: Option<&mut MaybeUninit<c_int>>) -> Code {
    give(fd, -1, || Ok(source(gate)?.readiness_fd()?.into_raw_fd()))
}

/// Stops reading `channel`, or goes on with it. A paused channel holds back only its own producer.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_pause(gate: Option<&mut Gate>, channel: usize, paused: bool) -> Code {
    guard(|| Ok(if paused { source(gate)?.pause(channel) } else { source(gate)?.resume(channel) }?))
}

/// Ends `channel` now. Its producer is told.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_cancel(gate: Option<&mut Gate>, channel: usize) -> Code {
    guard(|| Ok(source(gate)?.cancel(channel)?))
}

/// Where `channel` stands in its stored partition, after the last item. The string lasts until the next
/// call on the gate.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_position(
    gate: Option<&mut Gate>,
    channel: usize,
    position: Option<&mut MaybeUninit<*const c_char>>,
) -> Code {
    give(position, std::ptr::null(), || {
        let gate = required(gate, "gate")?;
        let position = gate.reader.source().position(channel);
        let position =
            position.ok_or_else(|| invalid(format_args!("channel {channel} has no stored position")))?;
        gate.position = CString::new(position.to_string()).map_err(invalid)?;
        Ok(gate.position.as_ptr())
    })
}

/// Cancels the channels that are still open, and frees the gate.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_free(gate: Option<Box<Gate>>) {
    free(gate);
}
