//! loom models of every hand-off between threads, on the real code. `.ci/loom` runs them, and
//! `.ci/loom-plants` shows that they fail when an ordering is weakened.
//!
//! A lost wake-up shows as a deadlock. Joining a thread orders everything, so a model that checks
//! after a join looks only where it was told to look.
//!
//! A model has two to four preemptions, unless `LOOM_MAX_PREEMPTIONS` says otherwise. The queue, the eventfd and
//! `membarrier` have substitutes in `sync.rs` and `cpu.rs`, and a loom cell stands for each record's bytes.
//!
//! Some orderings have no plant, and rest on their comments:
//!
//! - The bitmap's summary word, a reader's private pin bits, a subpartition's `armed` flag and the doorbell's epoch.
//!   Each only orders a later read-modify-write, queue push or lock, which loom always runs on the newest value.
//! - A ring's `wanted` word. The fences beside it already give the reader either its signal or the flush.
//! - The totals for metrics, which guard no memory.
#![cfg(loom)]

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};
use loom::thread::spawn;
use tidegate_shm::{
    Doorbell, FlushMode, MEMBARRIER, Membarrier, Pin, PoolConfig, Reader, ReadySet, SharedWriter, Signal,
    Stall, Target, Writer,
};

/// Half a buffer.
const RECORD_BYTES: usize = 32;

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(body);
}

/// loom cannot see mapped memory, so each record's place in the pool has a cell that stands for it.
#[derive(Clone, Default)]
struct Shadow(Arc<std::sync::Mutex<HashMap<usize, UnsafeCell<()>>>>);

impl Shadow {
    fn write(&self, bytes: &mut [u8], value: u8) {
        self.0.lock().unwrap().entry(bytes.as_ptr().addr()).or_default().with_mut(|_| bytes.fill(value));
    }

    fn read(&self, bytes: &[u8]) -> Vec<u8> {
        let cells = self.0.lock().unwrap();
        bytes.chunks(RECORD_BYTES).map(|record| cells[&record.as_ptr().addr()].with(|_| record[0])).collect()
    }
}

fn config(subpartitions: usize, buffers: usize, backlog_bytes: usize) -> PoolConfig {
    PoolConfig {
        subpartitions,
        subscribers: 0,
        is_shared: false,
        slots: 4,
        reserved_slots: 2,
        buffer_bytes: 2 * RECORD_BYTES,
        buffers,
        max_claim_bytes: 64,
        backlog_bytes,
        overdraft_bytes: 0,
        alignment: 4,
        huge_pages: false,
    }
}

/// A writer with one floating buffer, whose subpartitions are full with one sealed slot.
struct Producer {
    writer: Writer,
    shadow: Shadow,
}

impl Producer {
    fn new(subpartitions: usize, mode: FlushMode) -> Self {
        Self::with_buffers(subpartitions, 1, mode)
    }

    fn with_buffers(subpartitions: usize, buffers: usize, mode: FlushMode) -> Self {
        Self::with_backlog(subpartitions, buffers, 1, mode)
    }

    fn with_backlog(subpartitions: usize, buffers: usize, backlog_bytes: usize, mode: FlushMode) -> Self {
        let config = config(subpartitions, buffers, backlog_bytes);
        Self { writer: Writer::create(config, mode).unwrap(), shadow: Shadow::default() }
    }

    fn shared(&self) -> Arc<SharedWriter> {
        self.writer.shared().clone()
    }

    fn consumer(&self, subpartition: usize) -> Consumer {
        let ready = ready_set(1);
        let reader = self.shared().lend(subpartition, signal(&ready, 0)).unwrap().read(());
        Consumer { reader, ready, shadow: self.shadow.clone(), seen: Vec::new() }
    }

    fn try_write(&mut self, subpartition: usize, value: u8) -> Result<(), Stall> {
        self.try_write_to(Target::Subpartition(subpartition), value)
    }

