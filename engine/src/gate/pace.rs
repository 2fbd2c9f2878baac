//! Decides whether a task that finds its gate empty yields to its executor, or sleeps. The time is
//! an argument.
//!
//! A sleeping task costs its producer a system call. A reader that is faster than its writer would
//! sleep after every buffer, and slow the writer down. So while runs come in quick succession the
//! task yields instead, for as long as a blocking read would spin. Other tasks run meanwhile.

use std::time::Instant;

use tidegate_shm::SPIN;

#[derive(Default)]
pub(super) struct Pace {
    /// When the gate last became empty.
    emptied_at: Option<Instant>,
    /// The runs that it has given since.
    runs: u32,
    /// Whether the runs before `emptied_at` were less than a spin apart, on average.
    is_quick: bool,
}

impl Pace {
    #[inline]
    pub(super) fn count_run(&mut self) {
        self.runs = self.runs.wrapping_add(1);
    }

    /// The gate is empty. Whether the next run is likely to come before a sleep would pay.
    pub(super) fn expects_run(&mut self, now: Instant) -> bool {
        let runs = std::mem::take(&mut self.runs);
        if runs > 0 {
            self.is_quick = self.emptied_at.replace(now).is_some_and(|before| now - before < SPIN * runs);
        }
        self.is_quick && self.emptied_at.is_some_and(|emptied_at| now - emptied_at < SPIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_yields_only_between_quick_runs_and_only_for_a_spin() {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        let mut empty_after = |runs, time| {
            (0..runs).for_each(|_| pace.count_run());
            now += time;
            pace.expects_run(now)
        };
        assert!(!empty_after(0, SPIN / 5) && !empty_after(1, SPIN / 5));
        assert!(empty_after(1, SPIN / 5));
        assert!(empty_after(0, SPIN / 2));
        assert!(!empty_after(0, SPIN / 2));
        assert!(!empty_after(1, SPIN));
        // The runs that piled up during a sleep show that the stream is quick again.
        assert!(empty_after(4, 3 * SPIN));
    }
}
