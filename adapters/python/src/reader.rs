//! The calls that gates, inputs and stages share, and those of the last two.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBool;
use tidegate::GateHandle;
use tidegate_binding::{Source, settings, to_json};

use crate::buffer::Payload;
use crate::error::{OrRaise, guarded, invalid};
use crate::gate::Gate;
use crate::node::Node;
use crate::partition::Partition;
use crate::reading::{Caller, Form, Object, Read, Reading, ready};
use crate::settings::{ChannelTuple, Seconds, Settings};
use crate::slot::Slot;
use crate::wait::copying;
use crate::writer::Sink;

/// Runs `read` for a task. `False` stands for `Pending`.
pub(crate) fn poll<'py>(
    py: Python<'py>,
    slot: &Slot<Reading>,
    read: impl FnOnce(&mut Reading, Caller) -> Read<Object<'py>>,
) -> PyResult<Option<Object<'py>>> {
    let polled = slot.poll(py, |reading, waker| read(reading, Caller::Task(waker.clone())))?;
    Ok(polled.unwrap_or_else(|| Some(PyBool::new(py, false).to_owned().into_any())))
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Reader {
    pub(crate) slot: Arc<Slot<Reading>>,
    handle: GateHandle,
    node: Py<Node>,
}

impl Reader {
    pub(crate) fn new(noun: &'static str, handle: GateHandle, source: Source, node: Py<Node>) -> Self {
        Self { slot: Arc::new(Slot::new(noun, Reading::new(source))), handle, node }
    }

    /// Lets `change` turn the source into a `noun`, which a new reader takes over. Later calls here are told `why`.
    fn hand_over(
        &self,
        py: Python<'_>,
        (noun, why): (&'static str, &'static str),
        change: impl FnOnce(&mut Source) -> PyResult<()>,
    ) -> PyResult<Self> {
        self.slot.with(py, |reading| {
            reading.check_nothing_peeked(py)?;
            change(&mut reading.source)?;
            Ok(Self::new(noun, self.handle.clone(), reading.take(why).source, self.node.clone_ref(py)))
        })
    }

    fn source<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Source) -> tidegate::Result<R>,
    ) -> PyResult<R> {
        self.slot.with(py, |reading| call(&mut reading.source).or_raise(py))
    }

    fn handle<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&GateHandle) -> tidegate::Result<R>,
    ) -> PyResult<R> {
        guarded(py, || call(&self.handle).or_raise(py))
    }
}

#[pymethods]
impl Reader {
    /// Stops reading `channel`. Its producer is held back, and no other channel is. Checkpoints go on.
    fn pause(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.source(py, |source| source.set_paused(channel, true))
    }

    /// Undoes `pause`.
    fn resume(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.source(py, |source| source.set_paused(channel, false))
    }

    /// Ends `channel` now. Its producer is told. For checkpoints and watermarks it counts as finished.
    fn cancel(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.source(py, |source| source.cancel(channel))
    }

    /// With `defer_acknowledgements`, tells the producers of the ends that were read so far.
    fn acknowledge(&self, py: Python<'_>) -> PyResult<()> {
        self.source(py, Source::acknowledge)
    }

    /// A descriptor for `select`. Whenever it is readable, read with `timeout=0` until that times out.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.with(py, |reading| {
            let descriptor = reading.descriptor.take().map_or_else(|| reading.source.readiness_fd(), Ok);
            Ok(reading.descriptor.insert(descriptor.or_raise(py)?).as_raw_fd())
        })
    }

    /// Cancels the channels that are still open, and fails a stage's unfinished outputs. Views stay valid.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.close(py)
    }

    /// Gives the address of a channel that was opened with "unknown". Any thread may call it.
    fn locate(&self, py: Python<'_>, channel: usize, address: Option<&str>) -> PyResult<()> {
        self.handle(py, |gate| gate.locate(channel, settings::address(address)?))
    }

    /// How many records a failed channel has delivered, or None. Any thread may ask.
    fn resume_position(&self, channel: usize) -> Option<u64> {
        self.handle.resume_position(channel)
    }

    /// While set, reads wait for more channels when all have ended. Any thread may call it.
    fn keep_open(&self, keep_open: bool) {
        self.handle.keep_open(keep_open);
    }

    /// Sends up to 16 KiB back to the producer of `channel`, or of every channel. Any thread may call it.
    ///
    /// It never waits, and raises FullError if 64 are still on their way.
    #[pyo3(signature = (payload, channel=None))]
    fn send_task_event(&self, payload: &Bound<'_, PyAny>, channel: Option<usize>) -> PyResult<()> {
        let (py, payload) = (payload.py(), Payload::new(payload)?);
        self.handle(py, |gate| match channel {
            Some(channel) => gate.send_task_event(channel, payload.as_slice()),
            None => gate.broadcast_task_event(payload.as_slice()),
        })
    }

    fn _add_channel(&self, py: Python<'_>, channel: ChannelTuple) -> PyResult<usize> {
        self.handle(py, |gate| channel.get().add_to(gate))
    }

    fn _replace_channel(
        &self,
        py: Python<'_>,
        number: usize,
        channel: ChannelTuple,
        at: Option<u64>,
    ) -> PyResult<()> {
        self.handle(py, |gate| channel.get().replace(gate, number, at))
    }

    fn _read_item<'py>(
        &self,
        py: Python<'py>,
        form: &str,
        max_records: usize,
        events: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        let form = Form::new(py, form, max_records)?;
        self.slot.with(py, |reading| reading.item(py, Caller::thread(timeout), form, events).map(ready))
    }

    fn _poll_item<'py>(
        &self,
        py: Python<'py>,
        form: &str,
        max_records: usize,
        events: bool,
    ) -> PyResult<Option<Object<'py>>> {
        let form = Form::new(py, form, max_records)?;
        poll(py, &self.slot, |reading, caller| reading.item(py, caller, form, events))
    }

    fn _metrics(&self) -> String {
        to_json(&self.handle.metrics())
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}

