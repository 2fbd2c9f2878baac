//! One run of a node: the real state machine, with queues in place of its threads.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_transport::proto::control::{Action, ConnectionId, Control, DialId, Input};
use tidegate_transport::proto::{ConnectionCommand, IoSignals};
use tidegate_transport::{
    Address, ChannelId, ChannelReader, ChannelSpec, Config, Error, ErrorExt, NodeState, SlabPool,
};
use tidegate_transport::{RetryPolicy, limits};

use super::network::Wire;
use crate::seeds::size;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    NotStarted,
    Running,
    /// It was shut down, and its application goes on.
    Stopped,
    Crashed,
}

enum Mail {
    Input(Input),
    /// Dropped in its turn, as the control thread drops the rings of a connection that is down.
    Discard(#[allow(dead_code)] Box<dyn Send>),
}

pub struct Node {
    /// A host runs one node at a time, and its addresses lead to that one.
    pub host: usize,
    pub life: Life,
    pub state: Arc<NodeState>,
    pub control: Control,
    pub signals: Arc<IoSignals>,
    pub slabs: Option<SlabPool>,
    /// Attempts to reach an address that have no outcome yet.
    pub dials: BTreeMap<DialId, Address>,
    mailbox: Arc<Mutex<VecDeque<Mail>>>,
    /// For the I/O thread. Without a command it closes the connection.
    io_commands: VecDeque<(ConnectionId, Option<ConnectionCommand>)>,
    entries: BTreeMap<usize, (ConnectionId, ChannelId)>,
}

impl Node {
    pub fn new(host: usize, rng: &mut Rng) -> Self {
        let config =
            Config { budget_bytes: limits::MIN_BUDGET_BYTES * (1 + size(rng, 7)), ..Config::default() };
        let state = NodeState::new(config, rng.u128(..), |_| Vec::new()).unwrap();
        let (slabs, slab_bytes) = (rng.usize(1..=8), (32 << 10) << size(rng, 2));
        let mut pool = (slabs > 1).then(|| SlabPool::new(&state.lender, slab_bytes, slabs, false).unwrap());
        pool.iter_mut().for_each(|pool| pool.set_most_whole_slabs(rng.usize(..3)));
        let signals = IoSignals::new(64).unwrap();
        Self {
            host,
            life: Life::NotStarted,
            control: Control::new(state.clone()),
            state,
            signals,
            slabs: pool,
            dials: BTreeMap::new(),
            mailbox: Arc::default(),
            io_commands: VecDeque::new(),
            entries: BTreeMap::new(),
        }
    }

    pub fn post(&self, input: Input) {
        self.mailbox.lock().unwrap().push_back(Mail::Input(input));
    }

    pub fn discard(&self, value: impl Send + 'static) {
        self.mailbox.lock().unwrap().push_back(Mail::Discard(Box::new(value)));
    }

    pub fn open_gate(
        &self,
        channels: Vec<ChannelSpec>,
        timeout: Duration,
    ) -> (Arc<tidegate_shm::ReadySet>, Vec<ChannelReader>) {
        let (initial_backoff, max_backoff) = (Duration::from_millis(1), Duration::from_millis(100));
        let policy = RetryPolicy {
            timeout,
            initial_backoff,
            max_backoff,
            check: None,
            reconnect: false,
            when_behind: Default::default(),
        };
        self.open_gate_with(channels, policy)
    }

    pub fn open_gate_with(
        &self,
        channels: Vec<ChannelSpec>,
        policy: RetryPolicy,
    ) -> (Arc<tidegate_shm::ReadySet>, Vec<ChannelReader>) {
        let mailbox = Arc::downgrade(&self.mailbox);
        let commands = Box::new(move |channel, command| {
            let mail = Mail::Input(Input::Command(channel, command));
            mailbox.upgrade().inspect(|mailbox| mailbox.lock().unwrap().push_back(mail));
        });
        let opened =
            self.state.open_gate(channels, policy, commands, |request| self.post(Input::Request(request)));
        opened.map(|(gate, readers)| (gate.ready().clone(), readers)).unwrap()
    }

