//! Measures shared partitions beside `broadcast` to as many subpartitions, in turns, and prints the medians.
//!
//! Each reader is a thread of a second node. It adds up every word, and the sums are checked.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tidegate::{Address, Gate, Item, Node, Partition, Position, WhenBehind};
use tidegate_benches::{chosen, percentile};

const ROUNDS: usize = 5;
/// What all readers get together in one round.
const ROUND_BYTES: usize = 2 << 30;
const STALLED: usize = 100;

#[derive(Clone, Copy)]
struct Case {
    is_shared: bool,
    is_remote: bool,
    readers: usize,
    size_bytes: usize,
    /// Subscribers that skip, each of which stalls in its turn with a record in its hands.
    stalled: usize,
}

struct Figures {
    records_per_second: f64,
    cpu_seconds: f64,
    /// What crossed TCP, against one copy of the payload.
    wire_ratio: f64,
}

fn cpu_time() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64))
}

fn join(node: &Node, address: &Address, subpartition: usize, when_behind: WhenBehind) -> Result<Gate> {
    let gate = node.gate().channel(address, "feed", subpartition).starting_at(Position::START);
    let gate = gate.when_behind(when_behind).open()?;
    while gate.metrics().channels[0].transport.is_none() {
        thread::yield_now();
    }
    Ok(gate)
}

fn sum(mut gate: Gate) -> Result<u64> {
    let mut sum = 0;
    while let Some(item) = gate.next()? {
        if let Item::Records(records) = item {
            sum += records
                .flat_map(|record| record.as_chunks().0)
                .map(|word| u64::from_le_bytes(*word))
                .sum::<u64>();
        }
    }
    Ok(sum)
}

#[inline(never)]
fn write(feed: &mut Partition, record: &[u8], count: usize, is_shared: bool) -> Result<()> {
    if is_shared {
        (0..count).try_for_each(|_| feed.write(0, record))?;
    } else {
        (0..count).try_for_each(|_| feed.broadcast(record))?;
    }
    Ok(())
}

fn measure(Case { is_shared, is_remote, readers, size_bytes, stalled }: Case) -> Result<Figures> {
    let (producer, consumer) = (Node::builder().listen("127.0.0.1:0").start()?, Node::builder().start()?);
    let address =
        if is_remote { producer.addresses()[0].tcp_only() } else { producer.addresses()[0].clone() };
    let subpartitions = if is_shared { 1 } else { readers };
    let mut feed = producer.partition("feed").shared(is_shared).subpartitions(subpartitions).open()?;
    let gates =
        (0..readers).map(|reader| join(&consumer, &address, reader % subpartitions, WhenBehind::Wait));
    let gates = gates.collect::<Result<Vec<_>>>()?;
    let skipping = (0..stalled).map(|_| join(&consumer, &address, 0, WhenBehind::Skip));
    let mut skipping = skipping.collect::<Result<Vec<_>>>()?;
    let reading = Vec::from_iter(gates.into_iter().map(|gate| thread::spawn(|| sum(gate))));

    let (record, step) =
        (1_u64.to_le_bytes().repeat(size_bytes / 8), ROUND_BYTES / readers / size_bytes / STALLED);
    let (start, cpu_before) = (Instant::now(), cpu_time()?);
    for turn in 0..STALLED {
        write(&mut feed, &record, step, is_shared)?;
        while let Some(gate) = skipping.get_mut(turn) {
            write(&mut feed, &record, 1, is_shared)?;
            feed.flush();
            if let std::task::Poll::Ready(Ok(Some(Item::Records(records)))) = gate.try_next() {
                records.put_back();
                break;
            }
        }
    }
    let (records, finish) = (feed.metrics().subpartitions[0].records, feed.finish());
    for reading in reading {
        ensure!(
            reading.join().expect("a reader panicked")? == records * size_bytes as u64 / 8,
            "a sum is wrong"
        );
    }
    let figures = Figures {
        records_per_second: records as f64 / start.elapsed().as_secs_f64(),
        cpu_seconds: (cpu_time()? - cpu_before).as_secs_f64(),
        wire_ratio: consumer.metrics().received_bytes as f64 / (records as f64 * size_bytes as f64),
    };
    drop(skipping);
    Ok(finish.wait().map(|()| figures)?)
}

fn compare(title: &str, sides: [(&str, Case); 2]) -> Result<()> {
    let mut rounds = [Vec::new(), Vec::new()];
    for side in (0..2).cycle().take(2 * ROUNDS) {
        rounds[side].push(measure(sides[side].1)?);
    }
    println!("{title}");
    for ((name, _), rounds) in sides.iter().zip(rounds) {
        let median =
            |figure: fn(&Figures) -> f64| percentile(&Vec::from_iter(rounds.iter().map(figure)), 0.5);
        let (rate, cpu, wire) = (
            median(|it| it.records_per_second / 1e6),
            median(|it| it.cpu_seconds),
            median(|it| it.wire_ratio),
        );
        println!(
            "  {name:<10} {rate:8.2} M records/s  {cpu:5.2} s of CPU  {wire:5.2}x the payload on the wire"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let one = Case { is_shared: true, is_remote: false, readers: 1, size_bytes: 64, stalled: 0 };
    let beside_broadcast = |case| [("broadcast", Case { is_shared: false, ..case }), ("shared", case)];
    for test in chosen(&["local", "remote", "stalled"]) {
        for size_bytes in [64, 1024] {
            let (one, eight) = (Case { size_bytes, ..one }, Case { size_bytes, readers: 8, ..one });
            let title = |what: &str| format!("{what}, {size_bytes} B");
            match test {
                "local" => {
                    compare(&title("1 local reader"), beside_broadcast(one))?;
                    compare(&title("8 local readers"), beside_broadcast(eight))?;
                }
                "remote" => {
                    compare(&title("8 remote readers"), beside_broadcast(Case { is_remote: true, ..eight }))?
                }
                _ => compare(
                    &title("1 local reader"),
                    [("alone", one), ("beside 100", Case { stalled: STALLED, ..one })],
                )?,
            }
        }
    }
    Ok(())
}
