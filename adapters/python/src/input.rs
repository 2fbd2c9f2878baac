//! A gate with checkpoints and one clock.

use std::os::fd::RawFd;
use std::task::Poll;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tidegate::{CheckpointMode, GateHandle, InputBuilder, InputItem, InputState};

use crate::error::{OrRaise, raise};
use crate::event::input_to_python;
use crate::gate::{Gate, Reader};
use crate::node::{Node, to_json};
use crate::reading::{Caller, Object, check_limit, poll_slot, ready, take_run};
use crate::settings::{Seconds, Settings};
use crate::slot::Slot;
use crate::wait::copying;

const MODES: [(&str, CheckpointMode); 3] = [
    ("exactly_once", CheckpointMode::ExactlyOnce),
    ("at_least_once", CheckpointMode::AtLeastOnce),
    ("unaligned", CheckpointMode::Unaligned),
];

/// Reads the keywords before the gate is taken, so that a wrong one leaves the gate as it was.
fn configure(
    py: Python<'_>,
    settings: &Settings<'_>,
) -> PyResult<impl FnOnce(InputBuilder) -> InputBuilder + use<>> {
    let time = |name| settings.get::<Seconds>(name).map(|time| time.map(|seconds| seconds.0));
    let (timeout, aligned_first, debloat) =
        (time("alignment_timeout")?, time("aligned_first")?, time("debloat")?);
    let (mode, consumers) = (settings.choice("mode", &MODES)?, settings.get("consumers")?);
    let (max_state_bytes, first_barrier_id) =
        (settings.get("max_state_bytes")?, settings.get("partial_restart")?);
    let state = settings.get::<PyBackedBytes>("restore")?;
    let state = state.map(|bytes| copying(py, bytes.len(), || InputState::from_bytes(&bytes)));
    let state = state.transpose().or_raise(py)?;
    Ok(move |builder| {
        let builder = mode.into_iter().fold(builder, InputBuilder::mode);
        let builder = timeout.into_iter().fold(builder, InputBuilder::alignment_timeout);
        let builder = aligned_first.into_iter().fold(builder, InputBuilder::aligned_first);
        let builder = debloat.into_iter().fold(builder, InputBuilder::debloat);
        let builder = consumers.into_iter().fold(builder, InputBuilder::consumers);
        let builder = max_state_bytes.into_iter().fold(builder, InputBuilder::max_state_bytes);
        let builder = first_barrier_id.into_iter().fold(builder, InputBuilder::partial_restart);
        state.into_iter().fold(builder, InputBuilder::restore)
    })
}

fn read<'py>(
    py: Python<'py>,
    input: &mut tidegate::Input,
    mut caller: Caller,
    max_records: usize,
) -> PyResult<Poll<Option<Object<'py>>>> {
    check_limit(py, max_records)?;
    caller.read(py, input, |item| match item {
        InputItem::Records(records) => take_run(py, records, max_records),
        InputItem::Event(event) => input_to_python(py, event),
    })
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Input {
    slot: Slot<tidegate::Input>,
    handle: GateHandle,
    _node: Py<Node>,
}

#[pymethods]
impl Input {
    #[new]
    fn new(py: Python<'_>, gate: &Gate, settings: Settings<'_>) -> PyResult<Self> {
        let configure = configure(py, &settings)?;
        gate.slot.lock(py)?.check_nothing_peeked(py)?;
        let taken = gate.slot.take(py, "belongs to an Input")?.gate;
        match configure(tidegate::Input::builder(taken)).try_open() {
            Ok(input) => Ok(Self {
                handle: input.handle(),
                slot: Slot::new("input", input),
                _node: gate.node.clone_ref(py),
            }),
            Err(refused) => {
                let error = refused.error().clone();
                gate.slot.put_back(Reader::new(refused.into_builder().into_gate()));
                Err(raise(py, &error))
            }
        }
    }

    /// Up to `max_records` records of one channel as `Records`, or an event. None at the end.
    #[pyo3(signature = (max_records=1024, timeout=None))]
    fn read_item<'py>(
        &self,
        py: Python<'py>,
        max_records: usize,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        read(py, &mut *self.slot.lock(py)?, Caller::thread(timeout), max_records).map(ready)
    }

    /// The merged watermark, once there is one.
    #[getter]
    fn watermark(&self, py: Python<'_>) -> PyResult<Option<i64>> {
        Ok(self.slot.lock(py)?.watermark())
    }

    /// While held, reads give no records, but unaligned checkpoints go on.
    fn hold_records(&self, py: Python<'_>, held: bool) -> PyResult<()> {
        self.slot.lock(py)?.hold_records(held);
        Ok(())
    }

    /// Gives no more of `channel` until it is resumed. Checkpoints go on.
    fn pause(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.pause(channel).or_raise(py)
    }

    /// Undoes `pause`.
    fn resume(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.resume(channel).or_raise(py)
    }

    /// Ends `channel` now. For checkpoints and watermarks it counts as finished, even if it had failed.
    fn cancel(&self, py: Python<'_>, channel: usize) -> PyResult<()> {
        self.slot.lock(py)?.cancel(channel).or_raise(py)
    }

    /// Cancels the channels that are still open.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.close(py)
    }

    fn _poll_item<'py>(&self, py: Python<'py>, max_records: usize) -> PyResult<Option<Object<'py>>> {
        poll_slot(py, &self.slot, |input, caller| read(py, input, caller, max_records))
    }

    fn _metrics(&self) -> String {
        to_json(&self.handle.metrics())
    }

    fn _wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.slot.wakeup_fd(py)
    }
}
