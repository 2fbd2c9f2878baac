//! A network that stalls or dribbles, and peers that are slow but alive.

use std::thread::scope;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tidegate::{ErrorKind, Flush, Wait};
use tidegate_testkit::{Process, listen, role, say, until};

use crate::common::{Pair, Via, gate};
use crate::support::proxy::{Proxy, Towards};
use crate::support::stream::{Stream, read_all};
use crate::support::{
    assert_error, assert_time_if_full, await_backpressure, await_consumers, each, scaled, via_named,
};

/// Long enough that a loaded machine does not look dead.
const TIMEOUT: Duration = Duration::from_secs(2);

fn impatient(via: Via) -> Pair {
    Pair::with(via, |node| node.liveness_timeout(TIMEOUT).memory_budget_bytes(8 << 20))
}

fn stream() -> Stream {
    Stream::new(3, 4000)
}

#[test]
fn both_ends_give_up_on_a_proxy_that_stops_forwarding() {
    let ways: [&[Towards]; 3] =
        [&[Towards::Listener], &[Towards::Dialer], &[Towards::Listener, Towards::Dialer]];
    let cases = Via::TCP.into_iter().flat_map(|via| ways.map(|ways| (via, ways)));
    each(cases.flat_map(|case| [(case, false), (case, true)]), |((via, ways), without_credit)| {
        let pair = impatient(via);
        let proxy = Proxy::new(&pair.address);
        let mut partition = pair.producer.partition("p").open().unwrap();
        let (mut gate, mut got) = (gate(&pair.consumer, &proxy.address, "p", 1), stream());
        scope(|scope| {
            let writer = scope.spawn(|| (stream().flood(&mut partition, 0), Instant::now()));
            got.read_to(&mut gate, 200).unwrap();
            if without_credit {
                await_backpressure(&pair.producer);
            }
            ways.iter().for_each(|way| proxy.stop(*way));
            let start = Instant::now();
            if without_credit {
                until(|| pair.consumer.metrics().connections == 0);
            }
            let (error, reader_noticed) = (got.read(&mut gate).unwrap_err(), Instant::now());
            assert_error(&error, ErrorKind::PeerLost, &["liveness timeout", &proxy.address.to_string()]);
            let (error, writer_noticed) = writer.join().unwrap();
            assert_error(&error, ErrorKind::PeerLost, &["liveness timeout"]);
            let took = reader_noticed.max(writer_noticed) - start;
            assert_time_if_full(
                format_args!("{via:?}, {ways:?}, without credit: {without_credit}"),
                took,
                TIMEOUT,
            );
        });
    });
}

#[test]
fn a_slow_consumer_is_never_taken_for_dead() {
    each(Via::TCP, |via| {
        let pair = impatient(via);
        let mut partition = pair.producer.partition("p").open().unwrap();
        let (mut gate, mut got) = (pair.gate("p", 1), stream());
        scope(|scope| {
            scope.spawn(move || {
                stream().write(&mut partition, 0, 3000).unwrap();
                partition.finish().wait().unwrap();
            });
            got.read_to(&mut gate, 1).unwrap();
            std::thread::sleep(TIMEOUT * scaled(2, 10));
            assert_eq!(got.read(&mut gate).unwrap(), 3000);
        });
    });
}

#[test]
fn a_peer_that_is_stopped_for_most_of_the_timeout_is_not_lost() {
    // The longer timeout leaves a loaded machine more than a second of slack.
    let (timeout, pause) = scaled((TIMEOUT * 4, TIMEOUT * 4 * 2 / 3), (TIMEOUT, TIMEOUT * 4 / 5));
    let node = |via: Via| via.listening().liveness_timeout(timeout).start().unwrap();
    if let Some(role) = role() {
        let node = node(via_named(&role[0]));
        let mut partition = node.partition("p").open().unwrap();
        say(&node.addresses()[0]);
        let mut sent = stream();
        while listen().is_some() {
            sent.write(&mut partition, 0, 1).unwrap();
        }
        return;
    }
    each(Via::TCP, |via| {
        let (mut producer, consumer) = (Process::spawn(format!("{via:?}")), node(via));
        let (mut gate, mut got) = (gate(&consumer, &producer.hear().parse().unwrap(), "p", 1), stream());
        for round in 0..=scaled(1, 10) {
            if round > 0 {
                // Anywhere between two heartbeats.
                std::thread::sleep((timeout / 8).mul_f64(1.0 + fastrand::f64()));
                producer.signal(Signal::SIGSTOP);
                std::thread::sleep(pause);
                producer.signal(Signal::SIGCONT);
            }
            producer.tell("write");
            got.read_to(&mut gate, round + 1).unwrap();
        }
    });
}

#[test]
fn a_caller_that_only_flushes_still_hears_its_peer() {
    each([Via::CallerDriven], |via| {
        let pair = impatient(via);
        let mut partition = pair.producer.partition("p").flush(Flush::Manual).open().unwrap();
        let (mut gate, mut sent) = (pair.gate("p", 1), stream());
        await_consumers(&partition);
        scope(|scope| {
            let reader = scope.spawn(|| stream().read(&mut gate).unwrap());
            // It never waits, so it never reads: the credit and the heartbeats must come anyway.
            let start = Instant::now();
            while start.elapsed() < TIMEOUT * 2 {
                match partition.try_write(0, sent.peek()) {
                    Ok(()) => _ = sent.next(),
                    Err(error) => assert_error(&error, ErrorKind::Full, &[]),
                }
                partition.flush();
            }
            partition.finish().wait().unwrap();
            assert_eq!(reader.join().unwrap(), sent.count);
        });
    });
}

#[test]
fn a_caller_that_spins_does_not_starve_the_heartbeats() {
    each([Via::CallerDriven], |via| {
        let pair = impatient(via);
        let partition = pair.producer.partition("p").open().unwrap();
        let mut gate = pair.consumer.gate().channel(&pair.address, "p", 0).wait(Wait::Spin).open().unwrap();
        assert!(gate.next_timeout(TIMEOUT * scaled(2, 10)).is_pending());
        let finish = partition.finish();
        assert_eq!(stream().read(&mut gate).unwrap(), 0);
        finish.wait().unwrap();
    });
}

#[test]
fn a_proxy_that_forwards_a_few_bytes_at_a_time_changes_nothing() {
    each(Via::TCP, |via| {
        let (pair, count) = (Pair::new(via), scaled(30, 500));
        let proxy = Proxy::in_pieces(&pair.address, 7);
        let stream = |index: usize| Stream::new(index, [20, 200, 5000][index]);
        let partition = pair.producer.partition("p").subpartitions(3).alignment(64).pool_bytes(0);
        let mut partition = partition.max_reserve_bytes(1000).open().unwrap();
        scope(|scope| {
            scope.spawn(move || {
                let mut streams = [0, 1, 2].map(stream);
                for turn in 0..3 * count as usize {
                    partition.write_round_robin(streams[turn % 3].next()).unwrap();
                }
                partition.finish().wait().unwrap();
            });
            assert_eq!(read_all(&mut gate(&pair.consumer, &proxy.address, "p", 3), stream), [count; 3]);
        });
    });
}
