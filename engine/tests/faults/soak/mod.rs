//! Five processes shuffle records over every kind of channel, while two of them are killed and
//! restarted at random. The test hands out the work in rounds, and judges what the workers report.
//!
//! It runs once in the clear and once under TLS, and checks every byte. Some partitions are compressed, stored or
//! shared, and some consumers stall. Only the channels of killed workers may fail, and the others' memory,
//! descriptors and threads must stay flat. The workers have one malloc arena, as glibc otherwise keeps freed memory
//! for many minutes. `TIDEGATE_SOAK_SECONDS` sets the length of a run, and `TIDEGATE_SOAK_SEED` repeats its choices.

mod feeds;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate::{Address, Compression, Event, Flush, Item, Node, NodeBuilder};
use tidegate_testkit::{Process, Usage, deadline_after, listen, report, role, say, unique_shm};

use crate::common::Via;
use crate::support::net::Port;
use crate::support::stream::Stream;
use crate::support::{is_full, scaled, via_named};

const WORKERS: usize = 5;
/// The first workers, one for each driver, are never killed.
const SURVIVORS: usize = Via::TCP.len();
/// Each feed, and the worker that writes it.
const FEEDS: [(&str, usize); 2] = [(feeds::SHARED, 0), (feeds::STORED, SURVIVORS)];
const SHUFFLES_PER_ROUND: usize = 2;
/// The long run rests so as to take this share of one core.
const CPU_SHARE: f64 = 0.2;
/// Partitions below this number trickle between the survivors from the first round to the last.
const LASTING: usize = SURVIVORS;
/// By default glibc keeps what short-lived threads have freed in an arena for each, and that grows by
/// more than a leak would. With these settings a worker's resident memory follows what it holds.
const PLAIN_MALLOC: &[&str] = &["env", "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_THRESHOLD_=131072"];

static LAST_ROUND_IS_OVER: AtomicBool = AtomicBool::new(false);

/// A partition's number decides its records and its settings.
fn stream(partition: usize, subpartition: usize) -> Stream {
    Stream::new(partition * WORKERS + subpartition, [100, 3000, 40_000, 250_000][partition % 4])
}

/// Where a worker stores partitions.
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

fn produce(node: &Node, number: usize, consumers: usize) -> String {
    let mut rng = Rng::with_seed(number as u64);
    let partition = node
        .partition(number.to_string())
        .subpartitions(consumers)
        .pool_bytes(rng.choice([0, 128 << 10, 1 << 20]).unwrap())
        .alignment(rng.choice([4, 64]).unwrap())
        .flush(rng.choice([Flush::default(), Flush::EveryRecord, Flush::Manual]).unwrap())
        .compression(rng.choice([Compression::None, Compression::Lz4]).unwrap());
    let is_stored = number >= LASTING && rng.u8(..4) == 0;
    let mut partition =
        if is_stored { partition.store(FOLDER.get().unwrap()) } else { partition }.open().unwrap();
    let mut streams = Vec::from_iter((0..consumers).map(|subpartition| stream(number, subpartition)));
    if number < LASTING {
        while !LAST_ROUND_IS_OVER.load(Ordering::Relaxed) {
            streams[0].write(&mut partition, 0, 1).unwrap();
            std::thread::sleep(Duration::from_millis(50));
        }
    } else {
        for _ in 0..rng.usize(..[4000, 1500, 200, 30][number % 4]) {
            let subpartition = rng.usize(..consumers);
            // The wait below reports a consumer that is gone. The others must still get everything.
            let _ = streams[subpartition].write(&mut partition, subpartition, 1);
        }
    }
    for (subpartition, stream) in streams.iter().enumerate() {
        let _ = partition.emit_to(subpartition, &Event::Watermark(stream.count.cast_signed()));
    }
    partition.finish().wait().map_or_else(|error| error.to_string(), |()| "finished".into())
}

