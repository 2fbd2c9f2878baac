//! Callers that send and receive for themselves, and the I/O thread that takes over from them.
//!
//! No heartbeat comes to the rescue here, so sockets that nobody watches show as a hang.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread::{Scope, ScopedJoinHandle, scope};
use std::time::Duration;

use futures_executor::block_on;
use nix::sys::signal::Signal;
use nix::unistd::gettid;
use tidegate::{Address, ErrorKind, Gate, Item, Node, NodeBuilder, Partition, Result, Wait};
use tidegate_testkit::{Process, Usage, listen, role_as, say, until};

use crate::common::{Pair, Via};
use crate::forks::in_child;
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{assert_error, each, exchange, explode, scaled, via_named};

const DRIVERS: [Via; 2] = [Via::Uring, Via::Poll];

fn without_timers(node: NodeBuilder) -> NodeBuilder {
    node.liveness_timeout(Duration::from_secs(86_400))
}

/// One connection in the clear, one under TLS, and several on two I/O threads.
fn pairs(via: Via) -> [Pair; 3] {
    [
        Pair::with(via, without_timers),
        Pair::with(via, |node| without_timers(node).secret("s")),
        Pair::with(via, |node| without_timers(node).connections(3).io_threads(2)),
    ]
}

struct Sender(Partition, Stream);

impl Sender {
    fn try_send(&mut self) -> Result<()> {
        self.1.write(&mut self.0, 0, 1).map(|()| self.0.flush())
    }

    fn send(&mut self) {
        self.try_send().unwrap();
    }

    /// Sends until that fails, slowly enough to make each send itself.
    fn trickle(&mut self) -> ErrorKind {
        loop {
            match self.try_send() {
                Ok(()) => std::thread::sleep(Duration::from_micros(60)),
                Err(error) => return error.kind(),
            }
        }
    }
}

struct Receiver(Gate, Stream);

impl Receiver {
    fn open(node: &Node, address: &Address, name: &str, wait: Wait) -> Self {
        Self(node.gate().channel(address, name, 0).wait(wait).open().unwrap(), Stream::new(0, 20))
    }

    fn receive(&mut self) -> Result<()> {
        let count = self.1.count + 1;
        self.1.read_to(&mut self.0, count)
    }
}

/// A channel that has carried a record, so its gate knows which sockets to wait for.
fn channel(pair: &Pair, name: &str, wait: Wait) -> (Sender, Receiver) {
    let mut sender = Sender(pair.producer.partition(name).open().unwrap(), Stream::new(0, 20));
    let mut receiver = Receiver::open(&pair.consumer, &pair.address, name, wait);
    sender.send();
    receiver.receive().unwrap();
    (sender, receiver)
}

/// Where a reader is while something happens to it.
#[derive(Clone, Copy, Debug)]
enum Point {
    /// Anywhere between taking the sockets and sleeping on them.
    Arriving,
    Spinning,
    Asleep,
}

const POINTS: [Point; 3] = [Point::Arriving, Point::Spinning, Point::Asleep];

impl Point {
    fn wait(self) -> Wait {
        if matches!(self, Self::Spinning) { Wait::Spin } else { Wait::Default }
    }

    /// Starts `read` on a thread, and returns once that has got here.
    fn reach<'s, T: Send + 's>(
        self,
        scope: &'s Scope<'s, '_>,
        read: impl FnOnce() -> T + Send + 's,
    ) -> ScopedJoinHandle<'s, T> {
        let (started, thread) = mpsc::channel();
        let reader = scope.spawn(move || started.send(gettid()).map(|()| read()).unwrap());
        let stat = format!("/proc/self/task/{}/stat", thread.recv().unwrap());
        match self {
            Self::Arriving => (0..fastrand::u32(..2000)).for_each(|_| std::hint::spin_loop()),
            Self::Spinning => std::thread::sleep(Duration::from_millis(1)),
            Self::Asleep => until(|| std::fs::read_to_string(&stat).unwrap().contains(") S ")),
        }
        reader
    }
}

