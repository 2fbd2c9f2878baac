//! One process's side of a test: it opens what it is told to, and takes readings on request.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Instant;
use std::{mem, thread};

use anyhow::{Context, Result, bail};
use tidegate::{Address, Gate, Node, NodeBuilder, Partition, Position, Wait};

use super::machine::{Machine, pin};
use super::memory::Memory;
use super::protocol::{Counters, Host, Reply, Request, Sample, Task};
use super::roles::{self, Ends, Meter};

/// Carries replies to the coordinator, from any thread.
pub type Replies = Arc<dyn Fn(Reply) + Send + Sync>;

/// The hidden `perf worker`. It ends with its standard input, so it never outlives its parent.
pub fn run() -> Result<()> {
    let requests = io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
    let replies: Replies = Arc::new(|reply| {
        let line = serde_json::to_string(&reply).expect("replies are plain data");
        // If this fails the coordinator is gone, and the end of standard input stops the worker.
        let _ = writeln!(io::stdout(), "{line}");
    });
    replies(Reply::Hello);
    attend(None, requests, &replies);
    Ok(())
}

/// Takes part in one test, on `node` or else on a node of its own.
pub fn attend(node: Option<&Node>, requests: impl Iterator<Item = Request>, replies: &Replies) {
    let meter = Arc::new(Meter::new());
    let mut requests = requests.take_while(|request| !matches!(request, Request::Close));
    if let Err(error) = obey(node, &mut requests, replies, &meter) {
        replies(Reply::Failed(crate::failure::describe(&error)));
    }
    meter.stop.store(true, Relaxed);
}

fn obey(
    node: Option<&Node>,
    requests: &mut impl Iterator<Item = Request>,
    replies: &Replies,
    meter: &Arc<Meter>,
) -> Result<()> {
    let Some(Request::Open(job)) = requests.next() else {
        return Ok(());
    };
    let (node, address) = match node {
        Some(node) => (node.clone(), node.addresses().first().cloned()),
        None => start(&job.host.context("the job describes no node")?)?,
    };
    let partitions = job.tasks.iter().map(|task| open_partition(&node, task));
    let partitions = partitions.collect::<Result<Vec<_>>>()?;
    replies(Reply::Listening(address.as_ref().map(Address::to_string)));

    let Some(Request::Connect(addresses)) = requests.next() else {
        return Ok(());
    };
    let mut starters = Vec::new();
    for (task, partition) in job.tasks.into_iter().zip(partitions) {
        let gate = open_gate(&node, &task, &addresses)?;
        let ends = Ends { task, partition, gate };
        let (starter, go) = mpsc::channel();
        starters.push(starter);
        let (replies, meter) = (replies.clone(), meter.clone());
        thread::Builder::new().name("perf".into()).spawn(move || {
            let last = perform(ends, &go, &replies, &meter);
            replies(last.unwrap_or_else(|error| Reply::Failed(crate::failure::describe(&error))));
        })?;
    }

    let mut sampled = Reading::take(meter, &node);
    for request in requests {
        match request {
            // The send fails only for a task that has failed, and that task has reported its error.
            Request::Go => starters.drain(..).for_each(|starter| _ = starter.send(())),
            Request::Sample => replies(Reply::Sample(sample(meter, &node, &mut sampled))),
            Request::Counters => replies(Reply::Counters(counters(&node)?)),
            Request::Stop => meter.stop.store(true, Relaxed),
            _ => bail!("a request came out of order"),
        }
    }
    Ok(())
}

fn perform(mut ends: Ends, go: &mpsc::Receiver<()>, replies: &Replies, meter: &Meter) -> Result<Reply> {
    pin(ends.task.cpu.as_slice())?;
    ends.greet()?;
    replies(Reply::Ready);
    go.recv().context("the test was called off")?;
    ends.run(meter)
}

/// Starts the worker's node. The address is where others find its partitions.
fn start(host: &Host) -> Result<(Node, Option<Address>)> {
    pin(host.cpu.as_slice())?;
    let builder = host.tuning.builder(&host.settings)?.serve_dialed_peers(host.dial.is_some());
    let node = host.listen.iter().fold(builder, NodeBuilder::listen).start()?;
    let dialed = host.dial.as_ref().map(|server| node.connect(server)).transpose()?;
    let address = dialed.or_else(|| node.addresses().first().cloned());
    Ok((node, address))
}

fn open_partition(node: &Node, task: &Task) -> Result<Option<Partition>> {
    let Some(name) = &task.output else {
        return Ok(None);
    };
    let mut builder = node
        .partition(name)
        .subpartitions(task.subpartitions)
        .shared(task.shared)
        .compression(task.compress.into());
    if let Some(bytes) = task.pool_bytes {
        builder = builder.pool_bytes(bytes);
    }
    Ok(Some(builder.open()?))
}

fn open_gate(node: &Node, task: &Task, addresses: &[Option<String>]) -> Result<Option<Gate>> {
    if task.inputs.is_empty() {
        return Ok(None);
    }
    let wait = if task.spin { Wait::Spin } else { Wait::Default };
    let mut builder = node.gate().name("perf").wait(wait);
    for input in &task.inputs {
        let address = match input.worker.map(|worker| addresses.get(worker)) {
            None => Address::this_node(),
            Some(Some(Some(address))) => address.parse()?,
            Some(_) => bail!("a producer has no address"),
        };
        for subpartition in input.subpartitions.clone() {
            builder = builder.channel(&address, &input.partition, subpartition).starting_at(Position::START);
        }
    }
    Ok(Some(builder.open()?))
}

/// The totals at one instant.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    consumed: u64,
    retransmits: u64,
}

impl Reading {
    fn take(meter: &Meter, node: &Node) -> Self {
        Self {
            at: Instant::now(),
            consumed: meter.consumed.0.load(Relaxed),
            retransmits: node.metrics().retransmits,
        }
    }
}

fn sample(meter: &Meter, node: &Node, sampled: &mut Reading) -> Sample {
    let fresh = roles::new_histogram();
    let round_trips = mem::replace(&mut *meter.round_trips(), fresh);
    let now = Reading::take(meter, node);
    let before = mem::replace(sampled, now);
    Sample {
        seconds: (now.at - before.at).as_secs_f64(),
        consumed: now.consumed - before.consumed,
        retransmits: now.retransmits.saturating_sub(before.retransmits),
        round_trips: round_trips
            .iter_recorded()
            .map(|step| (step.value_iterated_to(), step.count_at_value()))
            .collect(),
    }
}

fn counters(node: &Node) -> Result<Counters> {
    let memory = Memory::of_this_process().context("cannot read this process's memory use")?;
    let metrics = node.metrics();
    let mut channels = metrics.gates.iter().flat_map(|gate| &gate.channels);
    Ok(Counters {
        transport: channels.find_map(|channel| Some(channel.transport?.to_string())),
        driver: metrics.driver.map(|driver| driver.to_string()),
        copied_bytes: metrics.copied_bytes,
        received_bytes: metrics.received_bytes,
        fixed_read_bytes: metrics.fixed_read_bytes,
        memory,
        host: Machine::this(),
        congestion_control: metrics.congestion_control,
    })
}
