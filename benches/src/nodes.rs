//! The two nodes of a run. Threads inherit their CPU and their network namespace, so each node is
//! started from a thread that is where the node belongs.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, setns};
use nix::unistd::Pid;
use tidegate::{Address, Gate, Node, NodeBuilder, Partition};
use tidegate_placement::cpu_of_rank;

use crate::seconds;

/// What the nodes of a run prove to each other.
pub const SECRET: &str = "benchmark";
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Where the two nodes are, and how long a run lasts.
#[derive(clap::Args)]
pub struct RunOptions {
    /// Use shared memory instead of TCP.
    #[arg(long, global = true)]
    pub shm: bool,
    /// Run TCP inside TLS.
    #[arg(long, global = true)]
    pub tls: bool,
    /// Where the producing node listens.
    #[arg(long, global = true, default_value = "127.0.0.1")]
    pub far_host: String,
    /// Where the consuming node listens.
    #[arg(long, global = true, default_value = "127.0.0.1")]
    pub near_host: String,
    /// The network namespace of the producing node, as `/proc/PID/ns/net`.
    #[arg(long, global = true)]
    pub far_namespace: Option<PathBuf>,
    /// Seconds before the part that counts.
    #[arg(long, global = true, default_value = "0.2", value_parser = seconds)]
    pub warmup: Duration,
    /// Seconds in the part that counts.
    #[arg(long = "seconds", global = true, default_value = "1", value_parser = seconds)]
    pub length: Duration,
}

/// Where one end's threads run.
struct Place {
    cpus: CpuSet,
    namespace: Option<File>,
}

impl Place {
    /// On the allowed CPU of this rank, or without one on them all.
    fn new(rank: Option<usize>, namespace: Option<File>) -> Result<Self> {
        let cpus = match rank {
            Some(rank) => cpu_of_rank(rank).context("the benchmark needs two CPUs")?,
            None => sched_getaffinity(THIS_THREAD)?,
        };
        Ok(Self { cpus, namespace })
    }

    fn enter(&self) -> Result<()> {
        self.namespace.iter().try_for_each(|namespace| setns(namespace, CloneFlags::CLONE_NEWNET))?;
        Ok(sched_setaffinity(THIS_THREAD, &self.cpus)?)
    }

    fn run<T: Send>(&self, body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| scope.spawn(|| self.enter().and_then(|()| body())).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// A far node, which produces, and a near one, which consumes.
pub struct Nodes {
    far_place: Arc<Place>,
    far: Node,
    /// The consuming node.
    pub near: Node,
    /// Where the near node finds the far one.
    pub far_address: Address,
}

impl Nodes {
    /// If `pinned`, each end gets one CPU, and the calling thread stays on the near end's.
    pub fn start(
        options: &RunOptions,
        pinned: bool,
        builder: impl Fn() -> NodeBuilder + Sync,
    ) -> Result<Self> {
        let builder = || builder().secret(SECRET).encrypt(options.tls);
        let namespace = options.far_namespace.as_ref().map(File::open).transpose()?;
        let far_place = Arc::new(Place::new(pinned.then_some(0), namespace)?);
        let far = far_place.run(|| Ok(builder().listen(format!("{}:0", options.far_host)).start()?))?;
        Place::new(pinned.then_some(1), None)?.enter()?;
        let address = far.addresses()[0].clone();
        let far_address = if options.shm { address } else { address.tcp_only() };
        Ok(Self {
            far_place,
            far,
            near: builder().listen(format!("{}:0", options.near_host)).start()?,
            far_address,
        })
    }

    /// Runs `body` at the far end.
    pub fn far<T: Send>(&self, body: impl FnOnce(&Node) -> Result<T> + Send) -> Result<T> {
        self.far_place.run(|| body(&self.far))
    }

    /// Runs `body` on a new thread at the far end. Its failure ends the process.
    pub fn spawn_far(&self, body: impl FnOnce() -> Result<()> + Send + 'static) {
        let place = self.far_place.clone();
        std::thread::spawn(move || {
            if let Err(error) = place.enter().and_then(|()| body()) {
                eprintln!("the far end failed: {error:#}");
                std::process::exit(1);
            }
        });
    }

    /// A near gate that reads these subpartitions of a far partition.
    pub fn gate(&self, partition: &str, subpartitions: Range<usize>) -> Result<Gate> {
        let add = |gate: tidegate::GateBuilder, index| gate.channel(&self.far_address, partition, index);
        Ok(subpartitions.fold(self.near.gate(), add).open()?)
    }

    /// A far partition with one subpartition, and the near gate that reads it.
    pub fn channel(&self, name: &str) -> Result<(Partition, Gate)> {
        Ok((self.far(|node| Ok(node.partition(name).open()?))?, self.gate(name, 0..1)?))
    }
}

/// Waits until every channel of `gate` has found its producer.
pub fn await_open(gate: &Gate) -> Result<()> {
    for _ in 0..10_000 {
        if gate.metrics().channels.iter().all(|channel| channel.transport.is_some()) {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    anyhow::bail!("a channel did not open")
}
