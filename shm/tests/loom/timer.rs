//! The flush timer, beside a writer.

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
        let mut producer = Producer::with_backlog(1, 2, usize::MAX, FlushMode::Timer(Waker::noop().clone()));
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
