//! The gate.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use tidegate::GateHandle;
use tidegate_binding::{Source, settings};

use crate::borrowed::{Options, Text, slice};
use crate::code::{Code, Outcome, create, free, give, guard, invalid, required};
use crate::node::Node;
use crate::reader::{Item, Kept, Reader};

/// One consumer's input: any mix of local and remote channels, read fairly as one.
/// One thread at a time may use it.
pub struct Gate {
    pub(crate) reader: Reader,
    pub(crate) handle: GateHandle,
    position: CString,
}

/// One subpartition to read.
#[repr(C)]
pub struct Channel {
    /// Where its node listens. NULL is the gate's own node, and "unknown" leaves it to tidegate_locate.
    address: Text,
    partition: Text,
    subpartition: usize,
    /// NULL, or where to start in a stored or shared partition: "start", "oldest", "latest", "record:N",
    /// "barrier:ID", "time:2026-12-31T09:00:00Z", or what tidegate_gate_position gave.
    position: Text,
}

impl Channel {
    pub(crate) fn get(&self) -> Outcome<settings::Channel<'_>> {
        Ok(settings::Channel {
            address: self.address.optional("address")?,
            partition: self.partition.get("partition")?,
            subpartition: self.subpartition,
            position: self.position.optional("position")?,
        })
    }
}

fn source(gate: Option<&mut Gate>) -> Outcome<&mut Source> {
    Ok(required(gate, "gate")?.reader.source())
}

/// Opens a gate over `count` channels. It does not wait: a read reports a channel that cannot be opened.
/// Its options: name, wait (default or spin), request_timeout, backoff (the first and the longest pause),
///   reconnect, when_behind (wait, fail or skip), defer_acknowledgements.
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
        let channels = channels.iter().map(Channel::get).collect::<Outcome<Vec<_>>>()?;
        let gate = settings::gate(&required(node, "node")?.node, &channels, &options.settings()?)?.open()?;
        Ok(Gate { handle: gate.handle(), reader: Reader::new(gate.into()), position: CString::default() })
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
    guard(|| Ok(source(gate)?.set_paused(channel, paused)?))
}

/// Ends `channel` now. Its producer is told.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_cancel(gate: Option<&mut Gate>, channel: usize) -> Code {
    guard(|| Ok(source(gate)?.cancel(channel)?))
}

/// With the option defer_acknowledgements, tells the producers of the ends that were read so far.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_acknowledge(gate: Option<&mut Gate>) -> Code {
    guard(|| Ok(source(gate)?.acknowledge()?))
}

/// Keeps about `size` bytes of `channel` in flight at most, or with SIZE_MAX as much as its buffers hold.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_limit_in_flight(
    gate: Option<&mut Gate>,
    channel: usize,
    size: usize,
) -> Code {
    guard(|| Ok(source(gate)?.gate()?.limit_in_flight(channel, (size < usize::MAX).then_some(size))?))
}

/// Where `channel` stands in its stored or shared partition, after the last item. The string lasts until the next
/// call on the gate.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_position(
    gate: Option<&mut Gate>,
    channel: usize,
    position: Option<&mut MaybeUninit<*const c_char>>,
) -> Code {
    give(position, std::ptr::null(), || {
        let gate = required(gate, "gate")?;
        let position = gate.reader.source().gate()?.position(channel);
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