    fn try_write_to(&mut self, target: Target, value: u8) -> Result<(), Stall> {
        let mut claim = self.writer.claim(target, RECORD_BYTES)?;
        self.shadow.write(claim.bytes(), value);
        claim.commit();
        Ok(())
    }

    fn write_sealed(&mut self, subpartition: usize, value: u8) {
        self.try_write(subpartition, value).unwrap();
        self.writer.seal_all();
    }

    fn used_bytes(&mut self, subpartitions: usize) -> u64 {
        self.writer.seal_all();
        (0..subpartitions).for_each(|subpartition| _ = self.writer.has_reader(subpartition));
        self.shared().used_bytes()
    }
}

struct Consumer {
    reader: Reader,
    ready: Arc<ReadySet>,
    shadow: Shadow,
    seen: Vec<u8>,
}

impl Consumer {
    /// Reads what is flushed, and releases nothing.
    fn look(&mut self) {
        self.reader.scan_event().unwrap();
        while self.reader.advance_holding().unwrap().is_some() {
            self.seen.extend(self.shadow.read(self.reader.bytes()));
        }
    }

    fn pin(&mut self) -> Pin {
        self.look();
        self.reader.pin().unwrap()
    }

    /// Reads and releases as a gate does, asleep whenever there is nothing.
    fn read_until(&mut self, records: usize) {
        loop {
            self.look();
            self.reader.release();
            if self.seen.len() == records {
                return;
            }
            if self.reader.want_signal() {
                sleep_until(self.ready.doorbell(), || !collect(&self.ready).is_empty());
            }
        }
    }
}

fn ready_set(capacity: usize) -> Arc<ReadySet> {
    Arc::new(ReadySet::new(capacity).unwrap())
}

fn signal(set: &Arc<ReadySet>, entry: usize) -> Signal {
    Signal::new(set, entry).unwrap()
}

fn collect(set: &ReadySet) -> Vec<usize> {
    let mut entries = Vec::new();
    set.collect(|entry| entries.push(entry));
    entries
}

fn sleep_until(doorbell: &Doorbell, mut done: impl FnMut() -> bool) {
    loop {
        doorbell.prepare(None);
        if done() {
            return doorbell.cancel();
        }
        doorbell.wait(None);
    }
}

/// A parked thread or task.
#[derive(Default)]
struct Alarm {
    woken_and_closed: Mutex<(bool, bool)>,
    changed: Condvar,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.woken_and_closed.lock().unwrap().0 = true;
        self.changed.notify_one();
    }
}

impl Alarm {
    fn close(&self) {
        self.woken_and_closed.lock().unwrap().1 = true;
        self.changed.notify_one();
    }

    /// False if it was closed without being woken.
    fn wait(&self) -> bool {
        let mut state = self.woken_and_closed.lock().unwrap();
        while *state == (false, false) {
            state = self.changed.wait(state).unwrap();
        }
        std::mem::take(&mut state.0)
    }
}

mod ring {
    use super::*;

    #[test]
    fn a_flush_publishes_the_bytes_and_their_slot() {
        model(3, || {
            let mut producer = Producer::new(1, FlushMode::EveryCommit);
            let mut consumer = producer.consumer(0);
            let writing = spawn(move || {
                producer.try_write(0, 1).unwrap();
                producer.write_sealed(0, 2);
            });
            consumer.look();
            consumer.look();
            writing.join().unwrap();
            consumer.look();
            assert_eq!(consumer.seen, [1, 2]);
        });
    }

    #[test]
    fn a_buffer_is_reused_only_after_its_release() {
        model(3, || {
            let mut producer = Producer::new(1, FlushMode::Manual);
            let mut consumer = producer.consumer(0);
            producer.write_sealed(0, 1);
            let writing = spawn(move || (producer.try_write(0, 2), producer));
            consumer.read_until(1);
            assert_eq!(consumer.seen, [1]);
            assert!(matches!(writing.join().unwrap().0, Ok(()) | Err(Stall::Full(0))));
        });
    }

