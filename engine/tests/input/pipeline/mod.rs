//! Three stages of processes under backpressure, killed and restored from unaligned checkpoints.
//!
//! ```text
//! source 0 ─┬─► relay 0 ─┐       Each stage checks every record against the one it expects
//!           ╳            ├─► sink   next, and that expectation is its whole snapshot.
//! source 1 ─┴─► relay 1 ─┘       Half of the channels are shared memory, and half TCP.
//! ```
//!
//! `TIDEGATE_RESTORE_ROUNDS` sets how often it is restored.

mod stages;

use std::path::Path;
use std::time::Duration;

use tidegate_testkit::{deadline_after, this_test};

use crate::worker::{self, Worker};

const SOURCES: usize = 2;
const RELAYS: usize = 2;

fn rounds() -> usize {
    std::env::var("TIDEGATE_RESTORE_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap())
}

/// The sources, then the relays, then the sink.
struct Pipeline(Vec<Worker>);

impl Pipeline {
    fn start(folder: &Path, checkpoint: u64) -> Self {
        let (folder, checkpoint) = (folder.to_str().unwrap(), checkpoint.to_string());
        let mut workers = Vec::new();
        let mut upstream = String::new();
        for (stage, count) in [("source", SOURCES), ("relay", RELAYS), ("sink", 1)] {
            let spawn = |index: usize| {
                let role = [stage, &index.to_string(), folder, &checkpoint, &upstream];
                Worker::spawn(this_test("stage"), &role).unwrap()
            };
            let mut stage: Vec<_> = (0..count).map(spawn).collect();
            let addresses: Vec<_> = stage.iter_mut().map(|worker| expect(worker, "at")).collect();
            upstream = addresses.join(" ");
            workers.extend(stage);
        }
        Self(workers)
    }

    fn order_sources(&mut self, order: &str) {
        self.0[..SOURCES].iter_mut().for_each(|source| source.order(order).unwrap());
    }

    /// Every process's next report, which must be this word and a number.
    fn expect_all(&mut self, word: &str) -> Vec<u64> {
        self.0.iter_mut().map(|worker| expect(worker, word).parse().unwrap()).collect()
    }

    /// Kills one process, and the others a moment later. Says whether all had reported `stored`.
    fn crash(mut self, random: &mut fastrand::Rng) -> bool {
        random.shuffle(&mut self.0);
        self.0[0].kill();
        pause(random);
        self.0.iter_mut().for_each(Worker::kill);
        let mut stored = 0;
        for worker in &mut self.0 {
            while let Some(report) = worker.next_report() {
                assert!(!report.starts_with("wrong"), "{report}");
                stored += usize::from(report.starts_with("stored"));
            }
        }
        stored == self.0.len()
    }
}

fn expect(worker: &mut Worker, word: &str) -> String {
    let report = worker.next_report().unwrap_or_else(|| panic!("a stage died before `{word}`"));
    let rest = report.strip_prefix(word).unwrap_or_else(|| panic!("{report}, not `{word}`"));
    rest.trim().to_owned()
}

/// Picks the random moment. Nothing depends on how long it is.
fn pause(random: &mut fastrand::Rng) {
    std::thread::sleep(Duration::from_micros(random.u64(..8000)));
}

#[test]
fn nothing_is_lost_repeated_or_reordered_across_kills() {
    if let Some(role) = worker::role() {
        return stages::run(&role);
    }
    let rounds = rounds();
    let _deadline = deadline_after(Duration::from_secs(180 + 3 * rounds as u64));
    let folder = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::new();
    // Ids are never reused, so the files of an unfinished checkpoint are never read.
    let (mut complete, mut ids) = (0, 1..);
    let mut replayed = 0;
    for _ in 0..rounds {
        let mut pipeline = Pipeline::start(folder.path(), complete);
        replayed += pipeline.expect_all("restored").iter().sum::<u64>();
        for id in ids.by_ref().take(random.usize(..4)) {
            pause(&mut random);
            pipeline.order_sources(&id.to_string());
            assert!(pipeline.expect_all("stored").iter().all(|&stored| stored == id));
            complete = id;
        }
        let id = ids.next().unwrap();
        pipeline.order_sources(&id.to_string());
        pause(&mut random);
        if pipeline.crash(&mut random) {
            complete = id;
        }
    }

    let mut pipeline = Pipeline::start(folder.path(), complete);
    replayed += pipeline.expect_all("restored").iter().sum::<u64>();
    pipeline.order_sources("finish");
    let totals = pipeline.expect_all("total");
    let written: u64 = totals[..SOURCES].iter().sum();
    assert_eq!(totals[SOURCES..][..RELAYS].iter().sum::<u64>(), written);
    assert_eq!(totals[SOURCES + RELAYS], written);
    assert!(replayed > 0, "no checkpoint caught a record in flight");
    println!("{rounds} kills, {written} records, {replayed} replayed from checkpoints");
}
