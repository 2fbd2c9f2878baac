//! The released futures and iterators are `Send`. Rustdoc does not show the auto traits of such
//! unnamed types, so `.ci/release-api` cannot check them, and the compiler does it here.

use tidegate::{Event, Gate, Partition, Records};

fn send(_: impl Send) {}

const _: fn(&mut Partition, &mut Gate, Records<'_>) = |partition, gate, records| {
    send(partition.write_async(0, b""));
    send(partition.broadcast_async(b""));
    send(partition.reserve_async(0, 0));
    send(partition.emit_async(&Event::Idle));
    send(partition.room_async(0));
    send(gate.next_async());
    send(records.timestamped());
};