    #[test]
    fn a_reader_that_asks_for_a_signal_gets_it_or_sees_the_flush() {
        model(4, || {
            let mut producer = Producer::new(1, FlushMode::Manual);
            let (shared, ready) = (producer.shared(), ready_set(1));
            producer.try_write(0, 1).unwrap();
            let flushing = spawn(move || producer.writer.flush());
            let reader = shared.lend(0, signal(&ready, 0)).unwrap().read(());
            let waits = reader.want_signal();
            flushing.join().unwrap();
            assert!(!waits || collect(&ready) == [0]);
        });
    }

    #[test]
    fn each_flush_wakes_a_sleeping_reader() {
        model(2, || {
            let mut producer = Producer::new(1, FlushMode::EveryCommit);
            let mut consumer = producer.consumer(0);
            let writing = spawn(move || [1, 2].map(|value| producer.try_write(0, value).unwrap()));
            consumer.read_until(2);
            writing.join().unwrap();
            assert_eq!(consumer.seen, [1, 2]);
        });
    }

    /// As a gate does: it sleeps without asking for a signal, and looks at the ring itself.
    #[test]
    fn each_flush_wakes_a_reader_that_polls_the_ring() {
        for starts_with_a_signal in [false, true] {
            model(2, move || {
                let mut producer = Producer::new(1, FlushMode::EveryCommit);
                let mut consumer = producer.consumer(0);
                let writing = spawn(move || [1, 2].map(|value| producer.try_write(0, value).unwrap()));
                if starts_with_a_signal {
                    consumer.reader.want_signal();
                }
                while consumer.seen != [1, 2] {
                    sleep_until(consumer.ready.doorbell(), || !consumer.reader.want_wake_up());
                    consumer.look();
                }
                writing.join().unwrap();
            });
        }
    }

    #[test]
    fn a_release_wakes_a_sleeping_writer() {
        model(3, || {
            let mut producer = Producer::new(1, FlushMode::Manual);
            let mut consumer = producer.consumer(0);
            producer.write_sealed(0, 1);
            let writing =
                spawn(move || sleep_until(producer.shared().doorbell(), || producer.try_write(0, 2).is_ok()));
            consumer.look();
            consumer.reader.release();
            writing.join().unwrap();
            assert_eq!(consumer.seen, [1]);
        });
    }
}

mod timer {
    use super::*;

    /// A producer whose subpartition 0 is armed, and will be disarmed by the next pass.
    fn about_to_disarm(subpartitions: usize, timer: Waker) -> Producer {
        let mut producer = Producer::new(subpartitions, FlushMode::Timer(timer));
        producer.try_write(0, 1).unwrap();
        producer.shared().flush_armed();
        producer
    }

    /// One more record, on `subpartition`, and the writer never calls again.
    fn silent_writer(host: Membarrier, subpartition: usize, expected: &'static [u8]) {
        MEMBARRIER.set(host);
        model(3, move || {
            let alarm = Arc::new(Alarm::default());
            let mut producer = about_to_disarm(2, alarm.clone().into());
            assert!(alarm.wait());
            let (shared, parked, mut consumer) =
                (producer.shared(), alarm.clone(), producer.consumer(subpartition));
            let timer = spawn(move || {
                while shared.is_scheduled() || parked.wait() {
                    shared.is_scheduled().then(|| shared.flush_armed());
                }
            });
            producer.try_write(subpartition, 2).unwrap();
            alarm.close();
            timer.join().unwrap();
            consumer.look();
            assert_eq!(consumer.seen, expected);
            assert!(!producer.shared().is_scheduled(), "the timer ticks on when idle");
        });
    }

    #[test]
    fn a_commit_that_races_the_disarming_is_flushed() {
        silent_writer(Membarrier::Works, 0, &[1, 2]);
    }

    #[test]
    fn so_it_is_on_a_host_without_membarrier() {
        silent_writer(Membarrier::Absent, 0, &[1, 2]);
    }

