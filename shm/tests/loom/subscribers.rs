//! The subscribers of a shared ring.

use tidegate_shm::{EventRoom, JoinTerms, Lender, RawEvent};

use super::*;

/// A writer that keeps one sealed slot, and has a buffer for each of a few more.
fn shared_producer() -> Producer {
    let config = PoolConfig { subscribers: 2, is_shared: true, ..config(1, 2, 1) };
    Producer { writer: Writer::create(config, FlushMode::EveryCommit).unwrap(), shadow: Shadow::default() }
}

/// Joins at the oldest slot, and says how many records came before that.
fn subscribe(shared: &Arc<SharedWriter>, shadow: &Shadow, yields: bool) -> (Consumer, u64) {
    let ready = ready_set(1);
    let terms = JoinTerms { signal: signal(&ready, 0), yields, charge: Lender::new(0).loan() };
    let (lease, before) = shared.subscribe(0, terms, |history| Ok::<_, ()>(history.point().records)).unwrap();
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
