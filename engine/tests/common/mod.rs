//! What the engine's integration tests share: nodes on every transport, and ways to fill and read them.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod handshake;

use std::path::{Path, PathBuf};

use tidegate::{
    Address, Driver, Error, ErrorKind, Event, Gate, Item, Node, NodeBuilder, Partition, Transport,
};
use tidegate_testkit::{deadline, unique_shm, until};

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
    Error(ErrorKind),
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

/// Returns once the gate has heard that all its channels are open. The producer knows that earlier.
pub fn await_open(gate: &Gate) {
    until(|| gate.metrics().channels.iter().all(|channel| channel.transport.is_some()));
}

/// Writes records of `len` bytes until there is no room, and returns their number.
pub fn fill(partition: &mut Partition, subpartition: usize, len: usize) -> usize {
    let record = vec![7; len];
    let full = |error: &Error| assert_eq!(error.kind(), ErrorKind::Full);
    (0..).take_while(|_| partition.try_write(subpartition, &record).inspect_err(full).is_ok()).count()
}

/// The segment files in `folder`, oldest first.
pub fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "segment"));
    paths.sort();
    paths
}
