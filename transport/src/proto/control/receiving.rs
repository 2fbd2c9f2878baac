//! Setting up the receiving end of a TCP channel, with its share of the node's credit.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tidegate_shm::Signal;

use crate::proto::{CreditPool, CreditShare, Inbound, IoSignals, RemoteReader};
use crate::{ChannelHandle, NodeState};

pub(super) struct Receiving {
    credit: Arc<CreditPool>,
    /// By gate.
    shares: HashMap<u64, Weak<CreditShare>>,
}

impl Receiving {
    pub(super) fn new(node: &NodeState) -> Self {
        let credit = CreditPool::of_budget(node.budget.clone(), node.config.max_window_bytes);
        Self { credit, shares: HashMap::default() }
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
        self.credit.lent_bytes()
    }

    fn share(&mut self, gate: u64) -> Arc<CreditShare> {
        let Self { credit, shares } = self;
        shares.get(&gate).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = credit.share();
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(gate, Arc::downgrade(&share));
            share
        })
    }
}
