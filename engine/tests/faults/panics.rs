//! A panic in the application's code, on one of the node's threads, is an error and never a hang.

use std::io::Write;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::thread::scope;

use futures_executor::block_on;
use tidegate::{Address, ErrorKind, Gate, Partition};
use tidegate_testkit::until;
use tidegate_transport::proto::handshake::{Role, choice};

use crate::common::handshake::{shake_hands, socket_of};
use crate::common::{Pair, Via, first_error, gate};
use crate::support::log::Log;
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, await_backpressure, await_consumers, each, exchange, explode};

#[derive(Default)]
struct Bomb(AtomicUsize);

impl Wake for Bomb {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
        explode();
    }
}

impl Bomb {
    fn await_wakes(&self, count: usize) {
        until(|| self.0.load(Ordering::SeqCst) >= count);
    }
}

fn stream() -> Stream {
    Stream::new(9, 1000)
}

/// An open channel that has carried one record.
fn settled(pair: &Pair, name: &str) -> (Partition, Gate) {
    let (mut partition, mut gate) = (pair.producer.partition(name).open().unwrap(), pair.gate(name, 1));
    stream().write(&mut partition, 0, 1).unwrap();
    stream().read_to(&mut gate, 1).unwrap();
    (partition, gate)
}

fn plant(gate: &mut Gate, bomb: &Arc<Bomb>) {
    let waker = Waker::from(bomb.clone());
    // A late signal makes the gate wake the task itself, on this thread.
    let mut poll = || gate.poll_next(&mut Context::from_waker(&waker)).is_pending();
    until(|| catch_unwind(AssertUnwindSafe(&mut poll)).inspect(|pending| assert!(pending)).is_ok());
}

#[test]
fn a_task_event_handler_that_panics_fails_its_partition_alone() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let partition = pair.producer.partition("p").subpartitions(2).on_task_event(|_, _| explode());
        let (mut partition, mut gate) = (partition.open().unwrap(), pair.gate("p", 2));
        await_consumers(&partition);
        scope(|scope| {
            let writer = scope.spawn(|| stream().flood(&mut partition, 0));
            await_backpressure(&pair.producer);
            gate.handle().send_task_event(1, b"").unwrap();
            assert_error(&writer.join().unwrap(), ErrorKind::Panicked, &["on_task_event"]);
        });
        for error in [first_error(&mut gate), first_error(&mut gate)] {
            assert_error(&error, ErrorKind::ProducerFailed, &["panicked"]);
        }
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

#[test]
fn a_producer_state_callback_that_panics_fails_its_channel_alone() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let gate = pair.consumer.gate().channel(&pair.address, "never", 0).producer_state(|_| explode());
        assert_error(&first_error(&mut gate.open().unwrap()), ErrorKind::Panicked, &["producer_state"]);
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

#[test]
fn a_writer_whose_thread_panics_fails_its_channels_after_its_records() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        await_consumers(&partition);
        let writer = std::thread::spawn(move || {
            stream().write(&mut partition, 0, 10).unwrap();
            let _claim = partition.reserve(0, 10).unwrap();
            explode();
        });
        let mut got = stream();
        let error = got.read(&mut gate).unwrap_err();
        assert!(got.count == 10 && error.to_string().contains("its thread panicked"), "{error}");
        writer.join().unwrap_err();
    });
}

#[test]
fn a_panic_on_an_io_thread_fails_its_channels_and_the_node_recovers() {
    isolated(&[], Via::TCP, |via| {
        let (log, pair) = (Log::capture(), Pair::new(via));
        let (mut partition, mut gate) = settled(&pair, "p");
        scope(|scope| {
            let writer = scope
                .spawn(|| block_on(async { while partition.write_async(0, &[0; 1000]).await.is_ok() {} }));
            await_backpressure(&pair.producer);
            // The producer's I/O thread logs the next connection.
            log.panic_at("is up");
            let mut client = TcpStream::connect(socket_of(&pair.address)).unwrap();
            shake_hands(&mut client, Role::Dialer);
            client.write_all(&[choice::KEEP]).unwrap();
            writer.join().unwrap();
        });
        assert_error(&stream().flood(&mut partition, 0), ErrorKind::Panicked, &["the I/O thread"]);
        assert_error(&first_error(&mut gate), ErrorKind::PeerLost, &[]);
        exchange(&pair.producer, &pair.consumer, &pair.address);
        assert_eq!(pair.producer.metrics().connections, 1);
    });
}

#[test]
fn a_panic_on_the_control_thread_fails_everything_on_the_node() {
    isolated(&[], APART, |via| {
        let (log, pair) = (Log::capture(), Pair::new(via));
        let (mut partition, mut open) = settled(&pair, "p");
        let mut waiting = gate(&pair.producer, &Address::this_node(), "never", 1);
        let stranger = via.builder().secret("unasked for").start().unwrap();
        log.panic_at("refused a connection");
        stranger.inspect(&pair.address).unwrap_err();
        assert_error(&first_error(&mut waiting), ErrorKind::Panicked, &["control thread"]);
        assert_error(&stream().flood(&mut partition, 0), ErrorKind::Panicked, &["control thread"]);
        assert_error(&first_error(&mut open), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn a_waker_that_panics_harms_no_channel() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let (mut partition, mut gate) = settled(&pair, "p");
        let (mut sent, mut got) = (stream(), stream());
        for _ in 0..5 {
            let bomb = Arc::default();
            plant(&mut gate, &bomb);
            sent.write(&mut partition, 0, 1).unwrap();
            bomb.await_wakes(1);
            got.read_to(&mut gate, sent.count).unwrap();
        }
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

#[test]
fn wakers_that_all_panic_do_not_keep_a_shutdown_from_anyone() {
    each(Via::ALL, |via| {
        let (pair, bomb) = (Pair::new(via), Arc::<Bomb>::default());
        let mut channels = ["a", "b", "c"].map(|name| settled(&pair, name));
        let mut finishes = ["x", "y", "z"].map(|name| pair.consumer.partition(name).open().unwrap().finish());
        let waker = Waker::from(bomb.clone());
        channels.iter_mut().for_each(|(_, gate)| plant(gate, &bomb));
        for finish in &mut finishes {
            assert!(Pin::new(finish).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        pair.consumer.shutdown();
        bomb.await_wakes(6);
        for ((mut partition, mut gate), finish) in channels.into_iter().zip(finishes) {
            assert_error(&first_error(&mut gate), ErrorKind::Shutdown, &[]);
            assert_error(&finish.wait().unwrap_err(), ErrorKind::Shutdown, &[]);
            stream().flood(&mut partition, 0);
        }
    });
}
