//! Setting up the receiving end of a TCP channel, which borrows credit together with its gate's others.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tidegate_shm::Signal;

use crate::proto::{GateCredit, Inbound, RemoteReader};
use crate::{ChannelHandle, NodeState};

pub(super) struct Receiving {
    node: Arc<NodeState>,
    gates: HashMap<u64, Weak<GateCredit>>,
}

impl Receiving {
    pub(super) fn new(node: &Arc<NodeState>) -> Self {
        Self { node: node.clone(), gates: HashMap::default() }
    }

    /// The I/O thread's end of `channel`, and the gate's. The gate raises `io_thread` when credit is due.
    pub(super) fn open(&mut self, channel: &ChannelHandle, io_thread: Signal) -> (Inbound, RemoteReader) {
        let Self { node, gates } = self;
        let credit = gates.get(&channel.gate.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let credit = GateCredit::new(&node.lender, node.config.max_window_bytes);
            gates.retain(|_, credit| credit.strong_count() > 0);
            gates.insert(channel.gate.id, Arc::downgrade(&credit));
            credit
        });
        Inbound::new(channel.signal.clone(), io_thread, credit)
    }
}
