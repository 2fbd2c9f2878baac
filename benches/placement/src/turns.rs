//! Decides whose turn it is, so that every side of a comparison gets runs in each placement.

use std::time::{Duration, Instant};

use crate::Placement::{self, Far, Mixed, Near};

/// With fewer runs of a side than this, a placement gives no median worth having.
const FEWEST_RUNS: usize = 3;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// The runs of some sides, each filed under its placement.
pub struct Turns<T> {
    runs: Vec<Vec<(Placement, T)>>,
    /// How many neighbouring sides are compared with each other.
    group: usize,
    wanted: usize,
    patience: Duration,
    /// Set once every side has its runs, whatever their placement.
    deadline: Option<Instant>,
    /// The side that is running, and the placement before it began.
    current: Option<(usize, Placement)>,
    probe: fn() -> Placement,
}

impl<T: Clone> Turns<T> {
    /// Every side gets `wanted` runs. After that, the turns go on for up to `patience`, until it has
    /// that many in each placement.
    pub fn new(sides: usize, wanted: usize, patience: Duration) -> Self {
        let runs = vec![Vec::new(); sides];
        Self { runs, group: sides, wanted, patience, deadline: None, current: None, probe: Placement::probe }
    }

    /// For several comparisons at once, each of `group` sides, which must divide their number. The
    /// groups keep their order, and the first turn moves within each.
    pub fn in_groups_of(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// The side to run now, or `None` at the end. It may block until the CPUs move.
    pub fn begin(&mut self) -> Option<usize> {
        loop {
            let now = (self.probe)();
            let lacking = if self.fewest(Mixed) < self.wanted {
                Mixed
            } else {
                let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + self.patience);
                if Instant::now() >= deadline || self.fewest(Near).min(self.fewest(Far)) >= self.wanted {
                    return None;
                }
                now
            };
            if self.fewest(lacking) < self.wanted {
                // In each group, a round starts one side later than the last.
                let (round, group) = (self.fewest(lacking), self.group);
                let mut order =
                    (0..self.runs.len()).map(|turn| turn / group * group + (turn + round) % group);
                let side = order.find(|&side| self.of(side, lacking).count() == round)?;
                self.current = Some((side, now));
                return Some(side);
            }
            std::thread::sleep(PROBE_INTERVAL);
        }
    }

    /// Files the result of the run that [`Turns::begin`] asked for.
    pub fn end(&mut self, result: T) {
        let (side, before) = self.current.take().expect("a turn has begun");
        self.runs[side].push((before.and((self.probe)()), result));
    }

    /// For each placement with enough runs, equally many of every side. If neither has enough, all
    /// count as mixed.
    pub fn results(&self) -> Vec<(Placement, Vec<Vec<T>>)> {
        let mut placements = vec![Near, Far];
        placements.retain(|&placement| self.fewest(placement) >= FEWEST_RUNS.min(self.wanted));
        if placements.is_empty() {
            placements.push(Mixed);
        }
        let counted = |placement| {
            let count = self.fewest(placement);
            let of_side = |side| self.of(side, placement).take(count).cloned().collect();
            (placement, (0..self.runs.len()).map(of_side).collect())
        };
        placements.into_iter().map(counted).collect()
    }

    /// `Mixed` takes every run.
    fn of(&self, side: usize, placement: Placement) -> impl Iterator<Item = &T> {
        self.runs[side].iter().filter(move |run| placement == Mixed || run.0 == placement).map(|run| &run.1)
    }

    fn fewest(&self, placement: Placement) -> usize {
        (0..self.runs.len()).map(|side| self.of(side, placement).count()).min().unwrap_or(self.wanted)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    thread_local!(static PROBES: RefCell<Vec<Placement>> = RefCell::default());

    /// Two sides want three runs each. A run's result is its turn, and every turn takes two probes.
    fn play(probes: &[(Placement, usize)], patience: Duration) -> Vec<(Placement, Vec<Vec<usize>>)> {
        PROBES.set(probes.iter().rev().flat_map(|&(placement, count)| vec![placement; count]).collect());
        let probe = || PROBES.with_borrow_mut(Vec::pop).expect("the turns did not end");
        let (mut turns, mut turn) = (Turns { probe, ..Turns::new(2, 3, patience) }, 0);
        while turns.begin().is_some() {
            turns.end(turn);
            turn += 1;
        }
        turns.results()
    }

    #[test]
    fn without_patience_a_steady_machine_gives_one_placement() {
        assert_eq!(play(&[(Far, 13)], Duration::ZERO), [(Far, vec![vec![0, 3, 4], vec![1, 2, 5]])]);
    }

    #[test]
    fn with_patience_the_turns_wait_for_the_other_placement() {
        let results = play(&[(Near, 14), (Mixed, 1), (Far, 13)], Duration::from_secs(60));
        let (near, far) = (vec![vec![0, 3, 4], vec![1, 2, 5]], vec![vec![6, 9, 10], vec![7, 8, 11]]);
        assert_eq!(results, [(Near, near), (Far, far)]);
    }

    #[test]
    fn every_side_of_every_group_gets_to_go_first() {
        let mut turns = Turns { probe: || Near, ..Turns::new(6, 3, Duration::ZERO).in_groups_of(3) };
        let order: Vec<_> = std::iter::from_fn(|| turns.begin().inspect(|_| turns.end(()))).collect();
        assert_eq!(order, [[0, 1, 2, 3, 4, 5], [1, 2, 0, 4, 5, 3], [2, 0, 1, 5, 3, 4]].concat());
    }

    #[test]
    fn a_run_during_a_move_counts_for_neither_placement() {
        assert_eq!(play(&[(Near, 11), (Far, 2)], Duration::ZERO)[0].0, Mixed);
    }
}
