//! What any thread can do with a gate while another reads it.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use tidegate::GateHandle;
use tidegate_binding::{settings, to_json};

use crate::borrowed::{Bytes, Text};
use crate::code::{Code, Outcome, TIDEGATE_NO_CHANNEL, create, free, give, guard, invalid, required};
use crate::gate::{Channel, Gate};
use crate::input::Input;
use crate::text::give_text;

/// In place of a number of records: the replacement of a channel may miss or repeat some.
pub const TIDEGATE_ACCEPT_GAP: i64 = -1;

/// A gate, an input or a stage, for any number of threads at once. It may outlive them.
pub struct Handle(GateHandle);

fn gate(handle: Option<&Handle>) -> Outcome<&GateHandle> {
    Ok(&required(handle, "handle")?.0)
}

/// A handle of `gate`. It goes on to serve the input or the stage that is made of the gate.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_gate_handle(
    gate: Option<&Gate>,
    handle: Option<&mut MaybeUninit<Option<Box<Handle>>>>,
) -> Code {
    create(handle, || Ok(Handle(required(gate, "gate")?.handle.clone())))
}

/// A handle of `input`.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_handle(
    input: Option<&Input>,
    handle: Option<&mut MaybeUninit<Option<Box<Handle>>>>,
) -> Code {
    create(handle, || Ok(Handle(required(input, "input")?.handle.clone())))
}

/// Adds a channel, and gives its number.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_add_channel(
    handle: Option<&Handle>,
    channel: Option<&Channel>,
    number: Option<&mut MaybeUninit<usize>>,
) -> Code {
    give(number, 0, || Ok(required(channel, "channel")?.get()?.add_to(gate(handle)?)?))
}

/// Gives channel `number` a new producer, once a read has come to its failure. `after_records` says after
/// how many of the channel's records that goes on, which must be its tidegate_resume_position. With
/// TIDEGATE_ACCEPT_GAP it may start anywhere, and `channel` may have a position.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_replace_channel(
    handle: Option<&Handle>,
    number: usize,
    channel: Option<&Channel>,
    after_records: i64,
) -> Code {
    guard(|| {
        let at = (after_records != TIDEGATE_ACCEPT_GAP).then_some(after_records.cast_unsigned());
        Ok(required(channel, "channel")?.get()?.replace(gate(handle)?, number, at)?)
    })
}

/// How many records a failed channel has delivered.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_resume_position(
    handle: Option<&Handle>,
    channel: usize,
    records: Option<&mut MaybeUninit<i64>>,
) -> Code {
    let unknown =
        || invalid(format_args!("channel {channel} has not failed, or its count cannot be trusted"));
    give(records, 0, || gate(handle)?.resume_position(channel).map(u64::cast_signed).ok_or_else(unknown))
}

/// Gives the address of a channel that was opened with "unknown". NULL is the gate's own node.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_locate(handle: Option<&Handle>, channel: usize, address: Text) -> Code {
    guard(|| Ok(gate(handle)?.locate(channel, settings::address(address.optional("address")?)?)?))
}

/// While set, reads wait for more channels when all have ended.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_keep_open(handle: Option<&Handle>, keep_open: bool) -> Code {
    guard(|| gate(handle).map(|gate| gate.keep_open(keep_open)))
}

/// Sends up to 16 KiB back to the producer of `channel`, or with TIDEGATE_NO_CHANNEL to all. It never waits,
/// and gives TIDEGATE_BACKPRESSURE if 64 are still on their way.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_send_task_event(handle: Option<&Handle>, channel: i64, payload: Bytes) -> Code {
    guard(|| {
        Ok(match channel {
            TIDEGATE_NO_CHANNEL => gate(handle)?.broadcast_task_event(payload.get()?),
            _ => gate(handle)?.send_task_event(channel as usize, payload.get()?),
        }?)
    })
}

/// A snapshot of the gate, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_handle_metrics(
    handle: Option<&Handle>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> Code {
    give_text(json, || Ok(to_json(&gate(handle)?.metrics())))
}

/// Frees it. The gate goes on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_handle_free(handle: Option<Box<Handle>>) {
    free(handle);
}
