//! The two nodes of a run. Threads inherit their CPU and their network namespace, so each node is
//! started from a thread that is where the node belongs.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, setns};
use nix::unistd::Pid;
use tidegate::{Address, Gate, Node, NodeBuilder, Partition};

use crate::{Options, stream};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Where one end's threads run.
struct Place {
    cpus: CpuSet,
    namespace: Option<File>,
}

impl Place {
    /// On the allowed CPU of this rank, or without one on them all.
    fn new(rank: Option<usize>, namespace: Option<File>) -> Result<Self> {
        let mut cpus = sched_getaffinity(THIS_THREAD)?;
        if let Some(rank) = rank {
            let cpu = (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true)).nth(rank);
            cpus = CpuSet::new();
            cpus.set(cpu.context("the benchmark needs two CPUs")?)?;
        }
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
    pub near: Node,
    far_address: Address,
}

impl Nodes {
    /// If `pinned`, each end gets one CPU, and the calling thread stays on the near end's.
    pub fn start(options: &Options, pinned: bool) -> Result<Self> {
        let builder = || {
            let builder = Node::builder().secret("neighbours");
            options
                .budget_mib
                .map(|mib| mib << 20)
                .into_iter()
                .fold(builder, NodeBuilder::memory_budget_bytes)
        };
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

    /// Writes to subpartition 0 without end.
    pub fn produce(&self, partition: Partition, size_bytes: usize) {
        self.spawn_far(move || stream::write_forever(partition, size_bytes));
    }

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
    anyhow::bail!("a neighbour's channel did not open")
}
