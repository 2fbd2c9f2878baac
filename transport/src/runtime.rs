//! One node's transport: starting it, opening things on it, and stopping it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use tidegate_shm::{Doorbell, FlushMode, ReadySet, Signal, Writer};

use crate::channel::{CloseGuard, CommandSender};
use crate::control::{self, Command, Mailbox, Request};
use crate::node::budget::Use;
use crate::node::flusher::Flusher;
use crate::node::state::{NodeReport, NodeState};
use crate::{
    Address, CallerDriver, ChannelHandle, ChannelReader, Config, Error, ErrorExt, ErrorKind, GateShared,
    PublishedPartition, RetryPolicy,
};
use crate::{PoolRequest, Result, TaskEventHandler, io, limits, lock};

/// The minimum of a channel that is remote, or may turn out to be: its credit and its queue.
const REMOTE_CHANNEL_BYTES: usize = 8 << 10;

/// A running node. Dropping it shuts the node down.
pub struct NodeRuntime {
    handle: NodeHandle,
    addresses: Vec<Address>,
    flusher: Flusher,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What a partition or a gate needs of its node. It does not keep the node running.
#[derive(Clone)]
pub struct NodeHandle {
    context: Arc<NodeState>,
    mailbox: Mailbox,
    caller_driver: Arc<OnceLock<CallerDriver>>,
}

impl NodeRuntime {
    /// Binds the listeners and starts the control thread. `describe` encodes the node's metrics.
    pub fn start(
        config: Config,
        describe: impl Fn(NodeReport) -> Vec<u8> + Send + Sync + 'static,
    ) -> Result<Self> {
        config.check()?;
        let context = Arc::new(NodeState {
            incarnation: u128::from_le_bytes(control::random()?),
            budget: crate::Budget::new(config.budget_bytes),
            registry: Default::default(),
            counters: Default::default(),
            driver: OnceLock::new(),
            describe: Box::new(describe),
            next_id: 1.into(),
            config,
        });
        io::check(&context)?;
        let caller_driver = Arc::default();
        let (addresses, mailbox, thread) = control::start(&context, &caller_driver)?;
        let handle = NodeHandle { context, mailbox, caller_driver };
        Ok(Self { handle, addresses, flusher: Flusher::default(), thread: Mutex::new(Some(thread)) })
    }

    /// A handle for a partition or a gate.
    pub fn handle(&self) -> &NodeHandle {
        &self.handle
    }

    /// Where it listens.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Allocates a partition and offers it under `name`. It is flushed every `interval`, at each
    /// record if that is zero, or only when told without one.
    pub fn publish(
        &self,
        name: &str,
        request: PoolRequest,
        interval: Option<Duration>,
        on_task_event: Option<TaskEventHandler>,
    ) -> Result<(Writer, Arc<PublishedPartition>)> {
        let context = &self.handle.context;
        let (config, charges) = request.grant(&context.budget, name, context.config.huge_pages)?;
        let failed = |error| Error::os(format_args!("open partition \"{name}\""), &error);
        let mode = match interval {
            None => FlushMode::Manual,
            Some(Duration::ZERO) => FlushMode::EveryCommit,
            Some(_) => FlushMode::Timer(self.flusher.waker().map_err(failed)?),
        };
        let writer = Writer::create(config, mode).map_err(failed)?;
        let published = Arc::new(PublishedPartition {
            name: name.to_owned(),
            writer: writer.shared().clone(),
            subpartitions: (0..config.subpartitions).map(|_| Arc::default()).collect(),
            size_bytes: config.size_bytes(),
            stopped: OnceLock::new(),
            id: context.new_id(),
            failure: OnceLock::new(),
            on_task_event,
            users: AtomicUsize::new(config.subpartitions + 1),
            _charges: charges,
        });
        context.registry.insert(&published)?;
        if let Some(interval) = interval.filter(|interval| !interval.is_zero()) {
            self.flusher.watch(writer.shared(), interval);
        }
        self.handle.mailbox.post(Command::Published(published.clone()));
        Ok((writer, published))
    }

