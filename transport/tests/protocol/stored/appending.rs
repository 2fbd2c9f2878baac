//! Writers that append to what a power cut or a kill has left, one after another.

use std::sync::Arc;

use fastrand::Rng;
use tidegate_shm::{EventRoom, PoolConfig, Target};
use tidegate_transport::record::tag;
use tidegate_transport::store::{
    AppendPoint, BATCH_TIME, DiskLimits, Log, LogHeader, StoreCommand, append_to_log, replace_log,
};
use tidegate_transport::{Compression, ErrorKind, Position, Result};

use super::consumer::Consumer;
use super::disk::{Disk, MemoryFiles, Segments, Wreck};
use super::rig::{NAME, Rig};
use super::script::{Item, Script};
use super::slow_store::SlowStore;
use super::{Seen, drain, draw_start, power};
use crate::parts::{SMALL, event};
use crate::seeds::one_in;

const BUDGET_BYTES: usize = 256 << 20;
const GONE: &str = "the oldest one kept is";

/// The settings of each writer.
pub struct Restarts {
    pub header: LogHeader,
    pub pool: PoolConfig,
    pub limits: DiskLimits,
}

/// A position that a consumer has been at.
struct Saved {
    subpartition: usize,
    position: Position,
    is_taken_back: bool,
}

/// The number of items before a position that a gate has reported.
fn items_before(position: Position) -> usize {
    position.to_string().split(['+', '@']).take(2).map(|count| count.parse::<usize>().unwrap()).sum()
}

fn after_power_cut(wreck: Wreck) -> Disk {
    let mut disk = Disk::holding(wreck.segments);
    (disk.promises, disk.least_kept_bytes) = (wreck.promises, wreck.has_freed.then_some(0));
    disk
}

impl Restarts {
    fn open(&self, rng: &mut Rng, disk: Disk, barrier: Option<u64>) -> (MemoryFiles, Result<Log>) {
        let (list, header) = (disk.list(), LogHeader { id: rng.u64(..), ..self.header.clone() });
        let (files, limits) =
            (MemoryFiles(Arc::new(disk.into())), DiskLimits { max_bytes: None, ..self.limits });
        (files.clone(), append_to_log(header, Box::new(files), list, limits, barrier))
    }

    /// `script` is what the first writer wrote, and `positions` are where its consumers have been.
    pub fn run(
        &self,
        rng: &mut Rng,
        wreck: Wreck,
        script: &Script,
        positions: &[(usize, Position)],
        seen: &mut Seen,
    ) {
        let save = |(subpartition, position)| Saved { subpartition, position, is_taken_back: false };
        let mut saved = Vec::from_iter(positions.iter().copied().map(save));
        let (mut disk, mut items) = (after_power_cut(wreck), script.items.clone());
        for round in 1..=rng.usize(1..=4) {
            let barrier = rng
                .choice(Vec::from_iter(items[0].iter().filter_map(Item::barrier_id)))
                .filter(|_| rng.bool());
            let Some((files, log)) = self.restart(rng, disk, &items, barrier) else { return };
            *seen
                .entry(if barrier.is_some() { "an append after a barrier" } else { "an append" })
                .or_default() += 1;

            let points = AppendPoint::all(&log);
            for (subpartition, (items, point)) in items.iter_mut().zip(&points).enumerate() {
                let (kept, mut disk) = (items_before(point.position), files.0.lock().unwrap());
                match barrier {
                    Some(id) => assert!(
                        items[..kept].last() == Some(&Item::barrier(id))
                            || !items.contains(&Item::barrier(id))
                    ),
                    // The end is the only item that is always taken back.
                    None => {
                        let promised =
                            disk.promises.durable_items.get(subpartition).map_or(0, |items| *items);
                        assert!(kept >= promised.min(items.len() - 1), "{kept} of {promised} durable items");
                    }
                }
                items.truncate(kept);
                assert_eq!(point.barrier, items.iter().rev().find_map(Item::barrier_id));
                disk.promises.durable_items.resize(points.len(), 0);
                disk.promises.durable_items[subpartition] = kept;
            }
            for saved in &mut saved {
                saved.is_taken_back |= items_before(saved.position) > items[saved.subpartition].len();
            }

            // Ids are used again, as they are by a job that has gone back to a checkpoint.
            let barriers = points.iter().filter_map(|point| point.barrier).max().unwrap_or(0);
            let (count, size_bits) = (rng.usize(..60), rng.u32(6..=17));
            let mut script = Script::after(rng, items, barriers, self.header.alignment, count, size_bits);
            let (mut rig, mut writer, _partition) = Rig::writing_to(BUDGET_BYTES, log, self.pool, &files);
            files.0.lock().unwrap().restart_power(rng.fork());
            let subpartition = rng.usize(..points.len());
            let start = points[subpartition].position;
            let mut live = Consumer::new(rig.open(subpartition, start), subpartition, start);
            let mut killed = None;
            while !script.is_written() {
                match rng.usize(..8) {
                    0 => writer.flush(),
                    1 => _ = rig.step_store() | rig.step_control(),
                    2 => _ = rig.step_disk(),
                    3 if one_in(rng, 4) => rig.pass(BATCH_TIME),
                    4 => {
                        live.read(&script, 5);
                        live.promise(&files);
                        saved.extend(live.position().filter(|_| one_in(rng, 4)).map(save));
                    }
                    5 if one_in(rng, 40) => killed = Some(files.0.lock().unwrap().clone()),
                    _ => _ = script.step(&mut writer, self.header.alignment) || rig.settle(),
                }
            }
            rig.settle();
            // The first file may also be lost with the power, if its writer never synced it.
            let has_start = files.0.lock().unwrap().segments.contains_key(&0);
            let excuses = Vec::from_iter((!has_start).then_some(GONE));
            drain(&mut rig, vec![live], &script, &excuses, seen);
            check_positions(rng, &mut rig, &script, &saved, &excuses, seen);

            let mut last = files.0.lock().unwrap().clone();
            let wreck = last.wreck.take().filter(|_| round % 3 > 0).unwrap_or_else(|| last.cut_power(rng));
            power::check(rng, wreck.clone(), &script, true, seen);
            (disk, items) = (killed.unwrap_or_else(|| after_power_cut(wreck)), script.items);
            (disk.power, disk.wreck, disk.now_ms) = (None, None, last.now_ms);
        }
    }

