//! Making one gate of several.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use tidegate_transport::{Error, ErrorExt, Result};

use super::channels::Channels;
use super::opener::Opener;
use super::signals::Signals;
use super::table::ChannelStatus;
use super::{Gate, check_channel_count};
use crate::Wait;
use crate::metrics::probe::{ChannelProbe, GateProbes};

/// What a gate is made of, whether it is opened or is a union.
pub(super) struct GateParts {
    pub(super) channels: Channels,
    pub(super) statuses: VecDeque<ChannelStatus>,
    pub(super) unacknowledged: Option<Vec<usize>>,
    /// The names of the gates that were opened, in order.
    pub(super) names: VecDeque<String>,
    pub(super) probes: VecDeque<Arc<ChannelProbe>>,
    /// The node's list, in which its metrics show the gate.
    pub(super) list: GateProbes,
    pub(super) signals: Signals,
    pub(super) opener: Opener,
    pub(super) keep_open: bool,
    pub(super) wait: Wait,
}

impl GateParts {
    fn of(mut gate: Gate) -> Self {
        let opener = gate.members.take_opener();
        gate.end_loan();
        gate.admit_all();
        let (list, probe) = (gate.probe.list.clone(), gate.probe.probe.clone());
        drop(gate.probe);
        let (names, probes) = probe.into_parts();
        let (channels, waiter, mut members) =
            (gate.channels.into_inner(), gate.waiter.into_inner(), gate.members.into_inner());
        let (signals, wait) = (waiter.signals, waiter.wait);
        let (keep_open, unacknowledged) = (members.keep_open, members.unacknowledged.take());
        let statuses = members.into_statuses();
        Self { channels, statuses, unacknowledged, names, probes, list, signals, opener, keep_open, wait }
    }

    /// It allocates in proportion to the smaller side.
    fn join(mut self, right: Self) -> io::Result<Self> {
        if let Some(ended) = right.unacknowledged {
            let numbers = ended.into_iter().map(|channel| channel + self.channels.len());
            self.unacknowledged.get_or_insert_default().extend(numbers);
        }
        Ok(Self {
            signals: Signals::union(self.signals, self.channels.len(), right.signals)?,
            channels: self.channels.join(right.channels),
            statuses: concat(self.statuses, right.statuses),
            names: concat(self.names, right.names),
            probes: concat(self.probes, right.probes),
            keep_open: self.keep_open || right.keep_open,
            wait: if right.wait == Wait::Spin { Wait::Spin } else { self.wait },
            ..self
        })
    }
}

/// Moves the items of the shorter queue.
pub(super) fn concat<T>(mut left: VecDeque<T>, mut right: VecDeque<T>) -> VecDeque<T> {
    if left.len() >= right.len() {
        left.append(&mut right);
        return left;
    }
    left.into_iter().rev().for_each(|item| right.push_front(item));
    right
}

impl Gate {
    /// Reads several gates, or unions, as one. Each one's channels are numbered after those of the
    /// gates before it. It spins if any of them does. A union of one is that gate itself.
    ///
    /// A member's [`readiness_fd`](Self::readiness_fd) goes on to serve the whole union. If several
    /// members have one, watch them all.
    ///
    /// ```
    /// # use tidegate::{Address, Gate, Node};
    /// # let (node, here) = (Node::builder().start()?, Address::this_node());
    /// let left = node.gate().channel(&here, "a", 0).channel(&here, "b", 0).open()?;
    /// let right = node.gate().channel(&here, "c", 0).open()?;
    /// let union = Gate::union([left, right])?;
    /// assert_eq!(union.metrics().channels[2].partition, "c");
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn union(gates: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut gates = Vec::from_iter(gates);
        gates.iter().try_for_each(Self::check_origin)?;
        if gates.len() <= 1 {
            return gates.pop().ok_or_else(|| Error::invalid("a union needs at least one gate"));
        }
        check_channel_count(gates.iter().map(Self::channels).sum::<usize>().max(gates.len()))?;
        let mut members = gates.into_iter().map(GateParts::of);
        let first = members.next().expect("there are several");
        let parts = members.try_fold(first, GateParts::join);
        let union = Self::new(parts.map_err(|error| Error::os("open a union", &error))?);
        if union.waiter.signals.is_watched() {
            // The event loop's next read arms the descriptor for the new members too.
            union.waiter.signals.doorbell().ring_always();
        }
        Ok(union)
    }
}