/// `sources` are pairs of an address and a partition. Reports the records, and each channel's end.
fn consume(node: &Node, subpartition: usize, sources: &[&str]) -> String {
    let (mut gate, mut streams) = (node.gate(), Vec::new());
    for &[address, partition] in sources.as_chunks().0 {
        let address = if address == "here" { Address::this_node() } else { address.parse().unwrap() };
        gate = gate.channel(address, partition, subpartition);
        streams.push(stream(partition.parse().unwrap(), subpartition));
    }
    let mut gate = gate.open().unwrap();
    let (mut written, mut ends) = (vec![None; streams.len()], vec![String::new(); streams.len()]);
    let mut kept = vec![None; 8];
    loop {
        match gate.next() {
            Ok(None) => break,
            Ok(Some(Item::Records(records))) => {
                let stream = &mut streams[records.channel()];
                let first = records.iter().next().unwrap();
                let older = kept[fastrand::usize(..8)].replace((records.keep(first), stream.peek()));
                assert!(older.is_none_or(|(kept, expected)| kept == expected), "a kept record changed");
                records.for_each(|record| stream.check(record));
                if fastrand::u16(..500) == 0 {
                    // A stall, during which the other channels of this node and its producers go on.
                    std::thread::sleep(Duration::from_millis(fastrand::u64(..200)));
                }
            }
            Ok(Some(Item::Event { channel, event: Event::Watermark(count) })) => {
                written[channel] = Some(count.cast_unsigned());
            }
            Ok(Some(Item::Event { channel, event: Event::End })) => {
                assert_eq!(written[channel], Some(streams[channel].count));
                ends[channel] = "finished".into();
            }
            Ok(Some(item)) => panic!("unexpected {item:?}"),
            Err(error) => ends[error.channel().unwrap()] = error.to_string(),
        }
    }
    format!("{}\t{}", streams.iter().map(|stream| stream.count).sum::<u64>(), ends.join("\t"))
}

fn work(role: &[String], configure: Configure) {
    let builder = configure(via_named(&role[0]).builder().memory_budget_bytes(64 << 20));
    FOLDER.set(role[1].clone().into()).unwrap();
    let node = role[2..].iter().fold(builder, |node, address| node.listen(address)).start().unwrap();
    while let Some(line) = listen() {
        if line == "delete" {
            node.metrics()
                .stored
                .iter()
                .filter(|stored| stored.name != feeds::STORED)
                .for_each(|stored| node.stored(&stored.name).unwrap().delete().unwrap());
            continue;
        }
        let node = node.clone();
        let task = move || {
            let words = Vec::from_iter(line.split(' '));
            let number = |place: usize| words[place].parse().unwrap();
            match words[..] {
                ["produce", ..] => say(format!("{line}\t{}", produce(&node, number(1), number(2)))),
                ["consume", ..] => say(format!("{line}\t{}", consume(&node, number(1), &words[2..]))),
                ["feed", name] => feeds::run(&node, name, &FOLDER.get().unwrap().with_file_name(name)),
                ["follow", address, name, _] => {
                    say(format!("{line}\t{}", feeds::follow(&node, address, name)))
                }
                ["fail", name] => drop(node.partition(name).open().unwrap().fail("it was restarted")),
                _ => LAST_ROUND_IS_OVER.store(true, Ordering::Relaxed),
            }
        };
        std::thread::spawn(|| {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(task)).unwrap_or_else(|_| say("panicked"))
        });
    }
}

type Configure = fn(NodeBuilder) -> NodeBuilder;

/// Work that was handed out.
struct Task {
    worker: usize,
    /// The worker at the other end of each of its channels.
    peers: Vec<usize>,
}

struct Supervisor {
    rng: Rng,
    configure: Configure,
    folder: PathBuf,
    /// Where each worker listens: a name, a path, and a port with and without the upgrade.
    addresses: Vec<[String; 4]>,
    workers: BTreeMap<usize, (Process, JoinHandle<()>)>,
    reports: (mpsc::Sender<String>, mpsc::Receiver<String>),
    /// By their command line.
    tasks: HashMap<String, Task>,
    next_partition: usize,
    victim: Option<usize>,
    records: u64,
    finished_channels: usize,
    cut_channels: usize,
    kills: usize,
    /// Followers that went on with a writer that had appended.
    crossings: usize,
}

impl Supervisor {
    fn start_worker(&mut self, worker: usize) {
        let via = Via::TCP.get(worker).copied().unwrap_or_else(|| self.rng.choice(Via::TCP).unwrap());
        let folder = self.folder.join(format!("stored-{worker}"));
        // What a killed worker had stored.
        let _ = std::fs::remove_dir_all(&folder);
        let addresses = self.addresses[worker][..3].join(" ");
        let mut process = Process::under(PLAIN_MALLOC, format!("{via:?} {} {addresses}", folder.display()));
        let (voice, reports) = (process.take_voice(), self.reports.0.clone());
        let relay = std::thread::spawn(move || voice.for_each(|line| _ = reports.send(line)));
        self.workers.insert(worker, (process, relay));
        for (name, _) in FEEDS.iter().filter(|(_, writer)| *writer == worker) {
            self.tell(worker, &format!("feed {name}"));
        }
    }

    fn tell(&mut self, worker: usize, line: &str) {
        self.workers.get_mut(&worker).unwrap().0.tell(line);
    }

