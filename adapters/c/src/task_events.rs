//! What a partition's consumers send back.

use std::mem::MaybeUninit;
use std::task::Poll;
use std::time::Duration;

use crate::code::{Code, create, free, invalid, required, timeout};
use crate::partition::Partition;
use crate::reader::Kept;

/// The task events of a partition. Any number of threads may use it at once.
pub struct TaskEvents(tidegate_binding::TaskEvents);

/// The task events of a partition with the option task_events. Up to 1,024 wait to be read.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_partition_task_events(
    partition: Option<&Partition>,
    events: Option<&mut MaybeUninit<Option<Box<TaskEvents>>>>,
) -> Code {
    create(events, || {
        let events = required(partition, "partition")?.task_events.clone().map(TaskEvents);
        events.ok_or_else(|| invalid("the partition was opened without task_events=true"))
    })
}

/// Reads the next one, and the subpartition whose consumer sent it. It gives TIDEGATE_LIMIT once where some were
/// dropped, and TIDEGATE_END once the node has shut down, or the partition and its finish are freed
/// and its consumers have left.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_task_events_read(
    events: Option<&TaskEvents>,
    timeout_ns: i64,
    subpartition: Option<&mut MaybeUninit<usize>>,
    payload: Option<&mut MaybeUninit<Option<Box<Kept>>>>,
) -> Code {
    create(payload, || {
        let (events, subpartition) =
            (required(events, "events")?, required(subpartition, "subpartition")?.write(0));
        match events.0.next_within(timeout(timeout_ns).unwrap_or(Duration::MAX), None)? {
            Poll::Pending => Err(Code::TidegateTimedOut.because("no task event came in time", None)),
            Poll::Ready(None) => Err(Code::TidegateEnd.because("the partition is gone", None)),
            Poll::Ready(Some((from, payload))) => {
                *subpartition = from;
                Ok(Kept(payload.into()))
            }
        }
    })
}

/// Frees it.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_task_events_free(events: Option<Box<TaskEvents>>) {
    free(events);
}
