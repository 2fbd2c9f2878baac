//! What must hold at each step, at each ending, and when the run is over.
//!
//! Each delivery is the next thing written, byte for byte and aligned. No credit is made up, and the pool counts every
//! buffer that a reader holds. All that silent writers committed arrives, and each barrier is announced to paused
//! consumers. A silent peer is lost within the timeout, and a slow one never is. At the end every channel has ended,
//! kept bytes are unchanged, and all buffers, slabs and credit are back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidegate_transport::proto::MIN_CREDIT_BYTES;
use tidegate_transport::{Address, ChannelSpec, EndReason, ErrorKind, Transport};

use super::World;
use super::consumer::Consumer;
use super::network::{Ends, Path};
use super::node::{Life, Node};
use super::producer::Producer;
use super::setup::partition_name;
use crate::parts::EVENT_OVERDRAFT_BYTES;

impl World<'_> {
    /// The open channels that no fault can have touched, with their producers and subpartitions.
    fn healthy(&self) -> impl Iterator<Item = (&Consumer, &Producer, usize)> {
        self.consumers.iter().filter(|consumer| consumer.is_open()).filter_map(|consumer| {
            let (producer, subpartition) = consumer.source.expect("a request for nothing was granted");
            let untouched = consumer.handle.transport() != Some(Transport::Tcp)
                || consumer.located.is_some_and(|(_, faults)| faults == self.faults);
            let healthy = untouched && self.is_running(consumer.node) && self.is_writing(producer);
            healthy.then_some((consumer, &self.producers[producer], subpartition))
        })
    }

    /// Nobody reads until credit and pools are used up. Barriers must still be announced.
    pub(super) fn check_barriers_overtake(&mut self) {
        self.consumers.iter_mut().for_each(|consumer| consumer.set_paused(true));
        self.settle(true);
        let starved = self.healthy().filter(|(consumer, producer, subpartition)| {
            consumer.handle.transport() == Some(Transport::Tcp)
                && producer.ended.is_none()
                && producer.writer.shared().gauge(*subpartition).queued_bytes() > 0
        });
        self.seen.overtaken += starved.count();
        for index in 0..self.producers.len() {
            if self.is_writing(index) {
                self.producers[index].checkpoint(&mut self.rng);
            }
        }
        self.settle(false);
        for (_, producer, subpartition) in self.healthy() {
            assert!(producer.owed[subpartition].announcements.is_empty(), "a barrier was not announced");
        }
        self.consumers.iter_mut().for_each(|consumer| consumer.set_paused(false));
    }

    /// The writers make no more calls. What they wrote must arrive, whatever a sibling does.
    pub(super) fn check_silent_writers(&mut self) {
        self.settle(false);
        for (_, producer, subpartition) in self.healthy().filter(|(consumer, ..)| !consumer.paused) {
            assert!(
                !producer.flushes_itself || producer.owed[subpartition].items.is_empty(),
                "a record is stuck"
            );
        }
    }

    pub(super) fn check_conservation(&self) {
        let mut floating_bytes = vec![0; self.nodes.len()];
        for (consumer, producer, subpartition) in self.healthy() {
            let writer = producer.writer.shared();
            assert!(
                writer.gauge(subpartition).queued_bytes() <= writer.used_bytes(),
                "a lent buffer is free"
            );
            if consumer.handle.transport() != Some(Transport::Tcp) {
                continue;
            }
            let (gauges, status) =
                (consumer.handle.gauges(), &producer.partition.as_ref().unwrap().subpartitions[subpartition]);
            assert!(
                status.credit_bytes.load(Relaxed) <= gauges.credit_bytes,
                "the sender has more than was granted"
            );
            let own_bytes =
                MIN_CREDIT_BYTES + if gauges.credit_bytes == 0 { EVENT_OVERDRAFT_BYTES } else { 0 };
            floating_bytes[consumer.node] +=
                (gauges.credit_bytes + gauges.queued_bytes).saturating_sub(own_bytes);
        }
        for (node, floating_bytes) in self.nodes.iter().zip(floating_bytes) {
            assert!(floating_bytes <= node.state.lender.used_bytes() as u64, "credit was made up");
        }
    }

    /// A channel has just ended for its gate. Whatever the reason, something must have called for it.
    pub(super) fn check_ending(&mut self, channel: usize) {
        let consumer = &self.consumers[channel];
        let overdue = consumer.located.is_some_and(|(at, _)| self.now >= at + consumer.timeout);
        let name = match consumer.handle.end_reason().expect("a closed channel has no ending") {
            EndReason::Finished => consumer.handle.transport().unwrap().to_string(),
            EndReason::Broken(error) => {
                let justified = match error.kind() {
                    ErrorKind::Shutdown => self.nodes[consumer.node].life == Life::Stopped,
                    // A request that is repeated on a new connection may have been granted on the old one.
                    ErrorKind::PeerLost | ErrorKind::Denied | ErrorKind::AlreadyConsumed
                        if self.faults > 0 =>
                    {
                        true
                    }
                    ErrorKind::AlreadyConsumed => consumer.source.is_none(),
                    ErrorKind::PartitionNotFound => overdue || consumer.source.is_none(),
                    ErrorKind::Unreachable => overdue,
                    _ => false,
                };
                assert!(justified, "a channel failed for no reason: {error}");
                format!("{:?}", error.kind())
            }
            reason => format!("{reason:?}"),
        };
        *self.seen.endings.entry(name).or_default() += 1;
    }

    /// Everything must end, with kept records still kept and small windows still set.
    pub(super) fn drain(mut self) {
        self.producers.iter_mut().for_each(|producer| producer.awaits_demand = false);
        (0..self.producers.len()).for_each(|producer| self.publish(producer));
        for channel in 0..self.consumers.len() {
            self.locate(channel);
            let consumer = &mut self.consumers[channel];
            consumer.set_paused(false);
            if consumer.window == Some(0) {
                consumer.set_window(None);
            }
        }
        self.settle_with_time();
        self.cancel_unclaimed();
        self.settle(true);
        for consumer in &mut self.consumers {
            let (source, transport) = (consumer.source, consumer.handle.transport());
            assert!(consumer.reader.is_none(), "{source:?} did not drain over {transport:?}");
            (0..consumer.kept.len()).for_each(|_| consumer.drop_kept(0));
        }
        self.ballast.clear();
        self.settle(true);
        (0..self.consumers.len()).for_each(|channel| self.check_writers_view(channel));
        for producer in
            self.producers.iter_mut().filter(|producer| self.nodes[producer.node].life == Life::Running)
        {
            assert!(producer.done, "a writer still waits");
            (0..producer.config.subpartitions)
                .for_each(|subpartition| _ = producer.writer.has_reader(subpartition));
            assert_eq!(producer.writer.shared().used_bytes(), 0, "a buffer leaked");
            assert_eq!(
                producer.partition.as_ref().map(Arc::strong_count),
                Some(1),
                "a partition is still served"
            );
        }
        drop((self.wires, self.consumers));
        self.nodes.into_iter().for_each(Node::check_all_returned);
    }

    /// Lets time pass until no connection is silent and no request waits.
    fn settle_with_time(&mut self) {
        loop {
            self.settle(true);
            let is_silent = |wire: &super::Wire| {
                matches!(wire.ends, Ends::Tcp(_, Path::Silent)) && (wire.is_open(0) || wire.is_open(1))
            };
            if self.wires.iter().any(is_silent) {
                self.tick();
                continue;
            }
            let Some(deadline) = self.nodes.iter().filter_map(|node| node.control.deadline()).min() else {
                return;
            };
            // The heartbeats of this time are left out.
            let leap = deadline.saturating_duration_since(self.now);
            self.now += leap;
            for wire in &mut self.wires {
                if let Ends::Tcp(ends, _) = &mut wire.ends {
                    ends.iter_mut().for_each(|end| end.heard_at += leap);
                }
            }
        }
    }

    /// A writer waits for ever for a consumer whose request never reached it, so one comes and leaves.
    fn cancel_unclaimed(&mut self) {
        for (index, producer) in
            self.producers.iter().enumerate().filter(|(index, _)| self.is_writing(*index))
        {
            let statuses = producer.partition.as_ref().unwrap().subpartitions.iter().enumerate();
            let unclaimed = statuses.filter(|(_, status)| status.consumer.get().is_none());
            let channels = unclaimed.map(|(subpartition, _)| {
                ChannelSpec::new(Some(Address::this_node()), partition_name(index), subpartition)
            });
            self.nodes[producer.node].open_gate(channels.collect(), Duration::MAX);
        }
    }

    /// The writer's account of a channel must agree with its gate's.
    fn check_writers_view(&mut self, channel: usize) {
        let consumer = &self.consumers[channel];
        let Some((producer, subpartition)) = consumer.source else { return };
        let producer = &mut self.producers[producer];
        let Some(partition) = &producer.partition else { return };
        let _ = producer.writer.has_reader(subpartition);
        let released = producer.writer.is_all_released(subpartition);
        let got_ending = producer.ended.as_ref().is_some_and(|all| all.contains(&subpartition));
        let acknowledged =
            got_ending && (released || partition.subpartitions[subpartition].ending.is_finished());
        let finished = matches!(consumer.handle.end_reason(), Some(EndReason::Finished));
        assert!(!acknowledged || finished, "a cut stream looks finished to its writer");
        assert!(acknowledged || !finished || self.faults > 0, "an ending was not acknowledged");
        match self.nodes[producer.node].life {
            Life::Stopped => {
                assert_eq!(partition.check_running().map_err(|error| error.kind()), Err(ErrorKind::Shutdown))
            }
            Life::Running if !acknowledged => {
                let error = partition.why_closed(&mut producer.writer, subpartition);
                let justified = match error.kind() {
                    ErrorKind::Cancelled => !finished,
                    kind => kind == ErrorKind::PeerLost && self.faults > 0,
                };
                assert!(justified, "a writer failed for no reason: {error}");
            }
            _ => {}
        }
    }
}
