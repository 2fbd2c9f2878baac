//! A gate with checkpoints and one clock.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::rc::Rc;

use tidegate::GateHandle;
use tidegate_binding::Source;

use crate::borrowed::{Bytes, Options};
use crate::code::{Code, Outcome, create, free, give, guard, required};
use crate::gate::Gate;
use crate::reader::{Item, Kept, Reader};

/// Turns a gate's barriers into checkpoints, and its watermarks into one clock.
/// One thread at a time may use it.
pub struct Input {
    /// A stage's outputs refer to it.
    pub(crate) reader: Rc<RefCell<Reader>>,
    pub(crate) handle: GateHandle,
    pub(crate) is_stage: bool,
}

impl Input {
    /// Makes an input of `gate`, which `open` then opens alone or as a stage.
    pub(crate) fn new(
        gate: Option<Box<Gate>>,
        options: &Options,
        restore: Option<&Bytes>,
        open: impl FnOnce(&mut Source) -> Outcome,
    ) -> Outcome<Self> {
        let Gate { reader, handle, .. } = *required(gate, "gate")?;
        let mut source = reader.into_source();
        source.become_input(&options.settings()?, restore.map(Bytes::get).transpose()?)?;
        open(&mut source)?;
        Ok(Self { is_stage: source.stage().is_ok(), reader: Rc::new(Reader::new(source).into()), handle })
    }
}

/// Ends the life of the last item, and calls `call`.
fn source<R>(input: Option<&mut Input>, call: impl FnOnce(&mut Source) -> tidegate::Result<R>) -> Outcome<R> {
    Ok(call(required(input, "input")?.reader.borrow_mut().source())?)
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
    create(input, || Input::new(gate, &options, restore, |source| Ok(source.open_input()?)))
}

/// As tidegate_gate_read. Barriers come as TIDEGATE_SNAPSHOT, and then TIDEGATE_COMPLETED or
/// TIDEGATE_ABORTED. Watermarks and idleness are merged over all channels.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_read(
    input: Option<&mut Input>,
    timeout_ns: i64,
    item: Option<&mut MaybeUninit<*const Item>>,
) -> Code {
    give(item, std::ptr::null(), || required(input, "input")?.reader.borrow_mut().read(timeout_ns))
}

/// As tidegate_gate_keep.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_keep(
    input: Option<&Input>,
    index: usize,
    kept: Option<&mut MaybeUninit<Option<Box<Kept>>>>,
) -> Code {
    create(kept, || required(input, "input")?.reader.borrow().keep(index))
}

/// As tidegate_gate_fd. It also becomes readable when a checkpoint's time is up.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_fd(input: Option<&mut Input>, fd: Option<&mut MaybeUninit<c_int>>) -> Code {
    give(fd, -1, || Ok(source(input, Source::readiness_fd)?.into_raw_fd()))
}

/// While held, reads give no records, but unaligned checkpoints go on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_hold_records(input: Option<&mut Input>, held: bool) -> Code {
    guard(|| source(input, |source| source.hold_records(held)))
}

/// As tidegate_gate_pause. Checkpoints go on.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_pause(input: Option<&mut Input>, channel: usize, paused: bool) -> Code {
    guard(|| source(input, |source| source.set_paused(channel, paused)))
}

/// As tidegate_gate_cancel. For checkpoints and watermarks the channel counts as finished.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_cancel(input: Option<&mut Input>, channel: usize) -> Code {
    guard(|| source(input, |source| source.cancel(channel)))
}

/// Lets checkpoints complete again after a TIDEGATE_GAP on `channel`. Their snapshots lack what it missed.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_accept_gap(input: Option<&mut Input>, channel: usize) -> Code {
    guard(|| source(input, |source| source.accept_gap(channel)))
}

/// As tidegate_gate_acknowledge.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_acknowledge(input: Option<&mut Input>) -> Code {
    guard(|| source(input, Source::acknowledge))
}

/// The last watermark that was reached on `channel`, or with TIDEGATE_NO_CHANNEL the merged one.
/// It is INT64_MIN while there is none.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_watermark(
    input: Option<&mut Input>,
    channel: i64,
    watermark: Option<&mut MaybeUninit<i64>>,
) -> Code {
    let of = |input: &tidegate::Input| {
        channel.try_into().map_or(input.watermark(), |it| input.channel_watermark(it))
    };
    give(watermark, i64::MIN, || source(input, |source| Ok(of(source.input()?).unwrap_or(i64::MIN))))
}

/// Cancels the channels that are still open, fails a stage's unfinished outputs, and frees the input.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_input_free(input: Option<Box<Input>>) {
    free(input);
}
