//! A healthy channel opens beside others that are stalled, idle or hoarding, and must get its share.

use tidegate_transport::ChannelSpec;

use super::World;
use super::consumer::Consumer;
use super::producer::Producer;
use super::setup::{LONG_TIMEOUT, addresses_of, partition_name};

/// What a channel carries in one burst.
const BURST_BYTES: usize = 192 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Habit {
    /// Its gate never reads.
    Stalled,
    /// Its gate reads one burst at full speed, and stops with all the credit that this has earned it.
    Stopped,
    /// Its producer writes nothing.
    Idle,
    /// Its gate keeps every chunk that it can.
    Hoarding,
}

impl World<'_> {
    /// Whatever its neighbours hold, a gate of one channel gets its portion of what they leave.
    pub(super) fn check_share_beside_neighbours(&mut self) {
        let running = Vec::from_iter((0..self.nodes.len()).filter(|&node| self.is_running(node)));
        let &[from, to] = &running[..] else { return };
        // Credit must follow the budget that this frees.
        self.ballast.clear();
        self.settle(false);
        for _ in 0..self.rng.usize(1..10) {
            let habits = [Habit::Stalled, Habit::Stopped, Habit::Stopped, Habit::Idle, Habit::Hoarding];
            let habit = habits[self.rng.usize(..habits.len())];
            let Some(channel) = self.open_channel(from, to) else { return };
            self.consumers[channel].hoards = habit == Habit::Hoarding;
            if matches!(habit, Habit::Stopped | Habit::Hoarding) {
                self.burst();
            }
            if matches!(habit, Habit::Stopped | Habit::Stalled) {
                self.consumers[channel].set_paused(true);
                self.burst();
            }
            let borrowed_bytes = self.consumers[channel].handle.gauges().borrowed_bytes;
            assert!(habit != Habit::Idle || borrowed_bytes == 0, "an idle channel has borrowed credit");
        }
        let Some(healthy) = self.open_channel(from, to) else { return };
        let lender = self.nodes[to].state.lender.clone();
        let before_bytes = lender.allowance(0, usize::MAX, 1);
        self.burst();
        // Its own frames take slabs, and other channels may still be running.
        let due_bytes = before_bytes.min(lender.allowance(0, usize::MAX, 1)) as u64 / 2;
        let borrowed_bytes = self.consumers[healthy].handle.gauges().borrowed_bytes;
        // A channel gets no more than it has shown a need for.
        let read_bytes = self.consumers[healthy].counts.bytes;
        assert!(read_bytes > 0, "a healthy channel made no progress");
        assert!(
            borrowed_bytes >= due_bytes.min(read_bytes / 2),
            "a healthy channel has {borrowed_bytes} of the {due_bytes} bytes that are due"
        );
        self.seen.crowded += usize::from((1..read_bytes / 2).contains(&due_bytes));
    }

    /// A new partition, and a new gate that reads it over TCP. `None` if a fault gets in the way.
    fn open_channel(&mut self, from: usize, to: usize) -> Option<usize> {
        let (producer, channel) = (self.producers.len(), self.consumers.len());
        self.producers.push(Producer::on_demand(from, &mut self.rng));
        let (ready, mut readers) =
            self.nodes[to].open_gate(vec![ChannelSpec::new(None, partition_name(producer), 0)], LONG_TIMEOUT);
        let [address, ..] = addresses_of(self.nodes[from].host);
        self.gates.push((channel, ready));
        self.consumers.push(Consumer::new(to, Some((producer, 0)), address, LONG_TIMEOUT, readers.remove(0)));
        self.publish(producer);
        self.locate(channel);
        self.settle(false);
        if !self.consumers[channel].is_open() {
            // A failed dial is repeated after a wait.
            self.tick();
            self.settle(false);
        }
        self.consumers[channel].is_open().then_some(channel)
    }

    /// The newest producer writes, until nothing moves any more.
    fn burst(&mut self) {
        self.producers.last_mut().expect("one was just opened").allow(BURST_BYTES);
        self.settle(true);
    }
}