#[pyclass(frozen, subclass, extends = Reader, module = "tidegate._native")]
pub(crate) struct Input;

#[pymethods]
impl Input {
    #[new]
    fn new(
        gate: &Bound<'_, Gate>,
        settings: Settings,
        restore: Option<PyBackedBytes>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (py, settings, restore) = (gate.py(), settings.get(), restore.as_deref());
        let reader = gate.as_super().get().hand_over(py, ("input", "belongs to an Input"), |source| {
            copying(py, restore.map_or(0, <[u8]>::len), || source.become_input(&settings, restore))
                .or_raise(py)
        })?;
        Ok(PyClassInitializer::from(reader).add_subclass(Self))
    }

    /// The merged watermark, once there is one.
    #[getter]
    fn watermark(this: &Bound<'_, Self>) -> PyResult<Option<i64>> {
        this.as_super().get().source(this.py(), |source| Ok(source.input()?.watermark()))
    }

    /// The last watermark that the application has reached on `channel`, if there is one.
    fn channel_watermark(this: &Bound<'_, Self>, channel: usize) -> PyResult<Option<i64>> {
        this.as_super().get().source(this.py(), |source| Ok(source.input()?.channel_watermark(channel)))
    }

    /// While held, reads give no records, but unaligned checkpoints go on. A stage does this by itself.
    fn hold_records(this: &Bound<'_, Self>, held: bool) -> PyResult<()> {
        this.as_super().get().source(this.py(), |source| source.hold_records(held))
    }

    /// Lets checkpoints complete again after a `Gap` on `channel`. Their snapshots lack what it missed.
    fn accept_gap(this: &Bound<'_, Self>, channel: usize) -> PyResult<()> {
        this.as_super().get().source(this.py(), |source| source.accept_gap(channel))
    }
}

#[pyclass(frozen, subclass, extends = Input, module = "tidegate._native")]
pub(crate) struct Stage;

/// Takes what stands behind each of `outputs`. They are checked first, so that a wrong list leaves them as they were.
fn take_sinks(py: Python<'_>, outputs: &[Py<Partition>]) -> PyResult<Vec<Sink>> {
    let mut planned = 0;
    for (index, output) in outputs.iter().enumerate() {
        output.get().slot.with(py, |sink| match **sink {
            Sink::Staged(..) => Err(invalid(py, format_args!("output {index} belongs to another stage"))),
            _ if outputs[..index].iter().any(|earlier| earlier.is(output)) => {
                Err(invalid(py, format_args!("output {index} is given twice")))
            }
            ref sink => {
                planned += usize::from(matches!(sink, Sink::Planned(_)));
                Ok(())
            }
        })?;
    }
    if planned > 0 && planned < outputs.len() {
        return Err(invalid(py, "either all outputs of a stage have open=False, or none has"));
    }
    let take = |sink: &mut Sink| std::mem::replace(sink, Sink::Staged(Default::default(), 0));
    outputs.iter().map(|output| output.get().slot.with(py, |sink| Ok(take(sink)))).collect()
}

#[pymethods]
impl Stage {
    #[new]
    fn new(
        input: &Bound<'_, Input>,
        outputs: Vec<Py<Partition>>,
        pass_time_on: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (py, mut groups) = (input.py(), Vec::new());
        let reader = input.as_super().get().hand_over(py, ("stage", "belongs to a Stage"), |source| {
            source.check_unused().or_raise(py)?;
            let (mut opened, mut planned) = (Vec::new(), Vec::new());
            for sink in take_sinks(py, &outputs)? {
                match sink {
                    Sink::Planned(builder) => planned.push(*builder),
                    own => opened.push(own.into_partition()),
                }
            }
            let open = |input| match planned.len() {
                0 => tidegate::Stage::open(input, opened),
                _ => tidegate::Stage::build(input, planned),
            };
            py.detach(|| source.become_stage(open)).or_raise(py)?;
            let stage = source.stage().or_raise(py)?;
            stage.pass_time_on(pass_time_on);
            groups.extend(stage.outputs().iter().map(tidegate::Output::key_groups));
            Ok(())
        })?;
        for (index, (output, groups)) in outputs.iter().zip(groups).enumerate() {
            output.get().key_groups.get_or_init(|| groups);
            output.get().slot.with(py, |sink| {
                **sink = Sink::Staged(Arc::downgrade(&reader.slot), index);
                Ok(())
            })?;
        }
        Ok(PyClassInitializer::from(reader).add_subclass(Input).add_subclass(Self))
    }

    /// Asks for one `Timer` in `delay` seconds, in place of any earlier request. None takes that back.
    ///
    /// It waits while an output has no room, and comes early when the input's data ends.
    fn set_timer(this: &Bound<'_, Self>, delay: Option<Seconds>) -> PyResult<()> {
        let time = delay.and_then(|delay| Instant::now().checked_add(delay.0));
        this.as_super()
            .as_super()
            .get()
            .source(this.py(), |source| source.stage().map(|stage| stage.set_timer(time)))
    }
}
