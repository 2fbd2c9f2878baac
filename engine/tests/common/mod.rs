//! What the integration tests share: deadlines, nodes on every transport, and child processes.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tidegate::{Address, Driver, Error, Event, Gate, Item, Node, NodeBuilder, Transport};

/// Ends the whole test binary, and with it its children, if it is not dropped in time.
pub struct Deadline(#[allow(dead_code)] mpsc::Sender<()>);

/// A deadline that only a hang misses.
pub fn deadline() -> Deadline {
    deadline_after(Duration::from_secs(180))
}

pub fn deadline_after(limit: Duration) -> Deadline {
    let (guard, dropped) = mpsc::channel();
    let test = test_name();
    std::thread::spawn(move || {
        if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln`, which the harness would capture and lose.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{test} missed its deadline\n").as_bytes(),
            );
            std::process::abort();
        }
    });
    Deadline(guard)
}

fn test_name() -> String {
    std::thread::current().name().unwrap_or("a test").to_owned()
}

/// A `shm://` address that nothing else on the host uses.
pub fn unique_shm() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!(
        "shm://test-{}-{}-{:x}",
        std::process::id(),
        NEXT.fetch_add(1, Ordering::Relaxed),
        fastrand::u32(..)
    )
}

/// Whether the build has no io_uring, or the user has said that the host forbids it.
pub fn lacks_uring() -> bool {
    !cfg!(target_env = "gnu") || std::env::var_os("TIDEGATE_NO_URING").is_some()
}

/// A way from a producer to a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Thread,
    Shm,
    /// Its nodes fail to start without io_uring, unless [`lacks_uring`].
    Uring,
    Poll,
    CallerDriven,
}

impl Via {
    pub const ALL: [Self; 5] = [Self::Thread, Self::Shm, Self::Uring, Self::Poll, Self::CallerDriven];
    pub const TCP: [Self; 3] = [Self::Uring, Self::Poll, Self::CallerDriven];

    pub fn transport(self) -> Transport {
        match self {
            Self::Thread => Transport::Thread,
            Self::Shm => Transport::Shm,
            _ => Transport::Tcp,
        }
    }

    /// A node that does not listen.
    pub fn builder(self) -> NodeBuilder {
        match self {
            Self::Uring if !lacks_uring() => Node::builder().driver(Driver::Uring),
            Self::Poll => Node::builder().driver(Driver::Poll),
            Self::CallerDriven => Node::builder().caller_driven(true),
            _ => Node::builder(),
        }
    }

    /// A node that listens on a fresh address.
    pub fn listening(self) -> NodeBuilder {
        match self {
            Self::Thread | Self::Shm => self.builder().listen(unique_shm()),
            _ => self.builder().listen("tcp://127.0.0.1:0"),
        }
    }
}

/// A producer's node and a consumer's, in this process. They are one node for [`Via::Thread`].
pub struct Pair {
    pub via: Via,
    pub producer: Node,
    pub consumer: Node,
    pub address: Address,
}

impl Pair {
    pub fn new(via: Via) -> Self {
        Self::with(via, |node| node)
    }

    pub fn with(via: Via, configure: impl Fn(NodeBuilder) -> NodeBuilder) -> Self {
        let producer = configure(via.listening()).start().unwrap();
        let consumer =
            if via == Via::Thread { producer.clone() } else { configure(via.builder()).start().unwrap() };
        Self { via, address: producer.addresses()[0].clone(), producer, consumer }
    }

    /// A gate over the first `count` subpartitions of `partition`.
    pub fn gate(&self, partition: &str, count: usize) -> Gate {
        gate(&self.consumer, &self.address, partition, count)
    }
}

pub fn gate(node: &Node, address: &Address, partition: &str, count: usize) -> Gate {
    (0..count).fold(node.gate(), |gate, index| gate.channel(address, partition, index)).open().unwrap()
}

/// Runs `test` on each transport in turn, under a deadline.
pub fn on_every_transport(mut test: impl FnMut(&Pair)) {
    for via in Via::ALL {
        let _deadline = deadline();
        println!("via {via:?}");
        test(&Pair::new(via));
    }
}

/// One thing that a channel gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Got {
    Record(Vec<u8>),
    Event(Event),
    /// The producer's reason.
    Failed(String),
    Error(tidegate::ErrorKind),
}

impl Got {
    pub const END: Self = Self::Event(Event::End);

    pub fn record(bytes: impl AsRef<[u8]>) -> Self {
        Self::Record(bytes.as_ref().to_vec())
    }
}

/// Reads `gate` to its end, and returns what each channel gave.
pub fn drain(gate: &mut Gate) -> Vec<Vec<Got>> {
    let mut got = vec![Vec::new(); gate.channels()];
    loop {
        match gate.next() {
            Ok(None) => return got,
            Ok(Some(Item::Records(records))) => got[records.channel()].extend(records.map(Got::record)),
            Ok(Some(Item::Event { channel, event })) => got[channel].push(Got::Event(event)),
            Ok(Some(item)) => panic!("unexpected {item:?}"),
            Err(error) => {
                let failed = error.reason().map(|reason| Got::Failed(reason.into()));
                got[error.channel().unwrap()].push(failed.unwrap_or(Got::Error(error.kind())));
            }
        }
    }
}

/// Reads `gate` up to its first error.
pub fn first_error(gate: &mut Gate) -> Error {
    loop {
        match gate.next() {
            Ok(Some(_)) => {}
            Ok(None) => panic!("the gate finished without an error"),
            Err(error) => return error,
        }
    }
}

/// `len` bytes that depend on `seed` and on their place.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

const ROLE: &str = "TIDEGATE_TEST_ROLE";

/// In a process that [`Child::spawn`] started: the role that it was given.
pub fn child_role() -> Option<String> {
    let role = std::env::var(ROLE).ok()?;
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).unwrap();
    Some(role)
}

/// The running test once more, in another process. It is killed when this is dropped.
pub struct Child(pub std::process::Child);

impl Child {
    /// Call it on the test's own thread. The test must begin by asking for [`child_role`].
    pub fn spawn(role: &str) -> Self {
        Self(Self::command(role).spawn().unwrap())
    }

    pub fn command(role: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test_name(), "--nocapture", "--include-ignored"]).env(ROLE, role);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    pub fn wait(mut self) -> ExitStatus {
        self.0.wait().unwrap()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
