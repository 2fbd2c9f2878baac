//! Sizes each channel's data in flight to what its consumer gets through in a target time.

use std::time::{Duration, Instant};

use super::by_channel::put;

/// Every channel may always have this much in flight, so that a rate can still be measured.
pub(super) const MIN_LIMIT_BYTES: usize = 2048;
const MIN_SAMPLE_PERIOD: Duration = Duration::from_millis(1);
const MAX_SAMPLE_PERIOD: Duration = Duration::from_millis(50);
/// A limit moves only by more than one part in this many: each move is a message to a producer.
const HYSTERESIS: usize = 8;

#[derive(Clone, Debug)]
struct ChannelRate {
    unsampled_bytes: usize,
    bytes_per_second: f64,
    limit_bytes: usize,
}

const NEW_CHANNEL: ChannelRate =
    ChannelRate { unsampled_bytes: 0, bytes_per_second: 0.0, limit_bytes: MIN_LIMIT_BYTES };

/// Limits start at the minimum. A channel that its limit holds back carries one limit's worth per
/// round trip, so each sample multiplies that limit by about `target / round trip`.
#[derive(Debug)]
pub(super) struct Debloater {
    target: Duration,
    period: Duration,
    sampled: Instant,
    channels: Vec<ChannelRate>,
}

impl Debloater {
    pub fn new(channels: usize, target: Duration, now: Instant) -> Self {
        let period = (target / 4).clamp(MIN_SAMPLE_PERIOD, MAX_SAMPLE_PERIOD);
        Self { target, period, sampled: now, channels: vec![NEW_CHANNEL; channels] }
    }

    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.channels, channel, NEW_CHANNEL);
    }

    pub fn limit_bytes(&self, channel: usize) -> usize {
        self.channels[channel].limit_bytes
    }

    /// The application has got through this many more bytes of the channel.
    pub fn consumed(&mut self, channel: usize, bytes: usize) {
        self.channels[channel].unsampled_bytes += bytes;
    }

    /// Takes a sample if one is due, and says whether any limit moved.
    pub fn sample(&mut self, now: Instant) -> bool {
        let elapsed = now.saturating_duration_since(self.sampled);
        if elapsed < self.period {
            return false;
        }
        self.sampled = now;

        // An exponential average over about eight periods, however unevenly the samples come.
        let weight = 1.0 - (-elapsed.div_duration_f64(8 * self.period)).exp();
        let mut total = 0.0;
        for channel in &mut self.channels {
            let rate = std::mem::take(&mut channel.unsampled_bytes) as f64 / elapsed.as_secs_f64();
            channel.bytes_per_second += weight * (rate - channel.bytes_per_second);
            total += channel.bytes_per_second;
        }

        // A channel with a small limit measures a small rate, so without this floor it would stay small.
        let fair_share = total / self.channels.len() as f64;
        let mut moved = false;
        for channel in &mut self.channels {
            let wanted = channel.bytes_per_second.max(fair_share) * self.target.as_secs_f64();
            let wanted = (wanted as usize).max(MIN_LIMIT_BYTES);
            if wanted.abs_diff(channel.limit_bytes) > channel.limit_bytes / HYSTERESIS {
                channel.limit_bytes = wanted;
                moved = true;
            }
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: Duration = Duration::from_millis(100);
    const ROUND_TRIP: Duration = Duration::from_millis(1);

    /// Each channel moves what the consumer wants of it, but at most its limit per round trip.
    fn run(debloater: &mut Debloater, now: &mut Instant, round_trips: u32, rates: &[usize]) {
        for _ in 0..round_trips {
            for (channel, bytes_per_second) in rates.iter().enumerate() {
                let bytes = debloater.limit_bytes(channel).min(bytes_per_second / 1000);
                debloater.consumed(channel, bytes);
            }
            *now += ROUND_TRIP;
            debloater.sample(*now);
        }
    }

    #[track_caller]
    fn assert_near(actual: usize, expected: usize) {
        assert!(actual.abs_diff(expected) <= expected / 6, "{actual} is not near {expected}");
    }

    #[test]
    fn the_limit_follows_the_rate_down_and_up_again() {
        let mut now = Instant::now();
        let mut debloater = Debloater::new(2, TARGET, now);
        for rate in [500_000_000, 100_000, 500_000_000] {
            run(&mut debloater, &mut now, 3000, &[rate, rate]);
            assert_near(debloater.limit_bytes(1), rate / 10);
        }
    }

    #[test]
    fn quiet_siblings_do_not_throttle_a_busy_channel() {
        let mut now = Instant::now();
        let mut debloater = Debloater::new(100, TARGET, now);
        run(&mut debloater, &mut now, 2000, &[100_000_000]);
        assert_near(debloater.limit_bytes(0), 10_000_000);
        assert_near(debloater.limit_bytes(99), 100_000);
    }

    #[test]
    fn a_long_stall_leaves_the_minimum() {
        let mut now = Instant::now();
        let mut debloater = Debloater::new(1, TARGET, now);
        run(&mut debloater, &mut now, 1000, &[100_000_000]);
        assert!(debloater.sample(now + Duration::from_secs(60)));
        assert_eq!(debloater.limit_bytes(0), MIN_LIMIT_BYTES);
    }
}
