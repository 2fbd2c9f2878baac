//! The records of every side, and the two threads that write and check them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::Options;

pub const KEYED_CHANNELS: usize = 8;
const LARGEST_KEYED_BYTES: usize = 264;
const RECORDS_PER_CLOCK_READING: u64 = 4096;

/// Keeps this thread, and those that it starts, on the allowed CPU of this rank.
pub fn pin(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(nix::unistd::getppid())?;
    let cpu = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).nth(rank);
    let mut cpus = CpuSet::new();
    cpus.set(cpu.context("the benchmark needs two CPUs")?)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
}

/// Writes every word of the record with this number.
#[inline]
pub fn fill(record: &mut [u8], number: u64) {
    for (word, value) in record.as_chunks_mut().0.iter_mut().zip(number..) {
        *word = value.to_le_bytes();
    }
}

/// Makes records until the reader has measured enough.
pub struct Source<'a> {
    buffer: Vec<u8>,
    keyed: bool,
    count: u64,
    stop: &'a AtomicBool,
}

impl Source<'_> {
    /// The number of the next record, for a writer that fills it elsewhere.
    #[inline]
    pub fn next_number(&mut self) -> Option<u64> {
        if self.stop.load(Relaxed) {
            return None;
        }
        self.count += 1;
        Some(self.count - 1)
    }

    /// The next record and its number, which is also its key and its timestamp.
    #[inline]
    pub fn next(&mut self) -> Option<(i64, &[u8])> {
        let number = self.next_number()?;
        let mixed_bytes = 16 + 8 * (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59) as usize;
        let record = if self.keyed { &mut self.buffer[..mixed_bytes] } else { &mut self.buffer[..] };
        fill(record, number);
        Some((number.cast_signed(), record))
    }
}

/// Checks records, and times those that follow the warm-up.
pub struct Sink<'a> {
    /// For each channel, the least number that may come next.
    floors: [u64; KEYED_CHANNELS],
    count: u64,
    started: Instant,
    /// The end of the warm-up and of the run, and the count and time at each.
    marks: [(Duration, Option<(u64, Instant)>); 2],
    stop: &'a AtomicBool,
}

impl Sink<'_> {
    #[inline]
    pub fn check(&mut self, channel: usize, record: &[u8]) -> Result<()> {
        let words = || record.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let (number, count) = (words().next().unwrap_or(0), record.len() as u64 / 8);
        let intact = words().fold(0, u64::wrapping_add) == count * number + count * (count - 1) / 2;
        ensure!(intact && number >= self.floors[channel], "record {number} is damaged or out of order");
        self.floors[channel] = number + 1;
        self.count += 1;
        if self.count.is_multiple_of(RECORDS_PER_CLOCK_READING) {
            self.look_at_clock();
        }
        Ok(())
    }

    #[cold]
    fn look_at_clock(&mut self) {
        let now = Instant::now();
        if let Some((_, mark)) =
            self.marks.iter_mut().find(|(at, mark)| mark.is_none() && now >= self.started + *at)
        {
            *mark = Some((self.count, now));
        }
        if self.marks[1].1.is_some() {
            self.stop.store(true, Relaxed);
        }
    }
}

/// Runs `write` on one CPU and `read` on another. Returns the records and seconds that count.
pub fn run(
    options: &Options,
    write: impl FnOnce(&mut Source<'_>) -> Result<()> + Send,
    read: impl FnOnce(&mut Sink<'_>) -> Result<()>,
) -> Result<(u64, f64)> {
    // On the heap, away from the cache lines of the reader's counters.
    let stop = &Box::new([const { AtomicBool::new(false) }; 256])[128];
    let marks = [(options.warmup, None), (options.warmup + options.length, None)];
    let mut sink = Sink { floors: [0; KEYED_CHANNELS], count: 0, started: Instant::now(), marks, stop };
    let written = std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            pin(0)?;
            let buffer = vec![0; if options.keyed { LARGEST_KEYED_BYTES } else { options.size_bytes }];
            let mut source = Source { buffer, keyed: options.keyed, count: 0, stop };
            write(&mut source).map(|()| source.count)
        });
        pin(1)?;
        read(&mut sink)?;
        writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    ensure!(written == sink.count, "{written} records were written, and {} read", sink.count);
    let [(_, Some(first)), (_, Some(last))] = sink.marks else { anyhow::bail!("the stream ended early") };
    Ok((last.0 - first.0, (last.1 - first.1).as_secs_f64()))
}
