//! A small record's round trip: alone, beside a slow reader, or while another channel saturates the link.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::time::ClockId;
use serde_json::{Value, json};
use tidegate::{Gate, Item, Partition};
use tidegate_benches::nodes::{Nodes, RunOptions};
use tidegate_benches::percentile;

use crate::stream::{Reader, produce};
use crate::{BULK_RECORD_BYTES, SMALL_RECORD_BYTES};

/// The mean pause between two round trips. Without it, hundreds would fall into any moment in which
/// the link's queue is empty, and make the median. A fixed one would fall into step with the packets.
const PAUSE: Duration = Duration::from_millis(2);

const SLEEPER_PAUSE: Duration = Duration::from_millis(10);

type Record = [u8; SMALL_RECORD_BYTES];

/// One end of a two-way path.
trait Endpoint: Send + 'static {
    fn send(&mut self, record: &Record) -> Result<()>;
    fn receive(&mut self) -> Result<Record>;
}

impl Endpoint for TcpStream {
    fn send(&mut self, record: &Record) -> Result<()> {
        Ok(self.write_all(record)?)
    }

    fn receive(&mut self) -> Result<Record> {
        let mut record = [0; _];
        self.read_exact(&mut record)?;
        Ok(record)
    }
}

impl Endpoint for (Partition, Gate) {
    fn send(&mut self, record: &Record) -> Result<()> {
        Ok(self.0.write(0, record).map(|()| self.0.flush())?)
    }

    fn receive(&mut self) -> Result<Record> {
        match self.1.next()? {
            Some(Item::Records(records)) if let Some(record) = records.iter().next() => {
                Ok(record.try_into()?)
            }
            _ => bail!("the stream has ended"),
        }
    }
}

/// The near and the far end.
fn sockets(nodes: &Nodes, options: &RunOptions) -> Result<[TcpStream; 2]> {
    let listener = nodes.far(|_| Ok(TcpListener::bind((&*options.far_host, 0))?))?;
    let ends = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    ends.iter().try_for_each(|end| end.set_nodelay(true))?;
    Ok(ends)
}

/// The near and the far end.
fn channels(nodes: &Nodes) -> Result<[(Partition, Gate); 2]> {
    let near_address = nodes.near.addresses()[0].clone().tcp_only();
    let far = nodes.far(|node| {
        let answers = node.partition("answers").open()?;
        Ok((answers, node.gate().channel(near_address, "questions", 0).open()?))
    })?;
    let questions = nodes.near.partition("questions").open()?;
    Ok([(questions, nodes.gate("answers", 0..1)?), far])
}

pub fn measure(nodes: &Nodes, options: &RunOptions, on_socket: bool) -> Result<Value> {
    if on_socket {
        run(nodes, options, sockets(nodes, options)?)
    } else {
        run(nodes, options, channels(nodes)?)
    }
}

pub fn converse(nodes: &Nodes, options: &RunOptions, pause: Duration, beside_sleeper: bool) -> Result<Value> {
    let mut sleeper = None;
    if beside_sleeper {
        // Its records come a little less often than it reads, so it also waits for each.
        let (mut partition, mut gate) = nodes.channel("slow")?;
        nodes.spawn_far(move || {
            loop {
                partition.write(0, &[0; SMALL_RECORD_BYTES])?;
                partition.flush();
                std::thread::sleep(SLEEPER_PAUSE.mul_f64(1.2));
            }
        });
        sleeper = Some(std::thread::spawn(move || -> Result<()> {
            loop {
                gate.next()?;
                std::thread::sleep(SLEEPER_PAUSE);
            }
        }));
    }
    let [mut near, far] = channels(nodes)?;
    echo(nodes, far);
    round_trips(&mut near, options.warmup, || pause)?;
    let (start, nanos) = (Instant::now(), round_trips(&mut near, options.length, || pause)?);
    ensure!(sleeper.is_none_or(|sleeper| !sleeper.is_finished()), "the sleeping gate failed");
    // Closing it would fail the far end's thread.
    std::mem::forget(near);
    Ok(report(start.elapsed().as_secs_f64(), &nanos))
}

pub fn fall_silent(nodes: &Nodes, options: &RunOptions) -> Result<Value> {
    let [mut near, far] = channels(nodes)?;
    echo(nodes, far);
    let records = round_trips(&mut near, options.warmup, || Duration::ZERO)?.len();
    let cpu_time = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
    let before = cpu_time()?;
    ensure!(near.1.next_timeout(options.length).is_pending(), "something came unasked");
    let cpu_percent = 100.0 * (cpu_time()? - before).div_duration_f64(options.length);
    // Closing it would fail the far end's thread.
    std::mem::forget(near);
    Ok(json!({ "seconds": options.length.as_secs_f64(), "records": records, "cpu_percent": cpu_percent }))
}

fn echo(nodes: &Nodes, mut far: impl Endpoint) {
    nodes.spawn_far(move || {
        loop {
            let record = far.receive()?;
            far.send(&record)?;
        }
    });
}

fn report(seconds: f64, nanos: &[f64]) -> Value {
    json!({
        "seconds": seconds,
        "records": nanos.len(),
        "p50_ns": percentile(nanos, 0.5),
        "p90_ns": percentile(nanos, 0.9),
        "p99_ns": percentile(nanos, 0.99),
    })
}

fn run<E: Endpoint>(nodes: &Nodes, options: &RunOptions, [mut near, far]: [E; 2]) -> Result<Value> {
    static BULK_RECORDS: AtomicU64 = AtomicU64::new(0);
    let (partition, mut gate) = nodes.channel("bulk")?;
    produce(nodes, partition, BULK_RECORD_BYTES);
    let bulk = std::thread::spawn(move || -> Result<()> {
        let mut reader = Reader::new(BULK_RECORD_BYTES);
        loop {
            BULK_RECORDS.store(reader.read(&mut gate)?, Relaxed);
        }
    });
    echo(nodes, far);
    let pause = || PAUSE.mul_f64(0.5 + fastrand::f64());
    round_trips(&mut near, options.warmup, pause)?;
    let (start, first) = (Instant::now(), BULK_RECORDS.load(Relaxed));
    let nanos = round_trips(&mut near, options.length, pause)?;
    let (seconds, bulk_records) = (start.elapsed().as_secs_f64(), BULK_RECORDS.load(Relaxed) - first);
    ensure!(!bulk.is_finished(), "the saturating channel failed: {:?}", bulk.join());
    // Closing it would fail the far end's thread.
    std::mem::forget(near);
    let mut report = report(seconds, &nanos);
    report["bulk_bytes_per_second"] = json!(bulk_records as f64 * BULK_RECORD_BYTES as f64 / seconds);
    Ok(report)
}

/// The nanoseconds of each round trip, of which there is at least one.
fn round_trips(end: &mut impl Endpoint, length: Duration, pause: impl Fn() -> Duration) -> Result<Vec<f64>> {
    let (start, mut nanos) = (Instant::now(), Vec::new());
    while nanos.is_empty() || start.elapsed() < length {
        let (record, sent) = ([nanos.len() as u8; _], Instant::now());
        end.send(&record)?;
        ensure!(end.receive()? == record, "an answer is not its question");
        nanos.push(sent.elapsed().as_nanos() as f64);
        std::thread::sleep(pause());
    }
    Ok(nanos)
}