    fn assign(&mut self, line: String, task: Task) {
        self.tell(task.worker, &line);
        self.tasks.insert(line, task);
    }

    /// Connects every producer to every consumer. Returns each producer with its partition.
    fn shuffle(&mut self, producers: &[usize], consumers: &[usize]) -> Vec<(usize, usize)> {
        let partitions = Vec::from_iter(producers.iter().copied().zip(self.next_partition..));
        self.next_partition += producers.len();
        for (subpartition, &worker) in consumers.iter().enumerate() {
            let mut line = format!("consume {subpartition}");
            for &(producer, partition) in &partitions {
                let address = match self.rng.usize(..6) {
                    0..3 if producer == worker => "here",
                    _ if partition < LASTING => &self.addresses[producer][[3, 0, 3][partition]],
                    form => &self.addresses[producer][form.min(3)],
                };
                line += &format!(" {address} {partition}");
            }
            self.assign(line, Task { worker, peers: producers.to_vec() });
        }
        for &(worker, partition) in &partitions {
            let task = Task { worker, peers: consumers.to_vec() };
            self.assign(format!("produce {partition} {}", consumers.len()), task);
        }
        partitions
    }

    /// Only a channel with the victim at one end may fail.
    fn judge(&mut self, report: &str) {
        let (line, outcome) = report.split_once('\t').expect("a worker panicked");
        let task = self.tasks.remove(line).unwrap();
        let was_hit = |peer: &usize| self.victim.is_some_and(|victim| [task.worker, *peer].contains(&victim));
        if line.starts_with("follow") && outcome != "finished" {
            self.crossings += usize::from(outcome == feeds::CROSSED);
            let may_happen =
                self.victim == Some(task.peers[0]) && [feeds::CROSSED, feeds::TAKEN_BACK].contains(&outcome);
            return assert!(may_happen, "{report}");
        }
        let Some((records, ends)) = outcome.split_once('\t') else {
            return assert!(outcome == "finished" || task.peers.iter().any(was_hit), "{report}");
        };
        self.records += records.parse::<u64>().unwrap();
        for (end, peer) in ends.split('\t').zip(&task.peers) {
            assert!(end == "finished" || was_hit(peer), "{report}");
            *if end == "finished" { &mut self.finished_channels } else { &mut self.cut_channels } += 1;
        }
    }

    fn await_tasks(&mut self, leave: usize) {
        while self.tasks.len() > leave {
            let Ok(report) = self.reports.1.recv_timeout(Duration::from_secs(scaled(120, 300))) else {
                let node = (self.configure)(Node::builder()).start().unwrap();
                self.addresses.iter().for_each(|forms| println!("{:?}", node.inspect(&forms[0])));
                panic!("these hang, after a kill of {:?}: {:?}", self.victim, self.tasks.keys());
            };
            self.judge(&report);
        }
    }

    /// The successor fails the victim's partitions and repeats its reads, so nobody waits for ever.
    fn kill(&mut self, victim: usize, partitions: &[(usize, usize)]) {
        let (process, relay) = self.workers.remove(&victim).unwrap();
        drop(process);
        relay.join().unwrap();
        (self.victim, self.kills) = (Some(victim), self.kills + 1);
        Vec::from_iter(self.reports.1.try_iter()).iter().for_each(|report| self.judge(report));
        self.start_worker(victim);
        for (_, partition) in partitions.iter().filter(|(producer, _)| *producer == victim) {
            self.tell(victim, &format!("fail {partition}"));
        }
        for (line, task) in Vec::from_iter(self.tasks.extract_if(|_, task| task.worker == victim)) {
            if line.starts_with("consume") {
                self.assign(line, task);
            }
        }
    }

    fn round(&mut self) {
        let (lasting, mut partitions) = (self.tasks.len(), Vec::new());
        for _ in 0..SHUFFLES_PER_ROUND {
            let [producers, consumers] = [(); 2].map(|()| {
                let count = self.rng.usize(1..=3);
                self.rng.choose_multiple(0..WORKERS, count)
            });
            partitions.extend(self.shuffle(&producers, &consumers));
        }
        for (name, writer) in FEEDS {
            for worker in self.rng.choose_multiple(0..WORKERS, 2) {
                let address = &self.addresses[writer][self.rng.usize(..4)];
                self.assign(
                    format!("follow {address} {name} {worker}"),
                    Task { worker, peers: vec![writer] },
                );
            }
        }
        if self.rng.bool() {
            // From the first handshake to the last record.
            let longest_micros = 1 << self.rng.u32(10..17);
            std::thread::sleep(Duration::from_micros(self.rng.u64(..longest_micros)));
            let victim = self.rng.usize(SURVIVORS..WORKERS);
            self.kill(victim, &partitions);
        }
        self.await_tasks(lasting);
        self.victim = None;
        (0..WORKERS).for_each(|worker| self.tell(worker, "delete"));
    }

