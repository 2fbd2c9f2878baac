//! Partitions on disk.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use tidegate::StoredPartition;
use tidegate_binding::to_json;

use crate::borrowed::Text;
use crate::code::{Code, create, free, guard, required};
use crate::node::Node;
use crate::text::give_text;

/// A stored partition that a node serves. Any number of threads may use it at once.
pub struct Stored(StoredPartition);

/// The stored partition that `node` writes or serves under `name`, or TIDEGATE_PARTITION_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_stored(
    node: Option<&Node>,
    name: Text,
    stored: Option<&mut MaybeUninit<Option<Box<Stored>>>>,
) -> Code {
    create(stored, || {
        let name = name.get("name")?;
        let missing =
            || Code::TidegatePartitionNotFound.because(format_args!("the node stores no {name:?}"), None);
        required(node, "node")?.node.stored(name).map(Stored).ok_or_else(missing)
    })
}

/// Blocks until all that the writer had flushed is durable.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_sync(stored: Option<&Stored>) -> Code {
    guard(|| Ok(required(stored, "stored")?.0.sync()?))
}

/// Frees the files that checkpoint `id` does not need. Call it once that is complete.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_free_before_checkpoint(stored: Option<&Stored>, id: u64) -> Code {
    guard(|| Ok(required(stored, "stored")?.0.free_before_checkpoint(id)?))
}

/// Stops serving it, and leaves its files. A writer or a consumer that has not ended fails.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_close(stored: Option<&Stored>) -> Code {
    guard(|| Ok(required(stored, "stored")?.0.close()?))
}

/// As tidegate_stored_close, and removes its files.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_delete(stored: Option<&Stored>) -> Code {
    guard(|| Ok(required(stored, "stored")?.0.delete()?))
}

/// A snapshot, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_metrics(
    stored: Option<&Stored>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> Code {
    give_text(json, || Ok(to_json(&required(stored, "stored")?.0.metrics())))
}

/// Frees the handle. The node goes on serving the partition.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_stored_free(stored: Option<Box<Stored>>) {
    free(stored);
}
