//! The ready set, and its forwarding.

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