    /// Requests each of `sources`: an address if it is known, a partition and a subpartition.
    pub fn request(
        &self,
        sources: Vec<(Option<Address>, String, usize)>,
        retry_policy: RetryPolicy,
    ) -> Result<(Arc<GateShared>, Vec<ChannelReader>)> {
        let NodeHandle { context, mailbox, .. } = &self.handle;
        context.registry.stopped().map_or(Ok(()), Err)?;
        let minimum_bytes = |address: &Option<Address>| match address {
            Some(address) if *address == Address::this_node() || address.socket_path().is_some() => 0,
            _ => REMOTE_CHANNEL_BYTES,
        };
        let total_bytes = sources.iter().map(|(address, ..)| minimum_bytes(address)).sum();
        let what = format!("a gate of {} channels", sources.len());
        let mut charge = context.budget.reserve(Use::GateMinimum, total_bytes, &what)?;
        let ready = Arc::new(ReadySet::new(sources.len()).map_err(|error| Error::os("open a gate", &error))?);
        let gate = Arc::new(GateShared { id: context.new_id(), retry_policy, ready });
        let control = mailbox.clone();
        let commands: CommandSender =
            Arc::new(move |channel, command| control.post(Command::ChannelCommand(channel, command)));
        let mut readers = Vec::with_capacity(sources.len());
        for (index, (address, partition, subpartition)) in sources.into_iter().enumerate() {
            let close_guard = Arc::new(CloseGuard {
                channel: context.new_id(),
                commands: commands.clone(),
                finished: false.into(),
            });
            let signal = Signal::new(&gate.ready, index).expect("the set has an entry for each channel");
            let channel = ChannelHandle::new(&close_guard, gate.clone(), signal, partition, subpartition);
            let reader = ChannelReader::new(channel, close_guard.clone());
            let request = Request::new(
                reader.handle().clone(),
                &close_guard,
                charge.split_off(minimum_bytes(&address)),
            );
            mailbox.post(Command::Request(Box::new(request)));
            address.map_or(Ok(()), |address| reader.handle().locate(&address))?;
            readers.push(reader);
        }
        Ok((gate, readers))
    }

    /// Fetches what the node at `address` says of itself.
    pub fn inspect(&self, address: Address) -> Result<Vec<u8>> {
        let (reply, answer) = std::sync::mpsc::channel();
        self.handle.mailbox.post(Command::Inspect(address, reply));
        answer.recv().unwrap_or_else(|_| Err(Error::shutdown()))
    }

    /// The observable nodes of this user, in this network namespace.
    pub fn discover() -> Result<Vec<Address>> {
        use std::os::unix::fs::MetadataExt;
        let table =
            std::fs::read("/proc/net/unix").map_err(|error| Error::os("list Unix sockets", &error))?;
        let uid = nix::unistd::geteuid().as_raw();
        // A process of another PID namespace cannot be looked up. The handshake then checks its user.
        let foreign =
            |pid| std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() != uid);
        let mut nodes: Vec<_> =
            String::from_utf8_lossy(&table).lines().filter_map(Address::from_socket_table).collect();
        nodes.sort_by_cached_key(|(address, pid)| (*pid, address.to_string()));
        nodes.dedup();
        Ok(nodes.into_iter().filter(|(_, pid)| !foreign(*pid)).map(|(address, _)| address).collect())
    }

    /// Waits until every partition has been consumed or has failed.
    pub fn drain(&self, timeout: Duration) -> Result<()> {
        self.handle.context.registry.wait_until_empty(timeout).map_or(Ok(()), |name| {
            Err(Error::new(
                ErrorKind::TimedOut,
                format!("partition \"{name}\" was not consumed within {timeout:?}"),
            ))
        })
    }

    /// Fails what is still open, closes every connection and listener, and ends the threads.
    pub fn shutdown(&self) {
        self.handle.context.registry.stop(&Error::shutdown());
        self.handle.mailbox.post(Command::Stop(Error::shutdown()));
        // A callback or a waker may drop the node, on a thread that the control thread waits for.
        let own_thread = std::thread::current().name().is_some_and(|name| name.starts_with("tidegate-"));
        if !own_thread && let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
        self.flusher.stop();
    }
}

impl Drop for NodeRuntime {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl NodeHandle {
    /// The node's counters.
    pub fn report(&self) -> NodeReport {
        self.context.report()
    }

    /// Counts payload bytes that were copied.
    pub fn count_copy(&self, len: usize) {
        self.context.counters.copied_bytes.fetch_add(len as u64, std::sync::atomic::Ordering::Relaxed);
    }

    /// The I/O work that callers do themselves, if the node is set up so and has any.
    #[inline]
    pub fn caller_driver(&self) -> Option<&CallerDriver> {
        self.caller_driver.get()
    }

    /// Passes rings of `doorbell` from other processes on to its task, until the guard is dropped.
    pub fn relay(&self, doorbell: &Arc<Doorbell>) -> Box<dyn Send + Sync> {
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        self.mailbox.post(Command::Relay(doorbell.clone(), dropped));
        Box::new(guard)
    }

    /// Rings `doorbell` at `deadline`, unless the guard is dropped first.
    pub fn ring_at(&self, doorbell: &Arc<Doorbell>, deadline: std::time::Instant) -> Box<dyn Send + Sync> {
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        self.mailbox.post(Command::Alarm(doorbell.clone(), deadline, dropped));
        Box::new(guard)
    }

    /// The writer of `published` has written its last. Its name is free once its consumers have left.
    pub fn end(&self, published: &PublishedPartition) {
        if published.leave() {
            self.retire(published);
        }
    }

    /// Frees `published`'s name now.
    pub fn retire(&self, published: &PublishedPartition) {
        self.context.registry.retire(published);
    }

    /// Frees `published`'s name, and gives `reason` to consumers that ask for it from now on.
    pub fn withdraw(&self, published: &PublishedPartition, reason: &str) {
        let _ = published.failure.set(limits::cut_reason(reason).to_owned());
        self.retire(published);
    }
}
