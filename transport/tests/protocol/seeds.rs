//! Running a test once for each seed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use fastrand::Rng;

const VARIABLE: &str = "TIDEGATE_SEEDS";
/// Only a hang takes this long. It is counted in single seconds, so that a process that was
/// stopped for a while does not blame its seed.
const SEED_DEADLINE_SECONDS: u32 = 180;

/// Runs `test` on the seeds `0..count`, or on those that `TIDEGATE_SEEDS` names, as `N` or `FROM..TO`.
/// True if that was at least `count` seeds.
pub fn for_each(count: u64, mut test: impl FnMut(Rng)) -> bool {
    let seeds = std::env::var(VARIABLE).map_or(0..count, |text| {
        let number = |text: &str| text.parse::<u64>().expect("TIDEGATE_SEEDS is N or FROM..TO");
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
    });
    let (progress, started) = mpsc::channel();
    std::thread::spawn(move || {
        let (mut seed, mut seconds) = (0, 0);
        loop {
            match started.recv_timeout(Duration::from_secs(1)) {
                Ok(next) => (seed, seconds) = (next, 0),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) if seconds < SEED_DEADLINE_SECONDS => seconds += 1,
                Err(RecvTimeoutError::Timeout) => {
                    // Not `eprintln`, which the harness would capture and lose.
                    let message = format!("a seed hangs: {VARIABLE}={seed}\n");
                    let _ = std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes());
                    std::process::abort();
                }
            }
        }
    });
    for seed in seeds.clone() {
        progress.send(seed).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| test(Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "a seed failed: replay it with {VARIABLE}={seed}");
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
