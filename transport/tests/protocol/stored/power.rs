//! What must be left of a stored partition after a power cut.

use fastrand::Rng;
use tidegate_transport::{ErrorKind, Position};

use super::consumer::Consumer;
use super::disk::Wreck;
use super::rig::Rig;
use super::script::Script;
use super::{DAMAGE, Seen, drain};

const BUDGET_BYTES: usize = 256 << 20;

/// Serves `wreck`. With `retains`, the writer may have freed segments that no checkpoint replaces.
pub fn check(rng: &mut Rng, wreck: Wreck, script: &Script, retains: bool, seen: &mut Seen) {
    let Wreck { segments, promises, has_freed, .. } = wreck;
    let has_promised = has_freed || !promises.durable_items.is_empty();
    let mut rig = match (!segments.is_empty()).then(|| Rig::serving(BUDGET_BYTES, segments, true)) {
        Some(Ok(rig)) => rig,
        Some(Err(error)) => {
            return assert!(!has_promised && error.kind() == ErrorKind::InvalidState, "{error}");
        }
        None => return assert!(!has_promised, "every segment is lost"),
    };
    let subpartitions = rng.choose_multiple(0..script.items.len(), 4);

    if has_freed && !retains {
        let mut can_restart = |id| {
            subpartitions.iter().all(|&subpartition| {
                let start = Position::after_barrier(id);
                let mut consumer = Consumer::new(rig.open(subpartition, start), subpartition, start);
                rig.settle();
                consumer.read(script, 0);
                consumer.next.is_some()
            })
        };
        assert!(promises.checkpoints.iter().rev().any(|&id| can_restart(id)), "no checkpoint is left");
        *seen.entry("a restart after a power cut").or_default() += 1;
    }

    for subpartition in subpartitions {
        let consumer =
            Consumer::new(rig.open(subpartition, Position::OLDEST), subpartition, Position::OLDEST);
        let next = drain(&mut rig, vec![consumer], script, &DAMAGE.to_vec(), seen).remove(0);
        let Some(&durable) = promises.durable_items.get(subpartition) else { continue };
        let is_finished = durable == script.items[subpartition].len();
        // What is kept may start inside a record that was never completed.
        let reached = next.map_or(has_freed && !is_finished, |next| next >= durable);
        assert!(reached, "{next:?} of {durable} durable items");
        let outcome =
            if is_finished { "a finished log after a power cut" } else { "a synced log after a power cut" };
        *seen.entry(outcome).or_default() += 1;
    }
}
