//! In each of these the writer turns to subpartition 1, which takes subpartition 0's buffer if that looks free.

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