    /// Opens the log for a new writer, who may be the second to try. `None` if that is rightly refused.
    fn restart(
        &self,
        rng: &mut Rng,
        mut disk: Disk,
        items: &[Vec<Item>],
        barrier: Option<u64>,
    ) -> Option<(MemoryFiles, Log)> {
        if one_in(rng, 3) {
            let mut first = disk.clone();
            first.restart_power(rng.fork());
            let (files, _) = self.open(rng, first, barrier);
            disk = files.0.lock().unwrap().wreck.take().map_or(disk, after_power_cut);
        }
        let (before, promised, has_freed) =
            (disk.segments.clone(), disk.promises.durable_items.clone(), !disk.segments.contains_key(&0));
        let (files, error) = match self.open(rng, disk, barrier) {
            (files, Ok(log)) => return Some((files, log)),
            (files, Err(error)) => (files, error),
        };
        assert!(files.0.lock().unwrap().segments == before, "a refusal has changed the files");
        let is_durable = |id| {
            let has_it = |(items, count): (&Vec<Item>, &usize)| items[..*count].contains(&Item::barrier(id));
            promised.len() == items.len() && items.iter().zip(&promised).all(has_it)
        };
        match error.kind() {
            ErrorKind::NoSuchPosition => assert!(has_freed || !is_durable(barrier.unwrap()), "{error}"),
            // The first writer does not sync its first file before it goes on.
            kind => assert!(kind == ErrorKind::InvalidState && promised.is_empty(), "{error}"),
        }
        None
    }
}

/// A saved position gives exactly the rest, unless a writer has taken it back. Then it gives nothing.
fn check_positions(
    rng: &mut Rng,
    rig: &mut Rig,
    script: &Script,
    saved: &[Saved],
    excuses: &super::Excuses,
    seen: &mut Seen,
) {
    // What the first writer left may be lost as a whole, and then the next one has started a new log.
    let lost = "an earlier one of this name";
    for &Saved { subpartition, position, is_taken_back } in rng.choose_multiple(saved, 4) {
        let consumer = Consumer::new(rig.open(subpartition, position), subpartition, position);
        let mut excuses = excuses.clone();
        excuses.extend(is_taken_back.then_some("has taken back"));
        excuses.extend((is_taken_back || items_before(position) == 0).then_some(lost));
        let reached = drain(rig, vec![consumer], script, &excuses, seen).remove(0);
        assert!(!is_taken_back || reached.is_none(), "{position} was taken back");
        let outcome =
            if is_taken_back { "a position that was taken back" } else { "a position from before an append" };
        *seen.entry(outcome).or_default() += 1;
    }
    let subpartition = rng.usize(..script.items.len());
    let start = draw_start(rng, script, subpartition, &[]);
    // A crash may have left a barrier in only some of the subpartitions.
    let has_barrier = |id: &str| script.items[subpartition].contains(&Item::barrier(id.parse().unwrap()));
    if start.to_string().strip_prefix("barrier:").is_none_or(has_barrier) {
        let consumer = Consumer::new(rig.open(subpartition, start), subpartition, start);
        drain(rig, vec![consumer], script, excuses, seen);
    }
}

