//! The calls behind `_state.py`.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tidegate::{InFlightRecord, Place};
use tidegate_binding::state;

use crate::error::{OrRaise, guarded};

/// A channel, or else an output and its subpartition.
type PlaceFields = (Option<usize>, Option<usize>, Option<usize>);

fn slices(states: &[PyBackedBytes]) -> Vec<&[u8]> {
    states.iter().map(|state| &state[..]).collect()
}

#[pyfunction]
pub(crate) fn describe(py: Python<'_>, state: &[u8]) -> PyResult<String> {
    guarded(py, || state::describe(state).or_raise(py))
}

#[pyfunction]
pub(crate) fn rescale(
    py: Python<'_>,
    states: Vec<PyBackedBytes>,
    consumers: usize,
) -> PyResult<Vec<Vec<u8>>> {
    guarded(py, || py.detach(|| state::rescale(&slices(&states), consumers)).or_raise(py))
}

fn owners(route: &Bound<'_, PyAny>, record: &InFlightRecord<'_>) -> PyResult<Vec<(usize, Place)>> {
    let place: PlaceFields = match record.place {
        Place::Channel(channel) => (Some(channel), None, None),
        Place::Output { output, subpartition } => (None, Some(output), subpartition),
    };
    let owners = route.call1((record.bytes, record.state, place, record.timestamp, record.is_user_event))?;
    let owner = |(consumer, (channel, output, subpartition)): (usize, PlaceFields)| {
        (
            consumer,
            channel.map_or(Place::Output { output: output.unwrap_or(0), subpartition }, Place::Channel),
        )
    };
    Ok(owners.extract::<Vec<_>>()?.into_iter().map(owner).collect())
}

#[pyfunction]
pub(crate) fn redistribute(
    states: Vec<PyBackedBytes>,
    consumers: usize,
    key_groups: Option<usize>,
    route: &Bound<'_, PyAny>,
) -> PyResult<Vec<Vec<u8>>> {
    let (py, mut failure) = (route.py(), None);
    guarded(py, || {
        let dealt = state::redistribute(&slices(&states), consumers, key_groups, |record| {
            let owners =
                failure.is_none().then(|| owners(route, record).map_err(|error| failure = Some(error)));
            owners.and_then(Result::ok).unwrap_or_default()
        });
        failure.map_or_else(|| dealt.or_raise(py), Err)
    })
}
