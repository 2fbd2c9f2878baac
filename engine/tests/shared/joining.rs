//! Where a subscriber starts, and what its coming and going means for the writer.

use std::time::Duration;

use tidegate::{Barrier, ErrorKind, Event, Item, Position, Transport, WhenBehind};
use tidegate_testkit::until;

use crate::common::{Got, drain, first_error, on_every_transport};
use crate::{POOL_BYTES, Tally, join, number_of, numbered, open_feed, subscriber, subscribers, write};

#[test]
fn a_writer_runs_on_alone_and_a_late_subscriber_starts_at_the_latest_record_with_its_watermark() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        feed.emit(&Event::Watermark(7)).unwrap();
        write(&mut feed, 0..20_000, 100);
        let mut gate = join(subscriber(pair, WhenBehind::Wait));
        write(&mut feed, 20_000..20_010, 100);
        let finish = feed.finish();
        let tally = Tally::from(20_000).read_to_end(&mut gate);
        assert_eq!((tally.delivered, tally.events), (10, vec![Event::Watermark(7), Event::End]));
        assert_eq!(gate.position(0).unwrap().records(), Some(20_010));
        finish.wait().unwrap();
    });
}

#[test]
fn a_subscriber_starts_at_any_position_that_is_kept_and_is_refused_any_other() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        feed.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        write(&mut feed, 0..20_000, 100);
        feed.emit(&Event::Idle).unwrap();
        feed.emit(&Event::Barrier(Barrier::new(2, 0))).unwrap();
        write(&mut feed, 20_000..20_100, 100);

        let mut reading =
            subscriber(pair, WhenBehind::Wait).starting_at(Position::after_barrier(2)).open().unwrap();
        assert!(matches!(reading.next(), Ok(Some(Item::Event { event: Event::Idle, .. }))));
        let Ok(Some(Item::Records(mut records))) = reading.next() else { panic!("records follow") };
        records.next();
        records.put_back();
        let saved = reading.position(0).unwrap();
        drop(reading);

        let _finish = feed.finish();
        let open = |position| subscriber(pair, WhenBehind::Wait).starting_at(position).open().unwrap();
        for (position, first) in [
            (Position::after_barrier(2), 20_000),
            (saved, 20_001),
            (Position::after_records(19_950), 19_950),
            (Position::after_records(20_100), 20_100),
            (Position::LATEST, 20_100),
        ] {
            assert_eq!(Tally::from(first).read_to_end(&mut open(position)).next, Some(20_100), "{position}");
        }
        let kept = Tally::default().read_to_end(&mut open(Position::OLDEST));
        assert!((POOL_BYTES / 2..POOL_BYTES).contains(&(kept.delivered as usize * 104)), "{kept:?}");
        assert_eq!(kept.next, Some(20_100));

        let foreign = "20001+3@0000000000000001".parse().unwrap();
        let barriers = [1, 3].map(Position::after_barrier);
        for position in
            [Position::START, foreign, Position::after_records(20_101)].into_iter().chain(barriers)
        {
            assert_eq!(first_error(&mut open(position)).kind(), ErrorKind::NoSuchPosition, "{position}");
        }
    });
}

#[test]
fn a_subscriber_that_waited_for_the_partition_gets_all_of_it() {
    on_every_transport(|pair| {
        // The answer to a later request shows that the first is parked.
        let _other = pair.producer.partition("other").open().unwrap();
        let mut gate = subscriber(pair, WhenBehind::Wait).open().unwrap();
        drop(join(pair.consumer.gate().channel(&pair.address, "other", 0)));
        let reading = std::thread::spawn(move || Tally::from(0).read_to_end(&mut gate));
        let mut feed = open_feed(pair);
        write(&mut feed, 0..2000, 1000);
        feed.finish().wait().unwrap();
        assert_eq!(reading.join().unwrap().delivered, 2000);
    });
}