    #[test]
    fn a_subpartition_armed_while_the_timer_stops_restarts_it() {
        silent_writer(Membarrier::Works, 1, &[2]);
    }

    /// The timer lets go of a subpartition that is not idle, while its caller stops flushing.
    #[test]
    fn commits_that_outrun_their_callers_flushes_are_flushed() {
        MEMBARRIER.set(Membarrier::Works);
        model(2, || {
            let mut producer = Producer::with_buffers(1, 2, FlushMode::Timer(Waker::noop().clone()));
            let shared = producer.shared();
            let commit =
                |producer: &mut Producer| producer.writer.claim(Target::Subpartition(0), 4).unwrap().commit();
            commit(&mut producer);
            producer.writer.flush();
            let timer = spawn(move || shared.flush_armed());
            (0..3).for_each(|_| commit(&mut producer));
            timer.join().unwrap();
            let shared = producer.shared();
            shared.is_scheduled().then(|| shared.flush_armed());
            let mut reader = shared.lend(0, signal(&ready_set(1), 0)).unwrap().read(());
            assert_eq!(reader.advance().unwrap().unwrap().records, 4);
        });
    }

    #[test]
    fn a_subpartition_stays_watched_once_when_membarrier_is_refused() {
        MEMBARRIER.set(Membarrier::Refused);
        model(4, || {
            let mut producer = Producer::new(1, FlushMode::Timer(Waker::noop().clone()));
            let shared = producer.shared();
            // Arming reads no payload, so small records share one buffer unshadowed.
            let mut commit = move || producer.writer.claim(Target::Subpartition(0), 4).unwrap().commit();
            commit();
            (0..2).for_each(|_| shared.flush_armed());
            let timer = spawn({
                let shared = shared.clone();
                move || shared.flush_armed()
            });
            (0..2).for_each(|_| commit());
            timer.join().unwrap();
            shared.flush_armed();
            let mut reader = shared.lend(0, signal(&ready_set(1), 0)).unwrap().read(());
            assert_eq!(reader.advance().unwrap().unwrap().records, 3);
        });
    }

    /// The writer's `work` races a pass of the timer and a reader.
    fn three_ways(work: fn(&mut Producer)) {
        model(2, move || {
            let mut producer = Producer::new(1, FlushMode::Timer(Waker::noop().clone()));
            let (shared, mut consumer) = (producer.shared(), producer.consumer(0));
            producer.try_write(0, 1).unwrap();
            let timer = spawn(move || shared.flush_armed());
            let reading = spawn(move || (consumer.look(), consumer).1);
            work(&mut producer);
            timer.join().unwrap();
            let mut consumer = reading.join().unwrap();
            consumer.look();
            assert!(consumer.seen == [1] || consumer.seen == [1, 2]);
        });
    }

    #[test]
    fn the_timer_publishes_what_another_thread_committed() {
        three_ways(|producer| producer.try_write(0, 2).unwrap());
    }

    #[test]
    fn the_timer_publishes_a_slot_that_another_thread_sealed() {
        three_ways(|producer| producer.writer.seal_all());
    }

    /// The timer must not add the second slice's commits to the first one's slot.
    #[test]
    fn the_timer_keeps_two_broadcast_slices_apart() {
        model(3, || {
            let mut producer =
                Producer::with_backlog(1, 2, usize::MAX, FlushMode::Timer(Waker::noop().clone()));
            let (shared, mut consumer) = (producer.shared(), producer.consumer(0));
            producer.try_write_to(Target::All, 1).unwrap();
            let timer = spawn(move || (shared.flush_armed(), consumer.look(), consumer).2);
            producer.writer.seal_all();
            [2, 3].into_iter().for_each(|value| producer.try_write_to(Target::All, value).unwrap());
            let mut consumer = timer.join().unwrap();
            producer.shared().flush_armed();
            consumer.look();
            assert_eq!(consumer.seen, [1, 2, 3]);
        });
    }

