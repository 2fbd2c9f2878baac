//! How long a barrier takes from eight saturated writers to a consumer that reads 1 MB/s.
//!
//! `cargo bench -p tidegate-benches --bench barrier_latency [-- thread|shm|tcp aligned|debloated|unaligned]`
//!
//! The clock starts before the first writer emits the barrier. It stops once when the consumer is
//! told to snapshot, and once when the checkpoint is complete. The placement is probed between barriers.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use tidegate::{
    Barrier, CheckpointMode, Event, Input, InputBuilder, InputEvent, InputItem, Partition, Result, Transport,
};
use tidegate_benches::{Link, chosen, chosen_transports, percentile};
use tidegate_placement::Placement;

const CHANNELS: usize = 8;
const RECORD_BYTES: usize = 100;
/// 1 MB/s.
const TIME_PER_RECORD: Duration = Duration::from_micros(RECORD_BYTES as u64);
/// The consumer puts the rest of a run back after this many: a millisecond's work.
const RECORDS_PER_TURN: usize = 10;

struct Scenario {
    name: &'static str,
    configure: fn(InputBuilder) -> InputBuilder,
    /// Each start has new channels. The first unaligned barrier of a start overtakes the most.
    starts: usize,
    barriers_per_start: u64,
    warm_up: Duration,
}

const SCENARIOS: [Scenario; 3] = [
    Scenario {
        name: "aligned",
        configure: |input| input,
        starts: 1,
        barriers_per_start: 1,
        warm_up: Duration::from_millis(200),
    },
    Scenario {
        name: "debloated",
        configure: |input| input.debloat(Duration::from_millis(100)),
        starts: 1,
        barriers_per_start: 40,
        warm_up: Duration::from_secs(1),
    },
    Scenario {
        name: "unaligned",
        configure: |input| input.mode(CheckpointMode::Unaligned).consumers(1),
        starts: 20,
        barriers_per_start: 10,
        warm_up: Duration::from_millis(200),
    },
];

#[derive(Default)]
struct Samples {
    snapshot_ms: Vec<f64>,
    complete_ms: Vec<f64>,
    state_bytes: usize,
}

type Placed = BTreeMap<Placement, Samples>;

fn main() -> Result<()> {
    let names = chosen(&SCENARIOS.map(|scenario| scenario.name));
    println!("                                            to snapshot, ms     to complete, ms   largest");
    println!("transport  mode       placement  barriers       p50       p99       p50       p99  state, MB");
    for transport in chosen_transports() {
        for scenario in SCENARIOS.iter().filter(|scenario| names.contains(&scenario.name)) {
            let mut placed = Placed::new();
            (0..scenario.starts).try_for_each(|_| measure(transport, scenario, &mut placed))?;
            for (placement, samples) in placed {
                let count = samples.snapshot_ms.len();
                print!("{:<9}  {:<9}  {placement:<9}  {count:>8}", transport.to_string(), scenario.name);
                for times in [&samples.snapshot_ms, &samples.complete_ms] {
                    print!("  {:>8.1}  {:>8.1}", percentile(times, 0.5), percentile(times, 0.99));
                }
                println!("  {:>9.1}", samples.state_bytes as f64 / 1e6);
            }
        }
    }
    Ok(())
}

fn measure(transport: Transport, scenario: &Scenario, placed: &mut Placed) -> Result<()> {
    let link = Link::new(transport)?;
    let (mut partitions, gate) = link.fan_in(CHANNELS)?;
    let mut input = (scenario.configure)(Input::builder(gate)).open()?;

    // No limit can apply to what is written before the consumer is there, so wait for it.
    for partition in &mut partitions {
        partition.emit(&Event::User(Default::default()))?;
        input.next()?;
    }
    let epoch = Instant::now();
    let (trigger, triggers) = mpsc::channel();
    let writers = std::thread::spawn(move || saturate(partitions, &triggers, epoch));
    consume(&mut input, scenario, trigger, epoch, placed)?;
    writers.join().expect("the writers panicked")
}

/// Keeps every channel full. Emits each barrier at the time that its trigger names.
fn saturate(
    mut partitions: Vec<Partition>,
    triggers: &Receiver<(u64, Instant)>,
    epoch: Instant,
) -> Result<()> {
    let mut next_barrier = None;
    loop {
        for partition in &mut partitions {
            while partition.has_room(0) {
                partition.write(0, &[7; RECORD_BYTES][..])?;
            }
        }
        if let Some((id, _)) = next_barrier.take_if(|(_, at)| *at <= Instant::now()) {
            let barrier = Event::Barrier(Barrier::new(id, epoch.elapsed().as_nanos() as i64));
            partitions.iter_mut().try_for_each(|partition| partition.emit(&barrier))?;
        }
        match triggers.recv_timeout(Duration::from_micros(700)) {
            Ok(trigger) => next_barrier = Some(trigger),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

fn consume(
    input: &mut Input,
    scenario: &Scenario,
    trigger: Sender<(u64, Instant)>,
    epoch: Instant,
    placed: &mut Placed,
) -> Result<()> {
    let schedule = |id, delay| trigger.send((id, Instant::now() + delay)).expect("no writers");
    let ms_since = |sent: Instant| sent.elapsed().as_secs_f64() * 1e3;
    let mut placement = Placement::probe();
    schedule(1, scenario.warm_up);
    let (mut sent, mut snapshot_ms, mut busy_until) = (epoch, 0.0, Instant::now());
    while let Some(item) = input.next()? {
        match item {
            InputItem::Records(mut records) => {
                let count = records.by_ref().take(RECORDS_PER_TURN).count();
                // Oversleeping is made up for, but no more than a turn's worth of it.
                let earliest = Instant::now() - TIME_PER_RECORD * RECORDS_PER_TURN as u32;
                busy_until = busy_until.max(earliest) + TIME_PER_RECORD * count as u32;
                std::thread::sleep(busy_until.saturating_duration_since(Instant::now()));
                records.put_back();
            }
            InputItem::Event(InputEvent::Snapshot(barrier)) => {
                sent = epoch + Duration::from_nanos(barrier.timestamp() as u64);
                snapshot_ms = ms_since(sent);
            }
            InputItem::Event(InputEvent::Completed(checkpoint)) => {
                let complete_ms = ms_since(sent);
                let samples = placed.entry(placement.lap()).or_default();
                samples.snapshot_ms.push(snapshot_ms);
                samples.complete_ms.push(complete_ms);
                samples.state_bytes = samples.state_bytes.max(checkpoint.state().size_bytes());
                if checkpoint.id() == scenario.barriers_per_start {
                    break;
                }
                schedule(checkpoint.id() + 1, Duration::from_millis(20));
            }
            InputItem::Event(event) => panic!("unexpected: {event:?}"),
        }
    }
    Ok(())
}