    /// One turn of the control thread. False if it had nothing to do.
    pub fn run_control(&mut self, index: usize, wires: &mut [Wire], now: Instant) -> bool {
        if self.life == Life::NotStarted {
            return false;
        }
        let mail = self.mailbox.lock().unwrap().pop_front();
        let due =
            self.life == Life::Running && self.control.deadline().is_some_and(|deadline| deadline <= now);
        match mail {
            Some(Mail::Input(input)) if self.life == Life::Running => self.control.handle(now, input),
            Some(_) => {}
            None if due => {}
            None => return false,
        }
        if self.life == Life::Running {
            self.control.on_time(now);
            self.act(index, wires);
        }
        true
    }

    fn act(&mut self, index: usize, wires: &mut [Wire]) {
        while let Some(action) = self.control.next_action() {
            match action {
                Action::Dial(dial, address) => {
                    assert!(self.dials.insert(dial, address).is_none(), "a dial runs twice")
                }
                Action::CancelDial(dial) => _ = self.dials.remove(&dial),
                Action::Unix(id, message, enclosure) => {
                    let (wire, side) = find(wires, index, id);
                    wire.send_message(side, message, enclosure);
                }
                Action::Tcp(id, command) => self.io_commands.push_back((id, Some(command))),
                Action::Disconnect(id, _) => self.io_commands.push_back((id, None)),
            }
        }
    }

    /// The I/O thread takes its commands and signals. False if there were none.
    pub fn collect(&mut self, index: usize, wires: &mut [Wire], now: Instant) -> bool {
        let mut acted = !self.io_commands.is_empty();
        while let Some((id, command)) = self.io_commands.pop_front() {
            if let Some(
                ConnectionCommand::Receive { channel, entry, .. }
                | ConnectionCommand::Serve { channel, entry, .. },
            ) = command
            {
                self.entries.insert(entry, (id, channel));
            }
            let (wire, side) = find(wires, index, id);
            match (command, wire.protocol(side)) {
                (Some(command), Some(protocol)) => protocol.apply(command),
                (Some(command), None) => self.discard(command),
                (None, _) => wire.close(side, self),
            }
        }
        self.signals.ready.collect(|entry| {
            acted = true;
            let Some(&(id, channel)) = self.entries.get(&entry) else { return };
            let (wire, side) = find(wires, index, id);
            if let Some(protocol) = wire.protocol(side) {
                protocol.on_flushed(channel);
                protocol.on_consumed(channel, now);
            }
        });
        acted
    }

    /// Shuts down, or crashes. A shutdown handles what was posted before it, and writes what fits.
    pub fn stop(&mut self, index: usize, wires: &mut [Wire], now: Instant, life: Life) {
        if life == Life::Stopped {
            while self.run_control(index, wires, now) {}
            self.control.handle(now, Input::Stop(Error::shutdown()));
            self.act(index, wires);
            self.collect(index, wires, now);
        }
        for wire in wires.iter_mut() {
            let Some(side) = wire.nodes.iter().position(|&node| node == index) else { continue };
            if let Some(protocol) = wire.protocol(side).filter(|_| life == Life::Stopped) {
                protocol.close("its node shut down");
                wire.send(side, usize::MAX);
            }
            wire.close(side, self);
        }
        self.life = life;
        self.dials.clear();
        self.io_commands.clear();
        self.control = Control::new(self.state.clone());
    }

    /// Once every channel is over and nothing is kept.
    pub fn check_all_returned(self) {
        assert!(
            self.dials.is_empty() && self.control.deadline().is_none(),
            "a timer or a dial outlived its request"
        );
        assert!(self.slabs.is_none_or(|slabs| slabs.pinned_bytes() == 0), "a slab leaked");
        drop(self.control);
        assert_eq!(self.state.lender.used_bytes(), 0, "a part of the budget leaked");
    }
}

/// The connection that `node` knows as `id`, and its side of it.
fn find(wires: &mut [Wire], node: usize, id: ConnectionId) -> (&mut Wire, usize) {
    let found = wires.iter_mut().find_map(|wire| {
        let side = (0..2).find(|&side| wire.nodes[side] == node && wire.ids[side] == id)?;
        Some((wire, side))
    });
    found.expect("an action names a connection that never was")
}