fn small_header(id: u64) -> LogHeader {
    let (PoolConfig { subpartitions, alignment, .. }, compression) = (SMALL, Compression::None);
    LogHeader { id, name: NAME.into(), subpartitions, alignment, compression, checks_sums: true }
}

/// A log whose first writer has ended subpartition 0, and whose last has gone on there with two events. The one
/// between them has died while it began.
fn reopened_log() -> Segments {
    let mut store = SlowStore::new(DiskLimits::default());
    store.writer.write_event(Target::Subpartition(0), event(tag::END, &[], EventRoom::Last)).unwrap();
    store.write_records(2);
    store.rig.settle();
    let restarts = Restarts { header: small_header(1), pool: SMALL, limits: DiskLimits::default() };
    let append = |segments| restarts.open(&mut Rng::with_seed(0), Disk::holding(segments), None);

    // The second writer's segment has its marks, and not all of its preface.
    let (files, _) = append(store.files.0.lock().unwrap().segments.clone());
    let mut segments = files.0.lock().unwrap().segments.clone();
    segments.get_mut(&2).unwrap().pop();

    let (files, log) = append(segments);
    let (mut rig, mut writer, _partition) = Rig::writing_to(BUDGET_BYTES, log.unwrap(), SMALL, &files);
    for body in [b"more", b"last"] {
        writer.write_event(Target::Subpartition(0), event(tag::USER, body, EventRoom::Reserved)).unwrap();
    }
    rig.settle();
    rig.pass(BATCH_TIME);
    rig.settle();
    files.0.lock().unwrap().segments.clone()
}

/// What a consumer of subpartition 0 gets first, if anything.
fn first_tag(segments: Segments, start: Position) -> Option<u8> {
    let mut rig = Rig::serving(BUDGET_BYTES, segments, true).ok()?;
    let mut reader = rig.open(0, start);
    rig.settle();
    reader.apply_update();
    Some(reader.advance().ok()??.tag)
}

#[test]
fn an_ending_is_taken_back_though_a_writer_has_died_while_it_began() {
    assert_eq!(first_tag(reopened_log(), Position::START), Some(tag::USER));
}

#[test]
fn a_power_cut_while_a_log_is_deleted_or_replaced_brings_no_ending_back() {
    let (log, mut wrecks) = (reopened_log(), 0);
    for seed in 0..60 {
        let mut rig = Rig::serving(BUDGET_BYTES, log.clone(), true).unwrap();
        rig.files.0.lock().unwrap().restart_power(Rng::with_seed(seed));
        if seed % 2 == 0 {
            rig.pump.entry().post(StoreCommand::Close { delete: true, reply: std::sync::mpsc::channel().0 });
            rig.step_store();
        } else {
            let older = rig.files.0.lock().unwrap().list();
            replace_log(small_header(2), Box::new(rig.files.clone()), &older, DiskLimits::default()).unwrap();
        }
        let left = rig.files.0.lock().unwrap().wreck.take().unwrap().segments;
        if !left.is_empty() {
            wrecks += 1;
            assert_ne!(first_tag(left, Position::OLDEST), Some(tag::END), "seed {seed}");
        }
    }
    assert!(wrecks > 0);
}

#[test]
fn no_damaged_byte_of_the_last_writers_segment_undoes_its_cut() {
    let log = reopened_log();
    for at in 0..log[&2].len() {
        let mut damaged = log.clone();
        damaged.get_mut(&2).unwrap()[at] ^= 1;
        assert_ne!(first_tag(damaged.clone(), Position::START), Some(tag::END), "byte {at}");
        // A position of the first writer's that lies beyond the cut.
        assert_eq!(first_tag(damaged, "0+1@0000000000000002".parse().unwrap()), None, "byte {at}");
    }
}
