//! What each thread of a test does while it is measured.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use tidegate::{Gate, Item, Partition, Records};

use super::payload::{self, Checker, Damaged, Writer};
use super::protocol::{Reply, Role, Task};

/// How much a producer writes between two looks at the stop flag.
const PRODUCE_BATCH_BYTES: usize = 256 * 1024;
/// How much a paced sender that has fallen behind writes between two looks for answers.
const PACED_BATCH_BYTES: usize = 256 * 1024;
/// The most that a paced sender leaves unanswered, so that both ends never block in a write at once.
const PACED_WINDOW_BYTES: usize = 2 * 1024 * 1024;
/// A paced sender wakes this long before a record is due, so that the timer's lateness is not measured.
const WAKE_EARLY: Duration = Duration::from_micros(250);
const MAX_SLEEP: Duration = Duration::from_millis(100);

pub fn new_histogram() -> Histogram<u64> {
    Histogram::new_with_max(3600 * 1_000_000_000, 3).expect("these bounds are valid")
}

/// Where a worker's threads leave their results. The atomics order no other memory.
pub struct Meter {
    pub stop: AtomicBool,
    /// The records read. A worker has at most one consumer, so a plain store updates it.
    pub consumed: OwnLine<AtomicU64>,
    round_trips: Mutex<Histogram<u64>>,
}

#[repr(align(128))]
pub struct OwnLine<T>(pub T);

impl Meter {
    pub fn new() -> Self {
        Self {
            stop: AtomicBool::new(false),
            consumed: OwnLine(AtomicU64::new(0)),
            round_trips: Mutex::new(new_histogram()),
        }
    }

    pub fn round_trips(&self) -> MutexGuard<'_, Histogram<u64>> {
        self.round_trips.lock().expect("recording does not panic")
    }
}

/// A task with its partition and gate open.
pub struct Ends {
    pub task: Task,
    pub partition: Option<Partition>,
    pub gate: Option<Gate>,
}

impl Ends {
    /// Sends an empty record on every output and awaits one on every input.
    pub fn greet(&mut self) -> Result<()> {
        if let Some(partition) = &mut self.partition {
            for subpartition in 0..self.task.subpartitions {
                partition.write(subpartition, "")?;
            }
            partition.flush();
        }
        if let Some(gate) = &mut self.gate {
            for _ in 0..gate.channels() {
                with_records(gate, |_| Ok(()))?.context("the other end left during set-up")?;
            }
        }
        Ok(())
    }

    pub fn run(self, meter: &Meter) -> Result<Reply> {
        let Task { role, size_bytes, subpartitions, inputs, pool_bytes, .. } = self.task;
        let channels = inputs.into_iter().flat_map(|input| input.subpartitions);
        let checker = Checker::new(size_bytes, subpartitions, channels);
        let writer = self.partition.map(|out| Writer::new(out, size_bytes));
        let (written, read) = match (role, writer, self.gate) {
            (Role::Produce, Some(writer), None) => (produce(writer, size_bytes, meter)?, 0),
            (Role::Consume, None, Some(gate)) => (0, consume(gate, checker, meter)?),
            (Role::Echo, Some(writer), Some(gate)) => (0, echo(writer, gate, checker)?),
            (Role::Ping, Some(mut writer), Some(mut gate)) => {
                ping(&mut writer, &mut gate, checker, meter)?;
                (hang_up(writer, gate)?, 0)
            }
            (Role::PacedPing { per_second, yields }, Some(mut writer), Some(mut gate)) => {
                let window_bytes = pool_bytes.map_or(usize::MAX, |bytes| bytes / 2).min(PACED_WINDOW_BYTES);
                Pacer::new(per_second, size_bytes, subpartitions, window_bytes).run(
                    &mut writer,
                    &mut gate,
                    yields,
                    meter,
                )?;
                (hang_up(writer, gate)?, 0)
            }
            _ => bail!("a task's channels do not suit its role"),
        };
        Ok(Reply::Finished { written, read })
    }
}

