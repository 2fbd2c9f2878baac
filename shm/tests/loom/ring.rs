//! A ring's flushes, releases and signals.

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
