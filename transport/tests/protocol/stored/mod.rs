//! A seeded simulation of a stored partition. A seed chooses the records, the limits and the faults, and
//! then each step: who runs, where consumers start, when they stall or leave, what is freed, and when
//! the power is cut. Later writers then append to what is left.

mod appending;
mod consumer;
pub mod disk;
mod holds;
mod power;
mod reads;
pub mod rig;
pub mod script;
mod slow_disk;
mod slow_store;

use std::collections::BTreeMap;
use std::sync::mpsc;

use fastrand::Rng;
use tidegate_shm::{PoolConfig, UNIT_BYTES};
use tidegate_transport::store::{BATCH_TIME, DiskLimits, LogHeader, StoreCommand};
use tidegate_transport::{Compression, ErrorKind, Position};

use crate::seeds::{self, one_in};
use consumer::Consumer;
use disk::{MemoryFiles, Segments};
use rig::{NAME, Rig};
use script::Script;

/// How often each outcome came about, so that a run that no longer reaches one fails.
type Seen = BTreeMap<&'static str, usize>;

/// What may end a consumer early in one run, by the words of its error.
type Excuses = Vec<&'static str>;

/// What a consumer is told of files that are not as their writer would have left them.
const DAMAGE: [&str; 3] = ["its writer stopped first", "is damaged", "is missing"];

fn draw_start(rng: &mut Rng, script: &Script, subpartition: usize, saved: &[(usize, Position)]) -> Position {
    let records =
        script.items[subpartition].iter().filter(|item| matches!(item, script::Item::Record(_))).count();
    let own = Vec::from_iter(saved.iter().filter(|(of, _)| *of == subpartition));
    match rng.usize(..8) {
        6 => Position::LATEST,
        7 if !script.times.is_empty() => script.times[rng.usize(..script.times.len())].0,
        0 => Position::OLDEST,
        1 => Position::after_records(rng.u64(..=records as u64)),
        2 if script.barriers > 0 => Position::after_barrier(rng.u64(1..=script.barriers)),
        3 | 4 if !own.is_empty() => own[rng.usize(..own.len())].1,
        _ => Position::START,
    }
}

/// Reads every consumer to its end, and checks how each ended. Returns how far each has come.
fn drain(
    rig: &mut Rig,
    mut consumers: Vec<Consumer>,
    script: &Script,
    excuses: &Excuses,
    seen: &mut Seen,
) -> Vec<Option<usize>> {
    let mut reached = Vec::new();
    while !consumers.is_empty() {
        let mut moved =
            consumers.iter_mut().filter_map(|each| each.read(script, 1000).then_some(())).count() > 0;
        // A gate lets go of a channel that has ended, as this does.
        for ended in consumers.extract_if(.., |each| each.outcome.is_some()) {
            reached.push(ended.next);
            *seen.entry("a fall from the pool").or_default() += ended.falls;
            *seen.entry("a move to the pool").or_default() += ended.rejoins;
            rig.settle();
            ended.promise(&rig.files);
            assert!(!ended.awaits_news(), "a barrier's news never comes");
            let excuse = |error: String| {
                excuses.iter().find(|words| error.contains(**words)).unwrap_or_else(|| panic!("{error}"))
            };
            *seen
                .entry(ended.outcome.unwrap().err().map_or("finished", |error| excuse(error)))
                .or_default() += 1;
            moved = true;
        }
        assert!(rig.settle() || moved, "a consumer waits for ever");
    }
    rig.settle();
    let report = rig.pump.entry().report();
    *seen.entry("bytes from files").or_default() += report.file_read_bytes as usize;
    *seen.entry("bytes from memory").or_default() += report.memory_read_bytes as usize;
    reached
}

