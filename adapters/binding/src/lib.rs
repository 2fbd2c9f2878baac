//! What the Python package and the C interface share, so that each of them only converts values.

mod fork;
mod pages;
pub mod settings;
mod source;
pub mod state;
mod task_events;
mod warnings;

use std::any::Any;
use std::fmt::Display;

use tidegate::{Error, ErrorKind, KeyGroups};
use tidegate_transport::ErrorExt;

pub use fork::copied_on_fork;
pub use source::{Notice, Polled, Source, Step};
pub use task_events::{NodeQueues, TaskEvents};

fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message.to_string())
}

/// The error for a panic that was caught on its way to another language.
#[cold]
pub fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Error::new(ErrorKind::Panicked, format!("a call panicked: {}", text.unwrap_or("")))
}

/// A snapshot of metrics as JSON. A duration is an object of `secs` and `nanos`.
pub fn to_json(metrics: &impl serde::Serialize) -> String {
    serde_json::to_string(metrics).expect("metrics are plain data")
}

/// The key groups of `consumers`: so many `groups`, or the default number.
pub fn key_groups(consumers: usize, groups: Option<usize>) -> tidegate::Result<KeyGroups> {
    groups.map_or_else(|| KeyGroups::new(consumers), |groups| KeyGroups::with_groups(consumers, groups))
}