#[test]
fn lone_records_wake_no_io_thread_and_register_no_buffer() {
    isolated(&[], DRIVERS, |via| {
        const RECORDS: usize = 60;
        for pair in pairs(via) {
            let (mut sender, mut receiver) = channel(&pair, "p", Wait::Default);
            let before = Usage::own().sleeps_of("tidegate-io");
            for _ in 0..RECORDS {
                scope(|scope| {
                    Point::Asleep.reach(scope, || receiver.receive().unwrap());
                    sender.send();
                });
            }
            // Credit wakes the producer's now and then. With hand-offs, each record would wake two.
            let sleeps = Usage::own().sleeps_of("tidegate-io") - before;
            assert!(sleeps < RECORDS / 2, "{sleeps}");
            assert_eq!(pair.consumer.metrics().registered_bytes, 0);
        }
    });
}

#[test]
fn neighbours_are_served_while_a_reader_waits_and_after_it_has_left() {
    each(DRIVERS, |via| {
        for (pair, point) in POINTS.into_iter().flat_map(|point| pairs(via).map(|pair| (pair, point))) {
            let (mut sender, mut receiver) = channel(&pair, "p", point.wait());
            let (mut to_neighbour, mut neighbour) = channel(&pair, "neighbour", Wait::Default);
            // A task never reads a socket, so it depends on whoever does.
            let mut serve_neighbour = || {
                to_neighbour.send();
                let Ok(Some(Item::Records(records))) = block_on(neighbour.0.next_async()) else { panic!() };
                records.for_each(|record| neighbour.1.check(record));
            };
            for round in 0..scaled(12, 300) {
                scope(|scope| {
                    point.reach(scope, || receiver.receive().unwrap());
                    match round % 6 {
                        0 | 1 => serve_neighbour(),
                        // A request, its answer, credit and a stream all pass the reader's sockets.
                        2 => _ = exchange(&pair.producer, &pair.consumer, &pair.address),
                        _ => {}
                    }
                    sender.send();
                });
                serve_neighbour();
                assert!(receiver.0.next_timeout(Duration::from_micros(fastrand::u64(..100))).is_pending());
                serve_neighbour();
            }
            receiver.0.cancel(0).unwrap();
            serve_neighbour();
            drop(receiver);
            serve_neighbour();
        }
    });
}

#[test]
fn a_neighbour_is_served_after_a_reader_has_broken_off_a_quick_series_of_reads() {
    each(DRIVERS, |via| {
        for pair in pairs(via) {
            let (mut sender, mut receiver) = channel(&pair, "p", Wait::Default);
            let (mut to_neighbour, mut neighbour) = channel(&pair, "neighbour", Wait::Default);
            for _ in 0..scaled(200, 10_000) {
                scope(|scope| {
                    scope.spawn(|| sender.send());
                    // The reader is back at once from each short wait, so it parks the sockets when it gets its record.
                    while receiver.0.next_timeout(Duration::from_micros(40)).is_pending() {}
                });
                to_neighbour.send();
                assert!(block_on(neighbour.0.next_async()).is_ok());
            }
        }
    });
}

#[test]
fn threads_that_converse_at_once_on_one_connection_lose_nothing() {
    each(DRIVERS, |via| {
        for pair in pairs(via) {
            scope(|scope| {
                for name in ["a", "b", "c"] {
                    let (mut sender, mut receiver) = channel(&pair, name, Wait::Default);
                    scope.spawn(move || {
                        for _ in 0..scaled(1000, 100_000) {
                            (0..fastrand::u32(1..4)).for_each(|_| sender.send());
                            receiver.1.read_to(&mut receiver.0, sender.1.count).unwrap();
                        }
                    });
                }
            });
        }
    });
}

#[test]
fn a_node_that_shuts_down_ends_the_wait_of_a_reader_on_its_sockets() {
    each(DRIVERS, |via| {
        for (pair, point) in POINTS.into_iter().flat_map(|point| pairs(via).map(|pair| (pair, point))) {
            let (_sender, mut receiver) = channel(&pair, "p", point.wait());
            scope(|scope| {
                let reader = point.reach(scope, || receiver.receive().unwrap_err());
                pair.consumer.shutdown();
                assert_error(&reader.join().unwrap(), ErrorKind::Shutdown, &[]);
            });
            until(|| pair.producer.metrics().connections == 0);
        }
    });
}