    fn usages(&self) -> impl Iterator<Item = Usage> {
        self.workers.values().map(|(process, _)| Usage(process.pid()))
    }
}

/// Compares the medians of the second and the last quarter. The first is for warming up.
fn check_flat(what: &str, samples: &[usize], slack: impl Fn(usize) -> usize) {
    let medians = Vec::from_iter(samples.chunks_exact(samples.len() / 4).map(|quarter| {
        let mut quarter = quarter.to_vec();
        quarter.sort_unstable();
        quarter[quarter.len() / 2]
    }));
    report(format_args!("{what}, by quarter: {medians:?}"));
    assert!(medians[3] <= medians[1] + slack(medians[1]), "{what} grew");
}

#[test]
fn shuffles_with_random_kills_lose_nothing_and_leak_nothing() {
    soak(|node| node);
}

#[cfg(feature = "tls")]
#[test]
fn shuffles_under_tls_with_random_kills_lose_nothing_and_leak_nothing() {
    soak(|node| node.secret("the soak's secret").encrypt(true));
}

fn soak(configure: Configure) {
    if let Some(role) = role() {
        return work(&role, configure);
    }
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let length = Duration::from_secs(scaled(0, setting("TIDEGATE_SOAK_SECONDS").unwrap_or(600)));
    let _deadline = deadline_after(length + Duration::from_secs(scaled(180, 600)));
    let seed = setting("TIDEGATE_SOAK_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("TIDEGATE_SOAK_SEED={seed}");
    let (folder, ports) = (tempfile::tempdir().unwrap(), [(); WORKERS].map(|()| Port::reserve()));
    let addresses = |port: &Port| {
        let path = folder.path().join(port.socket().port().to_string());
        [
            unique_shm(),
            format!("shm://{}", path.display()),
            port.socket().to_string(),
            port.address(Via::Poll),
        ]
    };
    let mut supervisor = Supervisor {
        rng: Rng::with_seed(seed),
        configure,
        folder: folder.path().into(),
        addresses: ports.iter().map(addresses).collect(),
        workers: BTreeMap::new(),
        reports: mpsc::channel(),
        tasks: HashMap::new(),
        next_partition: 0,
        victim: None,
        records: 0,
        finished_channels: 0,
        cut_channels: 0,
        kills: 0,
        crossings: 0,
    };
    (0..WORKERS).for_each(|worker| supervisor.start_worker(worker));
    (0..SURVIVORS).for_each(|worker| _ = supervisor.shuffle(&[worker], &[(worker + 1) % SURVIVORS]));

    let (start, cpu_before, mut rounds) = (Instant::now(), Usage::own().cpu(), 0);
    let mut samples = [(); SURVIVORS].map(|()| [Vec::new(), Vec::new(), Vec::new()]);
    while rounds < 24 || start.elapsed() < length {
        supervisor.round();
        rounds += 1;
        if is_full() {
            let cpu =
                supervisor.usages().chain([Usage::own()]).map(Usage::cpu).sum::<Duration>() - cpu_before;
            std::thread::sleep(cpu.div_f64(CPU_SHARE).saturating_sub(start.elapsed()));
        }
        for (usage, [memory, descriptors, threads]) in supervisor.usages().zip(&mut samples) {
            memory.push(usage.memory_bytes() >> 10);
            descriptors.push(usage.descriptors());
            threads.push(usage.threads());
        }
    }
    (0..SURVIVORS).for_each(|worker| supervisor.tell(worker, "stop"));
    supervisor.await_tasks(0);

    let Supervisor { records, finished_channels, cut_channels, kills, crossings, .. } = supervisor;
    assert!(finished_channels > rounds);
    if is_full() {
        report(format_args!(
            "{:.0?}, {rounds} rounds, {kills} kills, {records} records, \
             {finished_channels} channels finished, {cut_channels} cut by a kill, {crossings} followed an append",
            start.elapsed()
        ));
        assert!(crossings > 0);
        for (via, [memory, descriptors, threads]) in Via::TCP.iter().zip(&samples) {
            check_flat(&format!("{via:?}: resident KiB"), memory, |kib| kib / 5);
            check_flat(&format!("{via:?}: descriptors"), descriptors, |_| 4);
            check_flat(&format!("{via:?}: threads"), threads, |_| 1);
        }
    }
}
