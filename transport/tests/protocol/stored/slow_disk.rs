//! What a store does while its writer is faster than its disk.

use std::sync::mpsc;
use std::task::Poll;

use tidegate_shm::{EventRoom, RawEvent, Target};
use tidegate_transport::record::tag;
use tidegate_transport::store::{BATCH_TIME, DiskLimits, StoreCommand, UNSYNCED_SEGMENTS};
use tidegate_transport::{ErrorKind, Position};

use super::script::Item;
use super::slow_store::{RECORD_BYTES, SlowStore};

#[test]
fn segments_are_freed_one_sync_apart_once_every_subpartition_has_its_barrier_on_the_disk() {
    let mut store = SlowStore::new(DiskLimits::default());
    store.write_records(3);
    store.write_barrier(0, 1);
    store.rig.settle();
    assert_eq!(store.free_before(1).try_recv().unwrap().unwrap_err().kind(), ErrorKind::NoSuchPosition);

    store.write_barrier(1, 1);
    let answer = store.free_before(1);
    // The barrier's own sync began before the request, so it frees nothing.
    store.rig.step_disk();
    store.run();
    for oldest in 0..3 {
        assert!(store.segments() == Vec::from_iter(oldest..=3) && answer.try_recv().is_err());
        store.rig.step_disk();
        store.run();
    }
    assert!(store.segments() == [3] && answer.try_recv().unwrap().is_ok());
}

#[test]
fn a_store_that_is_far_ahead_of_its_disk_sleeps_until_a_sync_ends() {
    let mut store = SlowStore::new(DiskLimits::default());
    store.write_records(UNSYNCED_SEGMENTS as usize + 5);
    assert_eq!(store.segments().len() as u64, UNSYNCED_SEGMENTS);
    store.rig.settle();
    assert!(store.segments().len() as u64 > UNSYNCED_SEGMENTS);
}

#[test]
fn a_writer_at_its_quota_waits_for_the_segments_that_are_about_to_be_freed() {
    let [keep_bytes, max_bytes] = [2, 4].map(|records| Some((records * RECORD_BYTES) as u64));
    let mut store = SlowStore::new(DiskLimits { keep_bytes, max_bytes, ..DiskLimits::default() });
    store.write_records(4);
    assert_eq!(store.segments()[0], 0);
    store.rig.settle();
    store.partition.check_running().unwrap();
    assert_eq!(store.segments(), [2, 3]);
}

/// The writer would otherwise wait for a store that sleeps, with no error.
#[test]
fn the_quota_is_still_reported_after_a_full_disk_has_refused_a_new_segment() {
    let limits =
        DiskLimits { max_bytes: Some(6_000), keep_for: Some(BATCH_TIME * 1000), ..DiskLimits::default() };
    let mut store = SlowStore::new(limits);
    for record in [&b"short"[..], &[7; 8_000]] {
        assert!(store.write(0, record));
        store.run();
        store.rig.settle();
    }
    assert!(store.rig.pump.entry().check_quota().is_err());
    store.files.0.lock().unwrap().room_bytes = Some(0);
    // The segment is now due to be closed for its age.
    store.rig.pass(BATCH_TIME * 300);
    store.rig.settle();
    assert!(store.rig.pump.entry().check_quota().is_err());
}

#[test]
fn a_subpartition_that_fills_every_batch_does_not_keep_another_out_of_the_files() {
    let mut store = SlowStore::new(DiskLimits::default());
    assert!(store.write(1, b"the other one"));
    for _ in 0..10 {
        while store.write(0, &[7; 60_000]) {}
        store.rig.step_store();
    }
    let bytes = Vec::from_iter(store.files.0.lock().unwrap().segments.values().flatten().copied());
    assert!(bytes.windows(13).any(|window| window == b"the other one"));
}

#[test]
fn a_flushed_record_is_synced_within_a_second() {
    let mut store = SlowStore::new(DiskLimits::default());
    for record in [b"the first", b"the later"] {
        assert!(store.write(0, record));
        store.rig.settle();
        for _ in 0..10 {
            store.rig.pass(BATCH_TIME);
            store.rig.settle();
        }
        for seed in 0..20 {
            let wreck = store.files.0.lock().unwrap().cut_power(&mut fastrand::Rng::with_seed(seed));
            assert!(
                wreck.segments.get(&0).is_some_and(|bytes| bytes.windows(9).any(|bytes| bytes == record))
            );
        }
    }
    assert_eq!(store.rig.pump.deadline(), None);
}

#[test]
fn a_barrier_travels_at_once_and_its_news_and_the_end_wait_for_the_disk() {
    let mut store = SlowStore::new(DiskLimits::default());
    let mut reader = store.rig.open(0, Position::START);
    store.rig.settle();
    let Item::Event { tag, value, body } = Item::barrier(1) else { unreachable!() };
    for (tag, value, body) in [(tag, value, &body[..]), (tag::END, 0, &[])] {
        let event = RawEvent { tag, value, body, room: EventRoom::Reserved };
        store.writer.write_event(Target::Subpartition(0), event).unwrap();
        while store.rig.step_store() | store.rig.step_control() {}
    }
    reader.apply_update();
    let mut next_tag = || reader.advance().unwrap().map(|chunk| (chunk.tag, reader.handle().is_durable(1)));
    assert_eq!([next_tag(), next_tag()], [Some((tag::BARRIER, Poll::Pending)), None]);
    // No time passes.
    store.rig.settle();
    assert_eq!(next_tag(), Some((tag::END, Poll::Ready(true))));
}

#[test]
fn freeing_waits_for_its_barrier_also_when_no_file_goes() {
    let mut store = SlowStore::new(DiskLimits::default());
    let Item::Event { tag, value, body } = Item::barrier(1) else { unreachable!() };
    store
        .writer
        .write_event(Target::All, RawEvent { tag, value, body: &body, room: EventRoom::Reserved })
        .unwrap();
    let (reply, answer) = mpsc::channel();
    store.rig.pump.entry().post(StoreCommand::FreeBefore(1, reply));
    while store.rig.step_store() {}
    assert!(answer.try_recv().is_err());
    store.rig.settle();
    answer.try_recv().unwrap().unwrap();
}

#[test]
fn freeing_waits_for_its_barrier_also_when_retention_takes_the_files_first() {
    let mut store = SlowStore::new(DiskLimits { keep_bytes: Some(1), ..DiskLimits::default() });
    store.write_records(1);
    store.rig.settle();
    // It begins a segment, and so a sync that the barrier comes too late for.
    assert!(store.write(0, b"short"));
    store.run();
    (0..2).for_each(|subpartition| store.write_barrier(subpartition, 1));
    let answer = store.free_before(1);
    assert_eq!(store.segments(), [0, 1]);
    store.rig.step_disk();
    store.run();
    assert_eq!(store.segments(), [1]);
    assert!(answer.try_recv().is_err());
    store.rig.settle();
    answer.try_recv().unwrap().unwrap();
}