    #[test]
    fn the_timer_never_takes_back_the_writers_flush() {
        model(3, || {
            let mut producer = Producer::new(1, FlushMode::Timer(Waker::noop().clone()));
            let (shared, mut consumer) = (producer.shared(), producer.consumer(0));
            producer.try_write(0, 1).unwrap();
            let timer = spawn(move || shared.flush_armed());
            producer.write_sealed(0, 2);
            timer.join().unwrap();
            consumer.look();
            assert_eq!(consumer.seen, [1, 2]);
        });
    }
}

mod ready {
    use super::*;

    /// The last time that an entry is collected, the collector sees all that preceded its signals.
    fn news_is_never_lost(attached: bool, waiting_entry: usize) {
        model(3, move || {
            let (set, news) = (ready_set(2), Arc::new(AtomicU64::new(0)));
            let theirs = if attached { Arc::new(set.as_attached()) } else { set.clone() };
            signal(&theirs, waiting_entry).raise();
            let (collector, written) = (set.clone(), news.clone());
            let look = move || collect(&collector).contains(&0).then(|| news.load(Relaxed));
            let collecting = spawn(look.clone());
            written.store(1, Relaxed);
            signal(&theirs, 0).raise();
            let early = collecting.join().unwrap();
            assert_eq!(look().or(early), Some(1));
            assert_eq!(collect(&set), []);
        });
    }

    #[test]
    fn the_queue_loses_no_news() {
        news_is_never_lost(false, 0);
        news_is_never_lost(false, 1);
    }

    #[test]
    fn the_bitmap_loses_no_news() {
        news_is_never_lost(true, 0);
        news_is_never_lost(true, 1);
    }

    #[test]
    fn a_bit_is_found_by_whoever_takes_its_summary() {
        model(3, || {
            let set = ready_set(1);
            let theirs = signal(&Arc::new(set.as_attached()), 0);
            let raising = spawn(move || theirs.raise());
            let early = collect(&set);
            raising.join().unwrap();
            assert_eq!([early, collect(&set)].concat(), [0]);
        });
    }

    #[test]
    fn a_sleeping_collector_hears_a_thread_and_a_process() {
        model(2, || {
            let set = ready_set(2);
            let signals = [signal(&set, 0), signal(&Arc::new(set.as_attached()), 1)];
            let raising = signals.map(|signal| spawn(move || signal.raise()));
            let mut found = Vec::new();
            sleep_until(set.doorbell(), || {
                found.extend(collect(&set));
                found.len() == 2
            });
            raising.into_iter().for_each(|thread| thread.join().unwrap());
            assert_ne!(found[0], found[1]);
        });
    }