/// Writes a script beside consumers. Returns what the disk then holds, and the positions that were saved.
fn write(
    rng: &mut Rng,
    budget_bytes: usize,
    excuses: &mut Excuses,
    seen: &mut Seen,
) -> (Script, Segments, Vec<(usize, Position)>) {
    let subpartitions = if one_in(rng, 8) { rng.usize(70..150) } else { rng.usize(1..=4) };
    let (alignment, compression) =
        (4 << rng.usize(..5), if one_in(rng, 3) { Compression::Lz4 } else { Compression::None });
    let (count, size_bits) = (rng.usize(..300), rng.u32(6..=19));
    let mut script = Script::new(rng, subpartitions, alignment, count, size_bits);
    let limits = DiskLimits {
        max_bytes: one_in(rng, 10).then(|| 8192 + seeds::size(rng, 21) as u64),
        keep_bytes: one_in(rng, 4).then(|| seeds::size(rng, 20) as u64),
        keep_for: one_in(rng, 6).then(|| BATCH_TIME * rng.u32(..8)),
        segment_bytes: rng.bool().then(|| seeds::size(rng, 18) as u64),
    };
    let pool = PoolConfig {
        subpartitions,
        subscribers: if budget_bytes > 2 << 20 { 64 } else { 0 },
        is_shared: false,
        slots: 32,
        reserved_slots: 4,
        buffer_bytes: UNIT_BYTES << rng.usize(..6),
        buffers: 8,
        max_claim_bytes: 1 << 20,
        backlog_bytes: 256 << rng.usize(6..=10),
        overdraft_bytes: 0,
        alignment,
        huge_pages: false,
    };
    let header = LogHeader {
        id: rng.u64(..),
        name: NAME.into(),
        subpartitions,
        alignment,
        compression,
        checks_sums: true,
    };
    let (files, frees) = (MemoryFiles::default(), one_in(rng, 3));
    let (mut rig, mut writer, partition) = Rig::writing(budget_bytes, header.clone(), pool, &files, limits);
    let retains = limits.keep_bytes.is_some() || limits.keep_for.is_some();
    let room_bytes = one_in(rng, 6).then(|| seeds::size(rng, 21));
    let (disk, good_syncs) = (|| files.0.lock().unwrap(), one_in(rng, 8).then(|| seeds::size(rng, 5)));
    disk().room_bytes = room_bytes;
    disk().good_syncs = good_syncs;
    disk().power = Some(rng.fork());
    excuses.extend(good_syncs.map(|_| "os error 5"));
    excuses.extend((frees || retains).then_some("the oldest one kept is"));
    excuses.extend(
        limits.max_bytes.map(|_| "disk quota").into_iter().chain(room_bytes.map(|_| "No space left")),
    );
    excuses.extend((budget_bytes < 64 << 20).then_some("memory_budget_bytes"));

    let (mut consumers, mut saved) = (Vec::<Consumer>::new(), Vec::new());
    // The answer to a sync that is under way, and how many items it covers.
    let mut syncing = None;
    let laziness = [1, 1, 4, 30].map(|odds| rng.usize(1..=odds));
    while !script.is_written() && partition.check_running().is_ok() {
        let (subpartition, chosen) = (rng.usize(..subpartitions), rng.usize(..consumers.len().max(1)));
        match rng.usize(..18) {
            0..=3 if !script.step(&mut writer, alignment) => {
                // The writer waits for the store alone, whatever the consumers do.
                rig.settle();
                let is_at_quota = rig.pump.entry().check_quota().is_err();
                assert!(
                    script.step(&mut writer, alignment) || partition.check_running().is_err() || is_at_quota
                );
                if is_at_quota && one_in(rng, 20) {
                    break;
                }
            }
            4 | 5 => writer.flush(),
            6 | 7 if one_in(rng, laziness[2]) => _ = rig.step_store(),
            8 => _ = rig.step_control(),
            9 if one_in(rng, 4) => {
                rig.pass(BATCH_TIME);
                script.note_time(disk().now_ms);
            }
            10 if consumers.len() < 12 && one_in(rng, 3) => {
                let start = draw_start(rng, &script, subpartition, &saved);
                consumers.push(Consumer::new(rig.open(subpartition, start), subpartition, start));
            }
            11..=13 if !consumers.is_empty() && one_in(rng, laziness[chosen % 4]) => {
                consumers[chosen].read(&script, rng.usize(1..20));
                consumers[chosen].promise(&files);
            }
            14 if !consumers.is_empty() && one_in(rng, 8) => {
                saved.extend(consumers.swap_remove(chosen).position())
            }
            15 if frees && one_in(rng, 4) => {
                let id = rng.u64(1..=script.barriers.max(1));
                disk().promises.checkpoints.insert(id);
                rig.pump.entry().post(StoreCommand::FreeBefore(id, mpsc::channel().0));
            }
            16 if one_in(rng, laziness[3]) => _ = rig.step_disk(),
            17 if syncing.is_none() && one_in(rng, 8) => {
                writer.flush();
                let (reply, answer) = mpsc::channel();
                rig.pump.entry().post(StoreCommand::Sync(reply));
                syncing = Some((answer, script.written_items.clone()));
            }
            _ => {}
        }
        if let Some(Ok(outcome)) = syncing.as_ref().map(|(answer, _)| answer.try_recv())
            && let (Some((_, items)), Ok(())) = (syncing.take(), outcome)
        {
            items
                .into_iter()
                .enumerate()
                .for_each(|(subpartition, items)| disk().promise(subpartition, items));
        }
    }
    rig.pump.entry().post(StoreCommand::WriterEnded);
    drain(&mut rig, consumers, &script, excuses, seen);
    assert!(syncing.is_none_or(|(answer, _)| answer.try_recv().is_ok()), "a sync is never answered");
    match partition.check_running() {
        Ok(()) => {
            assert!(partition.subpartitions.iter().all(|status| status.ending.is_finished()));
            disk().promises.durable_items = script.items.iter().map(Vec::len).collect();
        }
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::Limit | ErrorKind::Os), "{error}");
            excuses.push("its writer stopped first");
        }
    }
    let segments = disk().segments.clone();
    assert!(segments.values().map(Vec::len).sum::<usize>() as u64 <= limits.max_bytes.unwrap_or(u64::MAX));
    let kept_bytes = disk().least_kept_bytes;
    let freed_age_ms = disk().least_freed_age_ms;
    match (limits.keep_bytes.zip(kept_bytes), limits.keep_for.zip(freed_age_ms)) {
        _ if frees => {}
        (Some((keep_bytes, kept_bytes)), None) => {
            assert!(kept_bytes as u64 >= keep_bytes, "only {kept_bytes} bytes were durable");
        }
        (None, Some((age, age_ms))) => {
            assert!(age_ms >= age.as_millis() as u64, "a segment was freed after {age_ms} ms");
            *seen.entry("a segment past its age").or_default() += 1;
        }
        _ => {}
    }
    let earlier = disk().wreck.take();
    let last = disk().cut_power(rng);
    let restarts = appending::Restarts { header, pool, limits };
    restarts.run(rng, earlier.clone().unwrap_or(last.clone()), &script, &saved, seen);
    for wreck in earlier.into_iter().chain([last]) {
        power::check(rng, wreck, &script, retains, seen);
    }

    let node = rig.node.clone();
    assert_eq!(rig.pump.entry().report().consumers, 0);
    let (reply, answer) = mpsc::channel();
    rig.pump.entry().post(StoreCommand::Close { delete: true, reply });
    rig.step_store();
    answer.try_recv().unwrap().unwrap();
    assert!(disk().cut_power(rng).segments.is_empty(), "a deleted segment is back");
    drop((rig, writer, partition));
    assert_eq!(node.lender.used_bytes(), 0);
    (script, segments, saved)
}

