//! The two tests, written once for every side.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use crate::far_end::{Child, pin};
use crate::work::{Checker, Writer};
use crate::{Options, Test};

/// Enough bytes between two looks at the clock that looking costs nothing.
const BYTES_PER_CLOCK_READING: usize = 1 << 20;

/// One end of a two-way link.
pub trait Endpoint {
    /// Writes `count` records and makes them visible, waiting for room as needed.
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()>;

    /// Waits for at least one record, and checks those that it reads.
    fn receive(&mut self, checker: &mut Checker) -> Result<()>;
}

/// What an end does after a poll of shared memory that found nothing.
#[derive(Clone, Copy, clap::Args)]
pub struct Idle {
    /// Pause instructions between two polls. Many let a reader fall behind, out of the writer's way.
    #[arg(long, default_value_t = 1)]
    pauses: u32,
    /// Also yield the CPU between two polls.
    #[arg(long = "yield")]
    yields: bool,
}

impl Idle {
    #[inline]
    pub fn once(self) {
        if self.yields {
            std::thread::yield_now();
        }
        (0..self.pauses).for_each(|_| std::hint::spin_loop());
    }
}

/// Produces or echoes until the process is ended.
pub fn far(options: &Options, mut end: impl Endpoint) -> Result<()> {
    pin(0)?;
    let (mut writer, mut checker) = (Writer::default(), Checker::default());
    let batch = options.batch_records();
    loop {
        match options.test {
            Test::Throughput => end.send(batch, &mut writer)?,
            Test::Latency => {
                end.receive(&mut checker)?;
                checker.records()?;
                end.send(1, &mut writer)?;
            }
        }
    }
}

/// Starts the subscribers other than this process. Each consumes on the near CPU until it is dropped.
pub fn fork_subscribers<E: Endpoint>(options: &Options, open: impl Fn() -> Result<E>) -> Result<Vec<Child>> {
    let subscribe = || {
        let mut end = open()?;
        pin(1)?;
        consume(&mut end, &mut Checker::default(), options.size_bytes, Duration::MAX).map(drop)
    };
    (1..options.subscribers).map(|_| Child::fork(subscribe)).collect()
}

/// Consumes or times round trips: first the warm-up, then the part that counts.
pub fn near(options: &Options, end: &mut impl Endpoint) -> Result<Value> {
    pin(1)?;
    let (mut writer, mut checker) = (Writer::default(), Checker::default());
    let mut run = |seconds| {
        let length = Duration::try_from_secs_f64(seconds)?;
        match options.test {
            Test::Throughput => consume(end, &mut checker, options.size_bytes, length),
            Test::Latency => ping(
                end,
                &mut writer,
                &mut checker,
                length,
                Duration::try_from_secs_f64(options.pause_seconds)?,
            ),
        }
    };
    run(options.warmup_seconds)?;
    run(options.seconds)
}

#[inline(never)]
fn consume(
    end: &mut impl Endpoint,
    checker: &mut Checker,
    size_bytes: usize,
    length: Duration,
) -> Result<Value> {
    let (start, first) = (Instant::now(), checker.records()?);
    while start.elapsed() < length {
        let goal = checker.records()? + (BYTES_PER_CLOCK_READING / size_bytes) as u64;
        while checker.records()? < goal {
            end.receive(checker)?;
        }
    }
    let (seconds, records) = (start.elapsed().as_secs_f64(), checker.records()? - first);
    Ok(json!({
        "seconds": seconds,
        "records": records,
        "records_per_second": records as f64 / seconds,
        "bytes_per_second": records as f64 * size_bytes as f64 / seconds,
    }))
}

fn ping(
    end: &mut impl Endpoint,
    writer: &mut Writer,
    checker: &mut Checker,
    length: Duration,
    pause: Duration,
) -> Result<Value> {
    let mut round_trips_ns = Histogram::<u64>::new(3)?;
    let start = Instant::now();
    loop {
        let sent = Instant::now();
        if sent - start >= length {
            break;
        }
        end.send(1, writer)?;
        end.receive(checker)?;
        round_trips_ns.record(sent.elapsed().as_nanos() as u64)?;
        checker.records()?;
        if !pause.is_zero() {
            std::thread::sleep(pause);
        }
    }
    Ok(json!({
        "seconds": start.elapsed().as_secs_f64(),
        "records": round_trips_ns.len(),
        "p50_ns": round_trips_ns.value_at_quantile(0.5),
        "p90_ns": round_trips_ns.value_at_quantile(0.9),
        "p99_ns": round_trips_ns.value_at_quantile(0.99),
        "p999_ns": round_trips_ns.value_at_quantile(0.999),
        "p9999_ns": round_trips_ns.value_at_quantile(0.9999),
        "max_ns": round_trips_ns.max(),
    }))
}
