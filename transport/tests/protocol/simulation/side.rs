//! One of the two nodes' I/O threads, and the bytes that are on their way to it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tidegate_shm::{ReadySet, SlabPool};
use tidegate_transport::proto::message::Message;
use tidegate_transport::proto::{Connection, CreditPool, CreditShare, RecvBuffer};

use crate::parts::{gathered, ready_set};
use crate::seeds::{one_in, size};

pub const LIVENESS_TIMEOUT: Duration = Duration::from_secs(10);
pub const MOST_CHANNELS: usize = 9;

pub struct Side {
    /// `None` once it has failed.
    pub connection: Option<Connection>,
    /// Entry `n` is channel `n`, which is either served or received here.
    pub ready: Arc<ReadySet>,
    pub credit: Arc<CreditPool>,
    pub credit_bytes: usize,
    pub gates: Vec<Arc<CreditShare>>,
    pub pins: Arc<AtomicUsize>,
    pub incoming: VecDeque<u8>,
    /// The virtual time at which it last read something.
    pub heard_at: Duration,
    socket_bytes: usize,
    slabs: Option<SlabPool>,
    recv_buffer: RecvBuffer,
}

impl Side {
    pub fn new(rng: &mut Rng) -> Self {
        let credit_bytes = if one_in(rng, 4) { 0 } else { 1024 * size(rng, 12) };
        let credit = CreditPool::new(credit_bytes);
        let (slabs, slab_bytes) = (rng.usize(1..=8), (32 << 10) << size(rng, 2));
        Self {
            connection: Some(Connection::new("peer".into(), LIVENESS_TIMEOUT, LIVENESS_TIMEOUT)),
            ready: ready_set(MOST_CHANNELS),
            gates: (0..rng.usize(1..=2)).map(|_| credit.share()).collect(),
            credit,
            credit_bytes,
            pins: Arc::new((slabs / 2).into()),
            incoming: VecDeque::new(),
            heard_at: Duration::ZERO,
            socket_bytes: 512 << rng.u32(..10),
            slabs: (slabs > 1).then(|| SlabPool::new(slabs, slab_bytes, false).unwrap()),
            recv_buffer: RecvBuffer::default(),
        }
    }

    pub fn tell(&mut self, message: &Message) {
        self.connection.iter_mut().for_each(|connection| connection.send_message(message));
    }

    /// Takes signals, and writes up to `most_bytes` to `peer`. False if there was nothing to do.
    pub fn send(&mut self, peer: &mut Self, most_bytes: usize) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        self.ready.collect(|channel| {
            connection.on_flushed(channel as u64);
            connection.on_consumed(channel as u64);
        });
        let room_bytes = most_bytes.min(peer.socket_bytes - peer.incoming.len());
        if !connection.wants_to_send() {
            return false;
        }
        let write = |slices: &[io::IoSlice<'_>]| {
            let bytes = gathered(slices, room_bytes);
            peer.incoming.extend(&bytes);
            if bytes.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(bytes.len()) }
        };
        connection.send(write).unwrap().is_ok()
    }

    /// Reads up to `most_bytes`. `None` if there was nothing to read.
    pub fn receive(&mut self, most_bytes: usize) -> Option<Vec<Message>> {
        let connection = self.connection.as_mut().filter(|_| !self.incoming.is_empty())?;
        let (space, _) = self.recv_buffer.space(self.slabs.as_mut().filter(|_| connection.is_receiving()));
        let len = space.len().min(most_bytes).min(self.incoming.len());
        assert!(len > 0, "the recv_buffer has no space");
        self.incoming.read_exact(&mut space[..len]).unwrap();
        self.recv_buffer.filled(len);
        let mut messages = Vec::new();
        connection
            .receive(&mut self.recv_buffer, self.slabs.as_ref(), |message, _| messages.push(message))
            .unwrap();
        Some(messages)
    }

    /// Once every channel is over and nothing is kept.
    pub fn check_all_returned(self) {
        assert_eq!(self.credit.lent_bytes(), 0, "credit leaked");
        drop(self.recv_buffer);
        if let Some(slabs) = self.slabs {
            assert_eq!(slabs.free_slabs(), slabs.slabs(), "a slab leaked");
            assert_eq!(self.pins.load(Relaxed), slabs.slabs() / 2, "a slab's pin leaked");
        }
    }
}
