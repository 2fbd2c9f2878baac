//! Arguments and keywords, as the builders take them.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use tidegate_binding::settings::{Channel, Setting};

use crate::error::invalid;

/// A time in seconds. One too long for a `Duration` is endless.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = value.extract()?;
        if seconds.is_nan() || seconds < 0.0 {
            return Err(invalid(value.py(), format_args!("a time must be 0 or more seconds, not {seconds}")));
        }
        Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
    }
}

/// A constructor's keywords, as `_settings.py` writes them.
#[derive(FromPyObject)]
#[pyo3(transparent)]
pub(crate) struct Settings(Vec<(PyBackedStr, PyBackedBytes)>);

impl Settings {
    pub(crate) fn get(&self) -> Vec<Setting<'_>> {
        self.0.iter().map(|(name, value)| Setting { name, value }).collect()
    }
}

/// An address, a partition, a subpartition and a position.
#[derive(FromPyObject)]
pub(crate) struct ChannelTuple(Option<String>, String, usize, Option<String>);

impl ChannelTuple {
    pub(crate) fn get(&self) -> Channel<'_> {
        Channel {
            address: self.0.as_deref(),
            partition: &self.1,
            subpartition: self.2,
            position: self.3.as_deref(),
        }
    }
}