#[test]
fn one_that_joins_during_a_large_record_starts_at_a_whole_one() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let mut holder = join(subscriber(pair, WhenBehind::Wait));
        let large = numbered(0, 200 * POOL_BYTES);
        let mut sending = feed.send(0, &large);
        // The holder takes some parts, so that the first is dropped, and then stops the writer.
        while holder.metrics().channels[0].bytes < 4 * POOL_BYTES as u64 {
            assert_eq!(sending.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
            assert!(holder.try_next().is_pending());
        }
        sending.wait_timeout(Duration::ZERO).unwrap_err();
        let late = [Position::LATEST, Position::OLDEST].map(|position| {
            let mut gate = join(subscriber(pair, WhenBehind::Wait).starting_at(position));
            std::thread::spawn(move || Tally::from(1).read_to_end(&mut gate))
        });
        let holding = std::thread::spawn(move || Tally::from(0).read_to_end(&mut holder));
        sending.wait().unwrap();
        write(&mut feed, 1..3, 8);
        feed.finish().wait().unwrap();
        assert_eq!(late.map(|reading| reading.join().unwrap().delivered), [2, 2]);
        assert_eq!(holding.join().unwrap().delivered, 3);
    });
}

#[test]
fn local_subscribers_read_the_same_bytes_in_place() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let mut gates = [(); 3].map(|()| join(subscriber(pair, WhenBehind::Skip)));
        write(&mut feed, 0..1, 1000);
        let addresses = gates.each_mut().map(|gate| {
            let Ok(Some(Item::Records(mut records))) = gate.next() else { panic!("a record was written") };
            records.next().inspect(|record| assert_eq!(number_of(record), 0)).unwrap().as_ptr()
        });
        if pair.via.transport() != Transport::Tcp {
            assert_eq!(addresses, [addresses[0]; 3]);
            assert_eq!(pair.consumer.metrics().copied_bytes, 0);
        }
    });
}

#[test]
fn each_subpartition_has_its_own_subscribers_and_they_get_its_end_or_failure() {
    on_every_transport(|pair| {
        let mut feed = pair.producer.partition("feed").shared(true).subpartitions(3).open().unwrap();
        let channels = [0, 1, 1].into_iter();
        let mut gate =
            join(channels.fold(pair.consumer.gate(), |gate, it| gate.channel(&pair.address, "feed", it)));
        (0..100_000).for_each(|_| feed.write(2, &[0; 200]).unwrap());
        feed.write(0, "zero").unwrap();
        feed.broadcast("all").unwrap();
        feed.finish_subpartition(0).unwrap();
        let finish = feed.fail("it broke");
        let rest = vec![Got::record("all"), Got::Failed("it broke".into())];
        assert_eq!(
            drain(&mut gate),
            [vec![Got::record("zero"), Got::record("all"), Got::END], rest.clone(), rest]
        );
        finish.wait().unwrap();
    });
}

#[test]
fn the_end_waits_for_those_that_are_there_and_the_name_is_then_free() {
    on_every_transport(|pair| {
        let used_bytes = pair.producer.metrics().used_bytes;
        let mut feed = open_feed(pair);
        let [mut reading, leaving] =
            [WhenBehind::Skip, WhenBehind::Wait].map(|it| join(subscriber(pair, it)));
        write(&mut feed, 0..10, 8);
        assert_eq!(subscribers(&feed).len(), 2);
        let mut finish = feed.finish();
        Tally::from(0).read_to_end(&mut reading);
        assert_eq!(finish.wait_timeout(Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::TimedOut);
        drop((leaving, reading));
        finish.wait().unwrap();
        if pair.via.transport() != Transport::Tcp {
            until(|| pair.producer.metrics().used_bytes == used_bytes);
        }

        // Nobody has to come, not even for a graceful shutdown.
        let _finish = open_feed(pair).finish();
        pair.producer.shutdown_timeout(Duration::from_secs(100)).unwrap();
    });
}
