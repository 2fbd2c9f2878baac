//! The data in flight follows the consumer. The controller's own tests check the exact sizes.

use std::time::Duration;

use tidegate::Event;

use crate::common::Pair;
use crate::rig::{RECORD_BYTES, Rig, on_all_transports_at_once};

const POOL_BYTES: usize = 1 << 20;
/// Long, so that a consumer at full speed earns a large backlog on a busy machine too.
const TARGET: Duration = Duration::from_secs(1);

/// Reads everything, and says how much the producer can then write unread.
fn refill_bytes(rig: &mut Rig) -> usize {
    rig.read_all();
    rig.step(0).unwrap();
    rig.flood(0) * RECORD_BYTES
}

fn grow_shrink_and_grow(pair: &Pair) {
    let mut rig =
        Rig::with(pair, 1, |partition| partition.pool_bytes(POOL_BYTES), |input| input.debloat(TARGET));
    rig.emit(0, Event::User("connected".into()));
    rig.event();
    while refill_bytes(&mut rig) < POOL_BYTES / 4 {}

    // The consumer slows to a record every 100 ms. A busy machine only makes it slower.
    rig.read_until(|rig| rig.written[0] - rig.read[0] <= 1);
    for _ in 0..40 {
        rig.try_write(0);
        std::thread::sleep(Duration::from_millis(100));
        rig.step(1).unwrap();
    }
    rig.flood(0);
    let backlog_bytes = (rig.written[0] - rig.read[0]) as usize * RECORD_BYTES;
    assert!(backlog_bytes < POOL_BYTES / 4, "{backlog_bytes}");

    while refill_bytes(&mut rig) < POOL_BYTES / 4 {}
}

#[test]
fn the_backlog_grows_and_shrinks_with_the_consumer() {
    on_all_transports_at_once(grow_shrink_and_grow);
}