#[test]
fn a_cancel_or_a_drop_reaches_the_other_end_wherever_a_reader_is() {
    each(DRIVERS, |via| {
        for (pair, point) in POINTS.into_iter().flat_map(|point| pairs(via).map(|pair| (pair, point))) {
            let (sender, mut receiver) = channel(&pair, "p", point.wait());
            let (mut to_cancelled, mut cancelled) = channel(&pair, "cancelled", Wait::Default);
            let (mut to_dropped, dropped) = channel(&pair, "dropped", Wait::Default);
            scope(|scope| {
                let reader = point.reach(scope, || receiver.receive().unwrap_err());
                cancelled.0.cancel(0).unwrap();
                drop(dropped);
                assert_eq!([to_cancelled.trickle(), to_dropped.trickle()], [ErrorKind::Cancelled; 2]);
                drop(sender);
                assert_error(&reader.join().unwrap(), ErrorKind::ProducerFailed, &[]);
            });
        }
    });
}

#[test]
fn a_writer_that_sends_for_itself_learns_of_each_ending_and_outlasts_a_fork() {
    isolated(&[], DRIVERS, |via| {
        type End = fn(&Pair, Receiver) -> Option<Receiver>;
        let endings: [(End, ErrorKind); 4] = [
            (|_, mut receiver| receiver.0.cancel(0).map(|()| receiver).ok(), ErrorKind::Cancelled),
            (|_, _| None, ErrorKind::Cancelled),
            (|pair, receiver| (pair.producer.shutdown(), Some(receiver)).1, ErrorKind::Shutdown),
            (|pair, receiver| (pair.consumer.shutdown(), Some(receiver)).1, ErrorKind::PeerLost),
        ];
        for (end, expected) in endings {
            for pair in pairs(via) {
                let (mut sender, mut receiver) = channel(&pair, "p", Wait::Default);
                scope(|scope| {
                    let writer = scope.spawn(|| sender.trickle());
                    receiver.1.read_to(&mut receiver.0, fastrand::u64(2..10)).unwrap();
                    let mut receiver = in_child(receiver, drop);
                    receiver.1.read_to(&mut receiver.0, 20).unwrap();
                    let _receiver = end(&pair, receiver);
                    assert_eq!(writer.join().unwrap(), expected);
                });
            }
        }
    });
}

#[test]
fn a_writer_that_sends_for_itself_learns_that_its_reader_was_killed_wherever_that_was() {
    if let Some(role) = role_as("consumer") {
        let (node, point) = (without_timers(via_named(&role[0]).builder()).start().unwrap(), &role[2]);
        let point = POINTS[point.parse::<usize>().unwrap()];
        let mut receiver = Receiver::open(&node, &role[1].parse().unwrap(), "p", point.wait());
        receiver.receive().unwrap();
        return scope(|scope| {
            point.reach(scope, || receiver.1.read(&mut receiver.0));
            say("there");
        });
    }
    each(DRIVERS, |via| {
        for point in 0..POINTS.len() {
            let node = without_timers(via.listening()).start().unwrap();
            let mut sender = Sender(node.partition("p").open().unwrap(), Stream::new(0, 20));
            sender.send();
            let mut consumer = Process::spawn(format!("consumer {via:?} {} {point}", node.addresses()[0]));
            consumer.hear();
            consumer.signal(Signal::SIGKILL);
            assert_eq!(sender.trickle(), ErrorKind::PeerLost);
        }
    });
}

