//! Two real connections on a link with a rate and a delay, in virtual time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::{FlushMode, Lender, PoolConfig, ReadySet, Target, Writer};
use tidegate_transport::SlabPool;
use tidegate_transport::proto::{Connection, GateCredit, Inbound, Outbound, RemoteReader};

use crate::parts::{SMALL, framed, ready_set, signal};
use crate::socket::Socket;

pub const SLABS: usize = 32;
const RECORD_BYTES: usize = 32 << 10;
const MOST_CHANNELS: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(3600);
const STEPS_PER_ROUND_TRIP: u32 = 10;

/// One node's I/O thread, and the bytes that are on their way to it.
struct End {
    connection: Connection,
    ready: Arc<ReadySet>,
    socket: Socket,
    /// When each of the peer's writes may be read, and its length.
    arrivals: VecDeque<(Instant, usize)>,
}

impl End {
    fn new() -> Self {
        let connection = Connection::new("peer".into(), TIMEOUT, TIMEOUT);
        Self {
            connection,
            ready: ready_set(MOST_CHANNELS),
            socket: Socket::unbounded(),
            arrivals: VecDeque::new(),
        }
    }

    fn receive(&mut self, mut slabs: Option<&mut SlabPool>, now: Instant) {
        while let Some((_, mut left_bytes)) = self.arrivals.pop_front_if(|(due, _)| *due <= now) {
            while left_bytes > 0 {
                let slabs = slabs.as_deref_mut();
                left_bytes -=
                    self.socket.receive(&mut self.connection, slabs, now, left_bytes, drop).unwrap();
            }
        }
    }

    fn send(&mut self, peer: &mut Self, mut room_bytes: usize, now: Instant, due: Instant) {
        self.ready.collect(|channel| {
            self.connection.on_flushed(channel as u64);
            self.connection.on_consumed(channel as u64, now);
        });
        while room_bytes > 0 && self.connection.wants_to_send() {
            let before_bytes = peer.socket.unread_bytes();
            self.socket.send(&mut self.connection, &mut peer.socket, room_bytes);
            let len = peer.socket.unread_bytes() - before_bytes;
            room_bytes -= len;
            peer.arrivals.push_back((due, len));
        }
    }
}

/// A gate of one channel.
pub struct Gate {
    pub reader: RemoteReader,
    /// How fast it reads.
    pub bytes_per_second: f64,
    /// When it has done with its current chunk.
    busy_until: Instant,
    pub read_bytes: u64,
}

impl Gate {
    /// What it holds of the node's memory: unread frames, and credit for more.
    pub fn window_bytes(&self) -> u64 {
        self.reader.queue().queued_bytes() + self.reader.queue().gauges().credit_bytes
    }

    fn read(&mut self, now: Instant, until: Instant) {
        self.busy_until = self.busy_until.max(now);
        while self.bytes_per_second > 0.0 && self.busy_until < until {
            let Some(chunk) = self.reader.advance() else { return };
            self.busy_until += Duration::from_secs_f64(chunk.len as f64 / self.bytes_per_second);
            self.read_bytes += chunk.len as u64;
        }
    }
}

/// Broadcasts as fast as it can, while it is not idle.
pub struct Producer {
    writer: Writer,
    pub is_idle: bool,
}

pub struct Link {
    pub round_trip: Duration,
    pub bytes_per_second: f64,
    pub lender: Arc<Lender>,
    pub max_window_bytes: Option<usize>,
    pub slabs: SlabPool,
    pub producers: Vec<Producer>,
    pub gates: Vec<Gate>,
    sender: End,
    receiver: End,
    record: Vec<u8>,
    now: Instant,
}

impl Link {
    /// The receiving node has the memory of the default budget.
    pub fn new(round_trip_ms: u64, megabytes_per_second: u32) -> Self {
        Self::with_budget(round_trip_ms, megabytes_per_second, 256 << 20)
    }

