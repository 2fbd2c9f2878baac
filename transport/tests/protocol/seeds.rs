//! Running a test once for each seed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use tidegate_testkit::{Deadline, HANG, chosen_seeds};

/// Runs `test` on the seeds `0..count`, or on those that `TIDEGATE_SEEDS` names, as `N` or `FROM..TO`.
/// True if that was at least `count` seeds.
pub fn for_each(count: u64, mut test: impl FnMut(Rng)) -> bool {
    let seeds = chosen_seeds().unwrap_or(0..count);
    for seed in seeds.clone() {
        let _deadline = Deadline::new(format_args!("TIDEGATE_SEEDS={seed}"), HANG);
        let outcome = catch_unwind(AssertUnwindSafe(|| test(Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "a seed failed: replay it with TIDEGATE_SEEDS={seed}");
    }
    seeds.count() as u64 >= count
}

/// A size of up to `bits` bits, with each magnitude as likely as the next.
pub fn size(rng: &mut Rng, bits: u32) -> usize {
    let bits = rng.u32(..=bits);
    rng.usize(..1 << bits)
}

pub fn one_in(rng: &mut Rng, odds: usize) -> bool {
    rng.usize(..odds) == 0
}