/// Changes a byte, shortens a file, or takes one away.
fn damage(rng: &mut Rng, segments: &mut Segments) {
    let number = *segments.keys().nth(rng.usize(..segments.len())).unwrap();
    let is_first = segments.keys().next() == Some(&number);
    let bytes = segments.get_mut(&number).unwrap();
    let at = rng.usize(..bytes.len().max(1));
    match (rng.usize(..4), bytes.get_mut(at)) {
        (0, _) if !is_first => _ = segments.remove(&number),
        (2.., Some(byte)) => *byte ^= 1 << rng.u8(..8),
        _ => bytes.truncate(at),
    }
}

fn run(mut rng: Rng, seen: &mut Seen) {
    let (rng, mut excuses) = (&mut rng, Excuses::new());
    let budget_bytes = [2 << 20, 8 << 20, 256 << 20][rng.usize(..3)];
    let (script, mut segments, saved) = write(rng, budget_bytes, &mut excuses, seen);
    let is_damaged = rng.bool();
    if is_damaged {
        damage(rng, &mut segments);
        excuses.extend(DAMAGE);
    }
    let mut rig = match Rig::serving(budget_bytes, segments, true) {
        Ok(rig) => rig,
        Err(error) => return assert!(is_damaged && error.kind() == ErrorKind::InvalidState, "{error}"),
    };
    let open = |_| {
        let subpartition = rng.usize(..script.items.len());
        let start = draw_start(rng, &script, subpartition, &saved);
        Consumer::new(rig.open(subpartition, start), subpartition, start)
    };
    let consumers = Vec::from_iter((0..6).map(open));
    drain(&mut rig, consumers, &script, &excuses, seen);
}

#[test]
fn every_consumer_gets_exactly_the_rest_from_its_start_or_the_cause() {
    let mut seen = Seen::new();
    if seeds::for_each(300, |rng| run(rng, &mut seen)) {
        let outcomes = [
            "finished",
            "the oldest one kept is",
            "disk quota",
            "No space left",
            "its writer stopped first",
            "is damaged",
            "os error 5",
            "a restart after a power cut",
            "a synced log after a power cut",
            "a finished log after a power cut",
            "a segment past its age",
            "an append",
            "an append after a barrier",
            "a position from before an append",
            "a position that was taken back",
            "bytes from files",
            "bytes from memory",
            "a fall from the pool",
            "a move to the pool",
        ];
        assert!(outcomes.iter().all(|outcome| seen.get(outcome) > Some(&0)), "{seen:?}");
    }
}