    pub fn with_budget(round_trip_ms: u64, megabytes_per_second: u32, budget_bytes: usize) -> Self {
        let lender = Lender::new(budget_bytes);
        Self {
            round_trip: Duration::from_millis(round_trip_ms),
            bytes_per_second: f64::from(megabytes_per_second) * 1e6,
            slabs: SlabPool::new(&lender, 1 << 20, SLABS, false).unwrap(),
            lender,
            max_window_bytes: None,
            producers: Vec::new(),
            gates: Vec::new(),
            sender: End::new(),
            receiver: End::new(),
            record: framed(&[7; RECORD_BYTES], None, SMALL.alignment),
            now: Instant::now(),
        }
    }

    pub fn set_record_bytes(&mut self, len: usize) {
        self.record = framed(&vec![7; len], None, SMALL.alignment);
    }

    /// Adds a producer, and `count` gates that read it at this rate. Returns the number of the first.
    pub fn open(&mut self, count: usize, bytes_per_second: f64) -> usize {
        let config = PoolConfig {
            subpartitions: count,
            slots: 128,
            buffer_bytes: 132_480,
            buffers: 32,
            max_claim_bytes: 64 << 10,
            backlog_bytes: 3 << 20,
            ..SMALL
        };
        let (writer, first) = (Writer::create(config, FlushMode::Manual).unwrap(), self.gates.len());
        for (subpartition, channel) in (first..first + count).enumerate() {
            let ring = writer.shared().lend(subpartition, signal(&self.sender.ready, channel)).unwrap();
            let served = Outbound::new(ring.read(()), Arc::default());
            self.sender.connection.add_outbound(channel as u64, served);
            let (gate, io_thread) = (signal(&ready_set(1), 0), signal(&self.receiver.ready, channel));
            let (inbound, reader) =
                Inbound::new(gate, io_thread, GateCredit::new(&self.lender, self.max_window_bytes));
            self.receiver.connection.add_inbound(channel as u64, inbound);
            self.gates.push(Gate { reader, bytes_per_second, busy_until: self.now, read_bytes: 0 });
        }
        self.producers.push(Producer { writer, is_idle: false });
        first
    }

    /// What all gates hold beyond their minimums.
    pub fn borrowed_bytes(&self) -> u64 {
        self.gates.iter().map(|gate| gate.reader.queue().gauges().borrowed_bytes).sum()
    }

    /// The receiver gives the connection up.
    pub fn lose_connection(&mut self) {
        self.receiver = End::new();
    }

    /// Each end's heartbeat timer fires.
    pub fn tick(&mut self) {
        self.sender.connection.tick(self.now).unwrap();
        self.receiver.connection.tick(self.now).unwrap();
    }

    pub fn run(&mut self, round_trips: u32) {
        let step = self.round_trip / STEPS_PER_ROUND_TRIP;
        let room_bytes = (self.bytes_per_second * step.as_secs_f64()) as usize;
        for _ in 0..round_trips * STEPS_PER_ROUND_TRIP {
            let (now, due) = (self.now, self.now + self.round_trip / 2);
            for Producer { writer, .. } in self.producers.iter_mut().filter(|producer| !producer.is_idle) {
                while let Ok(mut claim) = writer.claim(Target::All, self.record.len()) {
                    claim.bytes().copy_from_slice(&self.record);
                    claim.commit();
                }
            }
            self.sender.receive(None, now);
            self.sender.send(&mut self.receiver, room_bytes, now, due);
            self.receiver.receive(Some(&mut self.slabs), now);
            self.gates.iter_mut().for_each(|gate| gate.read(now, now + step));
            self.receiver.send(&mut self.sender, room_bytes, now, due);
            self.now += step;
        }
    }

    /// The part of the link's rate that `gate` reads in the next ten round trips.
    pub fn share_of(&mut self, gate: usize) -> f64 {
        let before_bytes = self.gates[gate].read_bytes;
        self.run(10);
        (self.gates[gate].read_bytes - before_bytes) as f64
            / (10.0 * self.round_trip.as_secs_f64() * self.bytes_per_second)
    }
}
