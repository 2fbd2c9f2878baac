//! Setting up the receiving end of a TCP channel, with its share of the node's credit.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tidegate_shm::Signal;

use crate::node::budget::Use;
use crate::proto::{CreditPool, CreditShare, Inbound, IoSignals, RemoteReader};
use crate::{ChannelHandle, Charge, NodeState};

pub(super) struct Receiving {
    node: Arc<NodeState>,
    /// Made for the first TCP channel.
    credit: Option<(Arc<CreditPool>, Charge)>,
    /// By gate.
    shares: HashMap<u64, Weak<CreditShare>>,
}

impl Receiving {
    pub(super) fn new(node: Arc<NodeState>) -> Self {
        Self { node, credit: None, shares: HashMap::default() }
    }

    /// The I/O thread's end of `channel`, and the gate's. The gate raises `io_thread` when credit is due.
    pub(super) fn open(
        &mut self,
        channel: &ChannelHandle,
        io_thread: Signal,
        signals: &IoSignals,
    ) -> (Inbound, RemoteReader) {
        Inbound::new(channel.signal.clone(), io_thread, self.share(channel.gate.id), signals.pins.clone())
    }

    pub(super) fn lent_credit_bytes(&self) -> usize {
        self.credit.as_ref().map_or(0, |(pool, _)| pool.lent_bytes())
    }

    fn share(&mut self, gate: u64) -> Arc<CreditShare> {
        let Self { node, credit, shares } = self;
        shares.get(&gate).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (pool, _) = credit.get_or_insert_with(|| {
                let charge = node.budget.charge(Use::Receiving, |_| node.budget.total_bytes() / 16);
                (CreditPool::new(charge.bytes()), charge)
            });
            let share = pool.share();
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(gate, Arc::downgrade(&share));
            share
        })
    }
}
