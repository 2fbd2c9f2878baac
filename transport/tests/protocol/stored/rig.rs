//! A real store and its node's state machine, on files in memory and a virtual clock.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use tidegate_shm::{FlushMode, PoolConfig, PoolLoan, PoolTerms, Writer};
use tidegate_testkit::Flag;
use tidegate_transport::proto::control::{Control, Input};
use tidegate_transport::store::{
    DiskLimits, Log, LogHeader, Pump, StoreCommand, SyncJob, WriterSide, open_log,
};
use tidegate_transport::{Address, ChannelReader, ChannelSpec, Config, NodeState, Position, PublishOptions};
use tidegate_transport::{PublishedPartition, Result, RetryPolicy};

use super::disk::{Disk, MemoryFiles, Segments};

pub const NAME: &str = "stored";

pub struct Rig {
    pub node: Arc<NodeState>,
    pub pump: Pump,
    pub files: MemoryFiles,
    now: Instant,
    control: Control,
    post: Sender<Input>,
    inputs: Receiver<Input>,
    /// The store takes a turn only if it was rung, so a lost wake-up leaves a consumer short.
    is_awake: Arc<Flag>,
    syncing: Option<SyncJob>,
}

impl Rig {
    fn new(node: Arc<NodeState>, log: Log, files: MemoryFiles, writer: Option<WriterSide>) -> Result<Self> {
        let (post, inputs) = mpsc::channel();
        let answers = post.clone();
        let pump = Pump::new(&node, log, writer, Box::new(move |input| _ = answers.send(input)))?;
        let (control, is_awake) = (Control::new(node.clone()), Arc::<Flag>::default());
        is_awake.raise();
        Ok(Self { node, pump, files, now: Instant::now(), control, post, inputs, is_awake, syncing: None })
    }

    fn node(budget_bytes: usize) -> Arc<NodeState> {
        NodeState::new(Config { budget_bytes, ..Config::default() }, 1, |_| Vec::new()).unwrap()
    }

    /// A new log, and its writer.
    pub fn writing(
        budget_bytes: usize,
        header: LogHeader,
        pool: PoolConfig,
        files: &MemoryFiles,
        limits: DiskLimits,
    ) -> (Self, Writer, Arc<PublishedPartition>) {
        Self::writing_to(
            budget_bytes,
            Log::create(header, Box::new(files.clone()), limits).unwrap(),
            pool,
            files,
        )
    }

    pub fn writing_to(
        budget_bytes: usize,
        log: Log,
        pool: PoolConfig,
        files: &MemoryFiles,
    ) -> (Self, Writer, Arc<PublishedPartition>) {
        let node = Self::node(budget_bytes);
        let writer = if pool.subscribers == 0 {
            Writer::create(pool, FlushMode::Manual)
        } else {
            // It grows around the live consumers that it laps.
            let bytes = pool.buffers * pool.buffer_bytes;
            let terms = PoolTerms {
                wanted_bytes: bytes,
                base_bytes: bytes,
                paid_bytes: bytes,
                takers: 1,
                large_record_bytes: 0,
            };
            let loan = PoolLoan::new(node.lender.reserve(bytes, 0).unwrap(), terms);
            Writer::with_loan(
                PoolConfig { buffers: (16 << 20) / pool.buffer_bytes, ..pool },
                FlushMode::Manual,
                loan,
            )
        };
        let writer = writer.unwrap();
        let partition = node.unnamed_partition(NAME, writer.shared(), PublishOptions::default());
        let side = WriterSide { partition: partition.clone(), on_task_event: None };
        (Self::new(node, log, files.clone(), Some(side)).unwrap(), writer, partition)
    }

    /// Serves `segments`, of which there is at least one.
    pub fn serving(budget_bytes: usize, segments: Segments, checks_sums: bool) -> Result<Self> {
        Self::serving_disk(budget_bytes, Disk::holding(segments), checks_sums)
    }

    pub fn serving_disk(budget_bytes: usize, disk: Disk, checks_sums: bool) -> Result<Self> {
        let (list, files) = (disk.list(), MemoryFiles(Arc::new(disk.into())));
        Self::new(
            Self::node(budget_bytes),
            open_log(Box::new(files.clone()), list, checks_sums)?,
            files,
            None,
        )
    }

    /// Moves both clocks on.
    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.files.0.lock().unwrap().now_ms += time.as_millis() as u64;
    }

    pub fn open(&mut self, subpartition: usize, start: Position) -> ChannelReader {
        let (backoff, post) = (Duration::from_secs(1), self.post.clone());
        let policy = RetryPolicy {
            timeout: Duration::MAX,
            initial_backoff: backoff,
            max_backoff: backoff,
            check: None,
            reconnect: false,
            when_behind: Default::default(),
        };
        let name = &self.pump.entry().name;
        let spec = ChannelSpec {
            start: Some(start),
            ..ChannelSpec::new(Some(Address::this_node()), name, subpartition)
        };
        let commands = Box::new(move |channel, command| _ = post.send(Input::Command(channel, command)));
        let submit = |request| self.post.send(Input::Request(request)).unwrap();
        self.node.open_gate(vec![spec], policy, commands, submit).unwrap().1.remove(0)
    }

    /// Gives the state machine one input. False if there was none.
    pub fn step_control(&mut self) -> bool {
        self.inputs.try_recv().map(|input| self.control.handle(self.now, input)).is_ok()
    }

    /// Gives the store one turn, as its thread would. False if it sleeps.
    pub fn step_store(&mut self) -> bool {
        let is_due = self.pump.deadline().is_some_and(|deadline| deadline <= self.now);
        if !(self.is_awake.take() || is_due) {
            return false;
        }
        self.syncing = self.pump.take_sync_job().or(self.syncing.take());
        let waker = Waker::from(self.is_awake.clone());
        let worked = self.pump.turn(self.now) || {
            let doorbells = self.pump.other_doorbells().into_iter().chain(self.pump.writer_doorbell());
            doorbells.for_each(|doorbell| doorbell.prepare(Some(&waker)));
            self.pump.turn(self.now)
        };
        worked.then(|| waker.wake());
        true
    }

    /// Runs the sync that the store has handed out. False if there is none.
    pub fn step_disk(&mut self) -> bool {
        let Some(job) = self.syncing.take() else { return false };
        LazyLock::force(&job);
        self.pump.entry().post(StoreCommand::SyncEnded);
        true
    }

    /// Runs the state machine, the store and the disk until all rest. False if they did nothing. The disk
    /// moves only when the others cannot, so the store runs as far ahead of it as it may.
    pub fn settle(&mut self) -> bool {
        let step = || (self.step_control() | self.step_store() || self.step_disk()).then_some(());
        std::iter::from_fn(step).count() > 0
    }
}
