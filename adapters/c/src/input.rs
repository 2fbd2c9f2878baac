//! A gate with checkpoints and one clock.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use tidegate::{CheckpointMode, InputBuilder, InputState};

use crate::borrowed::{Bytes, Options};
use crate::code::{Code, Outcome, create, free, give, guard, required};
use crate::gate::Gate;
use crate::options::{self, Setting};
use crate::reader::{Item, Kept, Reader};

/// Turns a gate's barriers into checkpoints, and its watermarks into one clock.
/// One thread at a time may use it.
pub struct Input(Reader<tidegate::Input>);

fn source(input: Option<&mut Input>) -> Outcome<&mut tidegate::Input> {
    Ok(required(input, "input")?.0.source())
}

fn configure(builder: InputBuilder, option: Setting<'_>) -> Outcome<InputBuilder> {
    const MODES: [(&str, CheckpointMode); 3] = [
        ("exactly_once", CheckpointMode::ExactlyOnce),
        ("at_least_once", CheckpointMode::AtLeastOnce),
        ("unaligned", CheckpointMode::Unaligned),
    ];
    Ok(match option.name {
        "mode" => builder.mode(option.choice(&MODES)?),
        "consumers" => builder.consumers(option.parse()?),
        "alignment_timeout" => builder.alignment_timeout(option.seconds()?),
        "aligned_first" => builder.aligned_first(option.seconds()?),
        "max_state_bytes" => builder.max_state_bytes(option.parse()?),
        "debloat" => builder.debloat(option.seconds()?),
        "partial_restart" => builder.partial_restart(option.parse()?),
        _ => return Err(option.unknown()),
    })
}

/// Makes an input of `gate`, which is freed whatever the result. `restore` is NULL, or the payload of the
/// TIDEGATE_COMPLETED to start from. Its options: mode (exactly_once, at_least_once or unaligned),
///   consumers, alignment_timeout, aligned_first, max_state_bytes, debloat, partial_restart.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_open(
    gate: Option<Box<Gate>>,
    options: Options,
    restore: Option<&Bytes>,
    input: Option<&mut MaybeUninit<Option<Box<Input>>>>,
) -> Code {
    create(input, || {
        let builder = tidegate::Input::builder(required(gate, "gate")?.reader.into_source());
        let mut builder = options::fold(&options, builder, configure)?;
        if let Some(state) = restore {
            builder = builder.restore(InputState::from_bytes(state.get()?)?);
        }
        Ok(Input(Reader::new(builder.open()?)))
    })
}

/// As tidegate_gate_read. Barriers come as TIDEGATE_SNAPSHOT, and then TIDEGATE_COMPLETED or
/// TIDEGATE_ABORTED. Watermarks and idleness are merged over all channels.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_read(
    input: Option<&mut Input>,
    timeout_ns: i64,
    item: Option<&mut MaybeUninit<*const Item>>,
) -> Code {
    give(item, std::ptr::null(), || required(input, "input")?.0.read(timeout_ns))
}

/// As tidegate_gate_keep.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_keep(
    input: Option<&Input>,
    index: usize,
    kept: Option<&mut MaybeUninit<Option<Box<Kept>>>>,
) -> Code {
    create(kept, || required(input, "input")?.0.keep(index))
}

/// As tidegate_gate_fd. It also becomes readable when a checkpoint's time is up.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_fd(input: Option<&mut Input>, fd: Option<&mut MaybeUninit<c_int>>) -> Code {
    give(fd, -1, || Ok(source(input)?.readiness_fd()?.into_raw_fd()))
}

/// While held, reads give no records, but unaligned checkpoints go on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_hold_records(input: Option<&mut Input>, held: bool) -> Code {
    guard(|| source(input).map(|input| input.hold_records(held)))
}

/// As tidegate_gate_pause. Checkpoints go on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_pause(input: Option<&mut Input>, channel: usize, paused: bool) -> Code {
    guard(|| Ok(if paused { source(input)?.pause(channel) } else { source(input)?.resume(channel) }?))
}

/// As tidegate_gate_cancel. For checkpoints and watermarks the channel counts as finished.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_cancel(input: Option<&mut Input>, channel: usize) -> Code {
    guard(|| Ok(source(input)?.cancel(channel)?))
}

/// Cancels the channels that are still open, and frees the input.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_free(input: Option<Box<Input>>) {
    free(input);
}