    /// A thread signals entry 1 of a set, while that becomes entries 5 and on of the collector's.
    fn forwarding_loses_no_signal(attached: bool) {
        model(2, move || {
            let (old, new) = (ready_set(1), ready_set(1));
            let old = if attached { Arc::new(old.as_attached()) } else { old };
            let (theirs, to) = (signal(&old, 1), signal(&new, 5));
            let threads = [spawn(move || theirs.raise()), spawn(move || old.forward(&to).unwrap())];
            sleep_until(new.doorbell(), || collect(&new).contains(&6));
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
    }

    #[test]
    fn a_flush_that_races_the_forwarding_wakes_the_reader_that_polls() {
        model(2, || {
            let mut producer = Producer::new(1, FlushMode::EveryCommit);
            let (consumer, new) = (producer.consumer(0), ready_set(1));
            let (old, to) = (consumer.ready.clone(), signal(&new, 5));
            let writing = spawn(move || producer.try_write(0, 1).unwrap());
            let forwarding = spawn(move || old.forward(&to).unwrap());
            sleep_until(new.doorbell(), || !consumer.reader.want_wake_up());
            [writing, forwarding].into_iter().for_each(|thread| thread.join().unwrap());
        });
    }

    #[test]
    fn a_signal_that_races_the_forwarding_reaches_the_new_set() {
        forwarding_loses_no_signal(false);
        forwarding_loses_no_signal(true);
    }
}

mod doorbell {
    use super::*;

    fn two_ringers(sleep: fn(&Doorbell, &dyn Fn() -> bool)) {
        model(2, move || {
            let (doorbell, work) = (ready_set(1).doorbell().clone(), Arc::new([0, 0].map(AtomicU64::new)));
            let ringers = [0, 1].map(|index| {
                let (doorbell, work) = (doorbell.clone(), work.clone());
                spawn(move || {
                    work[index].store(1, Relaxed);
                    doorbell.ring();
                })
            });
            sleep(&doorbell, &|| work.iter().all(|done| done.load(Relaxed) == 1));
            ringers.into_iter().for_each(|thread| thread.join().unwrap());
        });
    }

    #[test]
    fn a_thread_hears_both_ringers() {
        two_ringers(|doorbell, done| sleep_until(doorbell, done));
    }

    #[test]
    fn a_task_hears_both_ringers() {
        two_ringers(|doorbell, done| {
            let alarm = Arc::new(Alarm::default());
            doorbell.prepare(Some(&alarm.clone().into()));
            while !done() {
                alarm.wait();
                doorbell.prepare(Some(&alarm.clone().into()));
            }
        });
    }
}

/// In each of these the writer turns to subpartition 1, which takes subpartition 0's buffer if that looks free.
mod lending {
    use super::*;

    fn with_one_record() -> Producer {
        let mut producer = Producer::new(2, FlushMode::Manual);
        producer.write_sealed(0, 1);
        producer
    }

    /// Runs `leave` beside the writer, and checks that subpartition 0 holds nothing afterwards.
    fn race<T>(mut producer: Producer, has_reader: bool, leave: impl FnOnce() -> T) {
        let writing = spawn(move || {
            producer.try_write(1, 2).unwrap();
            producer
        });
        let _kept = leave();
        let mut producer = writing.join().unwrap();
        assert_eq!(producer.writer.has_reader(0), Ok(has_reader));
        drop(producer.consumer(1));
        assert_eq!(producer.used_bytes(2), 0);
    }

    #[test]
    fn a_pin_outlives_the_release_of_its_slot() {
        model(3, || {
            let producer = with_one_record();
            let mut consumer = producer.consumer(0);
            race(producer, true, move || {
                let pin = consumer.pin();
                consumer.reader.release();
                assert_eq!(consumer.shadow.read(pin.as_ref()), [1]);
                consumer
            });
        });
    }

    #[test]
    fn a_pin_outlives_its_reader() {
        model(3, || {
            let producer = with_one_record();
            let mut consumer = producer.consumer(0);
            race(producer, false, move || {
                let pin = consumer.pin();
                drop(consumer.reader);
                assert_eq!(consumer.shadow.read(pin.as_ref()), [1]);
            });
        });
    }

    #[test]
    fn a_reader_detaches_from_what_it_did_not_release() {
        model(3, || {
            let producer = with_one_record();
            let mut consumer = producer.consumer(0);
            race(producer, false, move || {
                consumer.look();
                assert_eq!(consumer.seen, [1]);
            });
        });
    }

    #[test]
    fn a_returned_lease_frees_what_a_dead_reader_held() {
        model(3, || {
            let mut producer = Producer::new(2, FlushMode::Manual);
            let lease = producer.shared().lend(0, signal(&ready_set(1), 0));
            let mut claim = producer.writer.claim(Target::Subpartition(0), RECORD_BYTES).unwrap();
            let place = claim.bytes().as_ptr().addr();
            producer.shadow.write(claim.bytes(), 1);
            claim.commit();
            producer.writer.seal_all();
            let shadow = producer.shadow.clone();
            race(producer, false, move || {
                shadow.0.lock().unwrap()[&place].with(|_| ());
                drop(lease);
            });
        });
    }

    #[test]
    fn a_pin_is_used_again_only_when_another_thread_is_done_with_it() {
        model(2, || {
            let mut producer = Producer::with_buffers(2, 2, FlushMode::Manual);
            let mut consumer = producer.consumer(0);
            producer.write_sealed(0, 1);
            let first = consumer.pin();
            consumer.reader.release();
            producer.write_sealed(0, 2);
            let shadow = consumer.shadow.clone();
            let keeper = spawn(move || assert_eq!(shadow.read(first.as_ref()), [1]));
            race(producer, true, move || {
                consumer.look();
                let second = consumer.reader.pin();
                consumer.reader.release();
                second.inspect(|pin| assert_eq!(consumer.shadow.read(pin.as_ref()), [2]));
                keeper.join().unwrap();
                consumer
            });
        });
    }
}

/// A ringer that does the sleeper's work under its lock, as callers do for an I/O thread.
mod standing_in {
    use super::*;

    struct Work {
        ready: Arc<ReadySet>,
        /// The entries that are seen to.
        done: Mutex<[bool; 2]>,
    }

    impl Work {
        /// False if more has come, so the sleeper must be awake.
        fn turn(self: &Arc<Self>, done: &mut [bool; 2]) -> bool {
            self.ready.collect(|entry| done[entry] = true);
            self.ready.doorbell().prepare(Some(&Waker::from(self.clone())));
            !self.ready.has_signals() && *done != [true; 2]
        }
    }

    impl Wake for Work {
        fn wake(self: Arc<Self>) {
            if !self.done.try_lock().is_ok_and(|mut done| self.turn(&mut done)) {
                self.ready.doorbell().wake_thread();
            }
        }
    }

    #[test]
    fn no_signal_is_lost_between_the_sleeper_and_those_that_stand_in_for_it() {
        model(2, || {
            let work = Arc::new(Work { ready: ready_set(2), done: Mutex::default() });
            let ringers = [0, 1].map(|entry| signal(&work.ready, entry)).map(|it| spawn(move || it.raise()));
            loop {
                let mut done = work.done.lock().unwrap();
                work.ready.doorbell().cancel();
                let sleeps = work.turn(&mut done);
                if *done == [true; 2] {
                    break;
                }
                drop(done);
                if sleeps {
                    work.ready.doorbell().wait(None);
                }
            }
            ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
            work.ready.doorbell().prepare(None);
        });
    }
}

mod subscribers {
    use tidegate_shm::{EventRoom, JoinTerms, Lender, RawEvent};

    use super::*;

    /// A writer that keeps one sealed slot, and has a buffer for each of a few more.
    fn shared_producer() -> Producer {
        let config = PoolConfig { subscribers: 2, is_shared: true, ..config(1, 2, 1) };
        Producer {
            writer: Writer::create(config, FlushMode::EveryCommit).unwrap(),
            shadow: Shadow::default(),
        }
    }

    /// Joins at the oldest slot, and says how many records came before that.
    fn subscribe(shared: &Arc<SharedWriter>, shadow: &Shadow, yields: bool) -> (Consumer, u64) {
        let ready = ready_set(1);
        let terms = JoinTerms { signal: signal(&ready, 0), yields, charge: Lender::new(0).loan() };
        let (lease, before) =
            shared.subscribe(0, terms, |history| Ok::<_, ()>(history.point().records)).unwrap();
        (Consumer { reader: lease.read(()), ready, shadow: shadow.clone(), seen: Vec::new() }, before)
    }

    #[test]
    fn one_that_joins_meanwhile_misses_nothing_after_its_start_and_both_sides_wake() {
        model(2, || {
            let mut producer = shared_producer();
            let (shared, shadow) = (producer.shared(), producer.shadow.clone());
            producer.write_sealed(0, 0);
            let reading = spawn(move || {
                let (mut consumer, before) = subscribe(&shared, &shadow, false);
                consumer.read_until(2 - before as usize);
                assert_eq!(consumer.seen, [0, 1][before as usize..]);
            });
            let doorbell = producer.shared().doorbell().clone();
            sleep_until(&doorbell, || producer.try_write(0, 1).is_ok());
            reading.join().unwrap();
        });
    }

    #[test]
    fn what_one_has_entered_stays_put_when_it_is_lapped() {
        model(2, || {
            let mut producer = shared_producer();
            let (mut consumer, _) = subscribe(&producer.shared(), &producer.shadow, true);
            producer.write_sealed(0, 1);
            let writing = spawn(move || (2..5).for_each(|value| producer.write_sealed(0, value)));
            for expected in 1..3 {
                match consumer.reader.advance() {
                    Ok(Some(_)) => assert_eq!(consumer.shadow.read(consumer.reader.bytes()), [expected]),
                    Ok(None) => break,
                    Err(_) => assert!(consumer.reader.is_lapped()),
                }
            }
            drop(consumer);
            writing.join().unwrap();
        });
    }

    /// A writer whose ring has a reader of its own too.
    fn stored_producer() -> (Producer, Consumer) {
        let config = PoolConfig { subscribers: 2, slots: 8, ..config(1, 2, 2 * RECORD_BYTES) };
        let writer = Writer::create(config, FlushMode::EveryCommit).unwrap();
        let producer = Producer { writer, shadow: Shadow::default() };
        let own = producer.consumer(0);
        (producer, own)
    }

    #[test]
    fn what_the_own_reader_has_released_stays_put_for_one_that_joins_meanwhile() {
        model(2, || {
            let (mut producer, mut own) = stored_producer();
            let (shared, shadow) = (producer.shared(), producer.shadow.clone());
            producer.write_sealed(0, 0);
            own.read_until(1);
            let writing = spawn(move || {
                for value in 1..4 {
                    producer.write_sealed(0, value);
                    own.read_until(value as usize + 1);
                }
            });
            let (mut consumer, before) = subscribe(&shared, &shadow, true);
            match consumer.reader.advance() {
                Ok(Some(_)) => assert_eq!(consumer.shadow.read(consumer.reader.bytes()), [before as u8]),
                Ok(None) => {}
                Err(_) => assert!(consumer.reader.is_lapped()),
            }
            drop(consumer);
            writing.join().unwrap();
        });
    }

    #[test]
    fn one_whose_ring_loses_its_own_reader_wakes_and_has_all_that_this_had() {
        model(2, || {
            let (mut producer, mut own) = stored_producer();
            let (shared, shadow) = (producer.shared(), producer.shadow.clone());
            let writing = spawn(move || {
                producer.try_write(0, 1).unwrap();
                own.read_until(1);
            });
            let (mut consumer, _) = subscribe(&shared, &shadow, true);
            loop {
                consumer.look();
                if consumer.reader.has_outlasted_reader() {
                    break;
                }
                if consumer.reader.want_signal() {
                    sleep_until(consumer.ready.doorbell(), || !collect(&consumer.ready).is_empty());
                }
            }
            assert_eq!(consumer.seen, [1]);
            writing.join().unwrap();
        });
    }

    #[test]
    fn an_event_that_one_has_found_ahead_stays_put_when_it_is_lapped() {
        model(3, || {
            let mut producer = shared_producer();
            let (mut consumer, _) = subscribe(&producer.shared(), &producer.shadow, true);
            let emit = |producer: &mut Producer, value| {
                let event = RawEvent { tag: 1, value: 0, body: &[value; 8], room: EventRoom::Ordinary };
                producer.writer.write_event(Target::All, event).unwrap();
            };
            emit(&mut producer, 1);
            let writing = spawn(move || (2..5).for_each(|value| emit(&mut producer, value)));
            let found = consumer.reader.scan_event().unwrap();
            writing.join().unwrap();
            assert!(found.is_none_or(|(_, extent)| consumer.reader.bytes_at(&extent) == [1; 8]));
        });
    }
}
