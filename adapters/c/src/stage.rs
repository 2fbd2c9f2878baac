//! An input with outputs.

use std::mem::MaybeUninit;
use std::rc::Rc;
use std::time::Instant;

use crate::borrowed::{Bytes, Options, Text, slice};
use crate::code::{Code, create, guard, invalid, required, timeout};
use crate::gate::Gate;
use crate::input::Input;
use crate::node::Node;
use crate::partition::{Partition, Sink};

/// A partition for a stage to open, as tidegate_partition_open takes it.
#[repr(C)]
pub struct Output<'a> {
    node: Option<&'a Node>,
    name: Text,
    options: Options,
    /// Where to put its handle. Free that with tidegate_partition_free.
    partition: *mut Option<Box<Partition>>,
}

/// As tidegate_input_open, for a stage: an input with `count` outputs, which the calls for inputs read and free.
/// With `restore`, a stored output goes on after that checkpoint's barrier.
///
/// The stage passes barriers on, and with `pass_time_on` also watermarks and idleness. A write to an output
/// never waits, and leaves the last item valid. What finds no room is queued, and until that is sent reads give
/// checkpoints but no records. TIDEGATE_END comes once the outputs are finished and read. They take no claims.
/// One thread at a time may use the stage and its outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_stage_open(
    gate: Option<Box<Gate>>,
    options: Options,
    restore: Option<&Bytes>,
    outputs: *const Output<'_>,
    count: usize,
    pass_time_on: bool,
    stage: Option<&mut MaybeUninit<Option<Box<Input>>>>,
) -> Code {
    create(stage, || {
        // SAFETY: the header asks for `count` outputs at `outputs`.
        let outputs = unsafe { slice(outputs, count, "outputs") }?;
        let put = |output: &Output<'_>, handle| {
            let place =
                required(std::ptr::NonNull::new(output.partition), "the place for an output's handle");
            // SAFETY: the header asks for a place for a handle, whose old value is not read.
            place.map(|place| unsafe { place.write(handle) })
        };
        outputs.iter().try_for_each(|output| put(output, None))?;
        let (mut builders, mut task_events, mut key_groups) = (Vec::new(), Vec::new(), Vec::new());
        for output in outputs {
            let (builder, events) =
                required(output.node, "node")?.partition(&output.name, &output.options)?;
            builders.push(builder);
            task_events.push(events);
        }
        let input = Input::new(gate, &options, restore, |source| {
            source.become_stage(|input| tidegate::Stage::build(input, builders))?;
            let stage = source.stage()?;
            stage.pass_time_on(pass_time_on);
            key_groups.extend(stage.outputs().iter().map(tidegate::Output::key_groups));
            Ok(())
        })?;
        for (index, (key_groups, task_events)) in key_groups.into_iter().zip(task_events).enumerate() {
            let sink = Sink::Staged(Rc::downgrade(&input.reader), index);
            put(&outputs[index], Some(Box::new(Partition { sink, key_groups, task_events })))?;
        }
        Ok(input)
    })
}

/// Asks for one TIDEGATE_TIMER after `delay_ns`, in place of any earlier request. TIDEGATE_FOREVER takes that
/// back. The timer waits while an output has no room, and comes early when the input's data ends.
/// The last item stays valid.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stage_set_timer(stage: Option<&mut Input>, delay_ns: i64) -> Code {
    guard(|| {
        let stage = Some(required(stage, "stage")?)
            .filter(|it| it.is_stage)
            .ok_or_else(|| invalid("it is not a stage"))?;
        stage.reader.borrow_mut().next_timer =
            Some(timeout(delay_ns).and_then(|delay| Instant::now().checked_add(delay)));
        Ok(())
    })
}