#[test]
fn a_reader_on_its_sockets_learns_that_its_producer_was_killed() {
    if let Some(role) = role_as("producer") {
        let node = without_timers(via_named(&role[0]).listening()).start().unwrap();
        let mut sender = Sender(node.partition("p").open().unwrap(), Stream::new(0, 20));
        sender.send();
        say(&node.addresses()[0]);
        return drop(listen());
    }
    each(DRIVERS, |via| {
        for point in POINTS {
            let mut producer = Process::spawn(format!("producer {via:?}"));
            let node = without_timers(via.builder()).start().unwrap();
            let mut receiver = Receiver::open(&node, &producer.hear().parse().unwrap(), "p", point.wait());
            receiver.receive().unwrap();
            scope(|scope| {
                let reader = point.reach(scope, || receiver.receive().unwrap_err());
                producer.signal(Signal::SIGKILL);
                assert_error(&reader.join().unwrap(), ErrorKind::PeerLost, &[]);
            });
        }
    });
}

#[test]
fn a_fork_takes_nothing_from_a_reader_on_its_sockets_or_from_its_neighbour() {
    isolated(&[], DRIVERS, |via| {
        for point in POINTS {
            let pair = Pair::with(via, without_timers);
            let (mut sender, mut receiver) = channel(&pair, "p", point.wait());
            let (mut to_neighbour, mut neighbour) = scope(|scope| {
                let neighbour = channel(&pair, "neighbour", Wait::Default);
                point.reach(scope, || receiver.receive().unwrap());
                let neighbour = in_child(neighbour, |(mut sender, mut receiver)| {
                    sender.0.flush();
                    assert_error(&receiver.receive().unwrap_err(), ErrorKind::Forked, &[]);
                });
                sender.send();
                neighbour
            });
            to_neighbour.send();
            assert!(block_on(neighbour.0.next_async()).is_ok());
        }
    });
}

/// A task's waker, which may be run by a reader of another gate.
#[derive(Default)]
struct Runs(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Runs {
    fn wake(self: Arc<Self>) {
        let action = self.0.lock().unwrap().replace(Box::new(|| ()));
        action.into_iter().for_each(|action| action());
    }
}

impl Runs {
    /// Has the next wake-up of `gate`'s task run `action`. A signal for a record that was read already may
    /// still wake the task, even from inside the poll.
    fn on_wake_of(gate: &mut Gate, action: impl FnOnce() + Send + 'static) {
        loop {
            let runs = Arc::new(Self::default());
            let waker = Waker::from(runs.clone());
            assert!(pin!(gate.next_async()).poll(&mut Context::from_waker(&waker)).is_pending());
            if let slot @ None = &mut *runs.0.lock().unwrap() {
                return *slot = Some(Box::new(action));
            }
        }
    }
}

#[test]
fn a_waker_that_a_reader_runs_may_panic_or_shut_the_node_down() {
    each(DRIVERS, |via| {
        for panics in [true, false] {
            let pair = Pair::with(via, without_timers);
            let (mut sender, mut receiver) = channel(&pair, "p", Wait::Default);
            let (mut to_task, mut task) = channel(&pair, "task", Wait::Default);
            let ((woken, was_woken), node) = (mpsc::channel(), pair.consumer.clone());
            scope(|scope| {
                let reader = Point::Asleep.reach(scope, || receiver.receive());
                Runs::on_wake_of(&mut task.0, move || {
                    woken.send(()).unwrap();
                    if panics { explode() } else { node.shutdown() }
                });
                // An early wake-up may have shut the consumer down.
                let _ = to_task.try_send();
                was_woken.recv().unwrap();
                panics.then(|| sender.send());
                assert_eq!(
                    reader.join().unwrap().err().map(|it| it.kind()),
                    (!panics).then_some(ErrorKind::Shutdown)
                );
            });
            drop(pair);
        }
    });
}

#[test]
fn heartbeats_go_on_while_a_reader_sleeps_on_its_sockets_or_stays_in_its_own_code() {
    each(DRIVERS, |via| {
        const TIMEOUT: Duration = Duration::from_secs(1);
        let pair = Pair::with(via, |node| node.liveness_timeout(TIMEOUT));
        let (mut sender, mut receiver) = channel(&pair, "p", Wait::Default);
        assert!(receiver.0.next_timeout(TIMEOUT * 3 / 2).is_pending());
        std::thread::sleep(TIMEOUT * 3 / 2);
        sender.send();
        receiver.receive().unwrap();
    });
}
