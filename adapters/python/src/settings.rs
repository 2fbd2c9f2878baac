//! Arguments and keywords, as the builders take them.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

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

/// A constructor's keywords. One that is `None` keeps the builder's default.
#[derive(FromPyObject)]
#[pyo3(transparent)]
pub(crate) struct Settings<'py>(Bound<'py, PyDict>);

impl<'py> Settings<'py> {
    pub(crate) fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let (py, value) = (self.0.py(), self.0.as_any().get_item(name)?);
        if value.is_none() {
            return Ok(None);
        }
        value.extract().map(Some).map_err(|error: T::Error| {
            let error: PyErr = error.into();
            let message = format!("{name}: {}", error.value(py));
            if error.is_instance_of::<PyTypeError>(py) {
                PyTypeError::new_err(message)
            } else {
                invalid(py, message)
            }
        })
    }

    /// The one of `choices` that the keyword names.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> PyResult<Option<T>> {
        let Some(given) = self.get::<String>(name)? else { return Ok(None) };
        let found = choices.iter().find(|(word, _)| *word == given).map(|(_, choice)| Some(*choice));
        found.ok_or_else(|| {
            let words = Vec::from_iter(choices.iter().map(|(word, _)| word));
            invalid(self.0.py(), format_args!("{name} must be one of {words:?}, not {given:?}"))
        })
    }
}

/// Calls each of the builder's methods with the keyword of the same name, if that was given. A keyword
/// has a type, or a list of words and what they stand for.
macro_rules! apply {
    ($settings:ident, $builder:ident; $($name:ident: $form:tt),+ $(,)?) => {$(
        if let Some(value) = apply!(@value $settings, stringify!($name), $form) {
            $builder = $builder.$name(value);
        }
    )+};
    (@value $settings:ident, $name:expr, [$($choice:expr),+]) => { $settings.choice($name, &[$($choice),+])? };
    (@value $settings:ident, $name:expr, Duration) => {
        $settings.get::<$crate::settings::Seconds>($name)?.map(|seconds| seconds.0)
    };
    (@value $settings:ident, $name:expr, $type:ty) => { $settings.get::<$type>($name)? };
}
pub(crate) use apply;
