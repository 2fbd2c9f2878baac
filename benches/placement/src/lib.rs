//! Whether two CPUs share a cache right now.
//!
//! A hypervisor moves virtual CPUs between cores that share an L3 cache and cores that do not, for
//! seconds at a time. That changes a shared-memory figure severalfold, so figures are only compared
//! within one placement.

mod probe;
mod turns;

use std::fmt;

pub use probe::cpu_of_rank;
pub use turns::Turns;

/// Where the first two CPUs of this process lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    /// They share an L3 cache.
    Near,
    /// They do not.
    Far,
    /// They moved, or the probe could not tell.
    Mixed,
}

impl Placement {
    /// Probes again, and returns the placement of the time since `self` was probed.
    pub fn lap(&mut self) -> Self {
        let before = std::mem::replace(self, Self::probe());
        before.and(*self)
    }

    /// The placement of a run between two probes.
    fn and(self, after: Self) -> Self {
        if self == after { self } else { Self::Mixed }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Near => "near",
            Self::Far => "far",
            Self::Mixed => "mixed",
        })
    }
}