/// Hands the next run of records to `read`. `None` once every channel has ended.
#[inline]
fn with_records<T>(gate: &mut Gate, read: impl FnOnce(&Records<'_>) -> Result<T>) -> Result<Option<T>> {
    while let Some(item) = gate.next()? {
        if let Item::Records(records) = item {
            return read(&records).map(Some);
        }
    }
    Ok(None)
}

fn records_in(bytes: usize, size_bytes: usize) -> u64 {
    (bytes / size_bytes.max(8)).max(1) as u64
}

fn produce(mut writer: Writer, size_bytes: usize, meter: &Meter) -> Result<u64> {
    let batch = records_in(PRODUCE_BATCH_BYTES, size_bytes);
    while !meter.stop.load(Relaxed) {
        writer.write(batch)?;
    }
    let written = writer.sequence();
    writer.partition.finish().wait()?;
    Ok(written)
}

fn consume(mut gate: Gate, mut checker: Checker, meter: &Meter) -> Result<u64> {
    let mut read = 0;
    while let Some(count) = with_records(&mut gate, |records| Ok(checker.check(records)?))? {
        read += count;
        meter.consumed.0.store(read, Relaxed);
    }
    Ok(read)
}

/// Answers each run with a record like its last one, on the channel of the same number.
fn echo(mut writer: Writer, mut gate: Gate, mut checker: Checker) -> Result<u64> {
    let mut read = 0;
    while let Some(count) = with_records(&mut gate, |records| {
        let count = checker.check(records)?;
        writer.seek(checker.newest(records.channel()), records.channel());
        writer.write(1)?;
        writer.partition.flush();
        Ok(count)
    })? {
        read += count;
    }
    writer.partition.finish().wait()?;
    Ok(read)
}

fn ping(writer: &mut Writer, gate: &mut Gate, mut checker: Checker, meter: &Meter) -> Result<()> {
    while !meter.stop.load(Relaxed) {
        let sent = Instant::now();
        writer.write(1)?;
        writer.partition.flush();
        let took = with_records(gate, |records| {
            checker.check(records)?;
            Ok(sent.elapsed())
        })?;
        let took = took.context("the other end left early")?;
        meter.round_trips().saturating_record(took.as_nanos() as u64);
    }
    Ok(())
}

/// Ends a latency test, and returns how many records were sent.
fn hang_up(writer: Writer, mut gate: Gate) -> Result<u64> {
    let written = writer.sequence();
    let finish = writer.partition.finish();
    while gate.next()?.is_some() {}
    finish.wait()?;
    Ok(written)
}

/// Sends record `s` at `s * gap_ns`, or as soon after as it can, and times it from that instant.
struct Pacer {
    start: Instant,
    gap_ns: f64,
    size_bytes: usize,
    window_bytes: usize,
    /// On each channel, the oldest record without an answer.
    unanswered: Vec<u64>,
    answered: u64,
}

impl Pacer {
    fn new(per_second: f64, size_bytes: usize, channels: usize, window_bytes: usize) -> Self {
        Self {
            gap_ns: 1e9 / per_second,
            size_bytes,
            window_bytes,
            unanswered: (0..channels as u64).collect(),
            answered: 0,
            start: Instant::now(),
        }
    }

    fn now_ns(&self) -> f64 {
        self.start.elapsed().as_nanos() as u64 as f64
    }

    fn run(mut self, writer: &mut Writer, gate: &mut Gate, yields: bool, meter: &Meter) -> Result<()> {
        let batch = records_in(PACED_BATCH_BYTES, self.size_bytes);
        let window = records_in(self.window_bytes, self.size_bytes);
        while !meter.stop.load(Relaxed) {
            let now_ns = self.now_ns();
            let due = (now_ns / self.gap_ns) as u64 + 1;
            let room = window - (writer.sequence() - self.answered);
            let count = (due - writer.sequence()).min(batch).min(room);
            // A sender that is behind skips the flush: its buffers are sent as they fill.
            let is_behind = count == batch && count < room;
            let mut patience = Duration::ZERO;
            if count > 0 {
                writer.write(count)?;
                if !is_behind {
                    writer.partition.flush();
                }
            } else if room == 0 {
                patience = MAX_SLEEP;
            } else {
                let left_ns = writer.sequence() as f64 * self.gap_ns - now_ns;
                let left = Duration::from_nanos(left_ns as u64);
                patience = left.saturating_sub(WAKE_EARLY).min(MAX_SLEEP);
            }
            loop {
                let polled = match std::mem::take(&mut patience) {
                    Duration::ZERO => gate.try_next(),
                    patience => gate.next_timeout(patience),
                };
                let Poll::Ready(item) = polled else { break };
                if let Item::Records(records) = item?.context("the other end left early")? {
                    self.answer(&records, writer.sequence(), meter)?;
                }
                if self.answered == writer.sequence() {
                    break;
                }
            }
            if yields && !is_behind {
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Times the answered record, and all earlier ones on its channel that have no answer yet.
    fn answer(&mut self, records: &Records<'_>, sent: u64, meter: &Meter) -> Result<()> {
        let stride = self.unanswered.len() as u64;
        let oldest = self.unanswered[records.channel()];
        let mut next = oldest;
        for record in records {
            let sequence = payload::sequence_of(record).ok_or(Damaged(next))?;
            ensure!((next..sent).contains(&sequence), Damaged(next));
            payload::check_one(record, self.size_bytes, sequence)?;
            next = sequence + stride;
        }
        let waited_ns = self.now_ns() - oldest as f64 * self.gap_ns;
        let count = (next - oldest) / stride;
        let step_ns = stride as f64 * self.gap_ns;
        record_series(&mut meter.round_trips(), waited_ns, step_ns, count);
        self.unanswered[records.channel()] = next;
        self.answered += count;
        Ok(())
    }
}

/// Records `count` times that fall by `step_ns` each. Those within 1% of each other count as the
/// longest of them, which keeps the cost per record low at high rates.
fn record_series(histogram: &mut Histogram<u64>, mut time_ns: f64, step_ns: f64, mut count: u64) {
    let alike_per_ns = 0.01 / step_ns;
    while count > 0 {
        let alike = ((time_ns * alike_per_ns) as u64 + 1).min(count);
        histogram.saturating_record_n(time_ns as u64, alike);
        time_ns -= alike as f64 * step_ns;
        count -= alike;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_for_every_record_that_it_delayed() {
        let mut histogram = new_histogram();
        record_series(&mut histogram, 1e6, 10.0, 100_000);
        assert_eq!(histogram.len(), 100_000);
        let median = histogram.value_at_quantile(0.5);
        assert!((500_000..507_000).contains(&median), "{median}");
    }
}
