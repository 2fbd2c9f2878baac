//! `tidegate._native`: the calls that must be fast, or that need Rust.
//!
//! The package's public classes, in `python/tidegate`, derive from these. They add the keywords, the
//! context managers and asyncio. No thread of a node ever runs Python or takes the GIL.
#![deny(unsafe_code)]

mod arrow;
mod buffer;
mod capsule;
mod error;
mod event;
mod finish;
mod gate;
mod keys;
mod node;
mod partition;
mod pending;
mod pointers;
mod reader;
mod reading;
mod schema;
mod settings;
mod slot;
mod state;
mod stored;
mod stream;
mod task_events;
mod wait;
mod writer;

use pyo3::prelude::*;

// Borrowed buffers and the slots rely on the GIL.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrow::ArrowBatch>()?;
    module.add_class::<arrow::ArrowSource>()?;
    module.add_class::<finish::Finish>()?;
    module.add_class::<stream::ArrowStream>()?;
    module.add_class::<gate::Gate>()?;
    module.add_class::<keys::KeyGroups>()?;
    module.add_class::<reader::Input>()?;
    module.add_class::<reader::Reader>()?;
    module.add_class::<reader::Stage>()?;
    module.add_class::<task_events::TaskEvents>()?;
    module.add_function(wrap_pyfunction!(arrow::split_by_key, module)?)?;
    module.add_function(wrap_pyfunction!(state::describe, module)?)?;
    module.add_function(wrap_pyfunction!(state::redistribute, module)?)?;
    module.add_function(wrap_pyfunction!(state::rescale, module)?)?;
    module.add_class::<node::Certificates>()?;
    module.add_class::<node::Node>()?;
    module.add_class::<partition::Partition>()?;
    module.add_class::<stored::StoredPartition>()?;
    module.add_class::<pending::PendingWrite>()
}
