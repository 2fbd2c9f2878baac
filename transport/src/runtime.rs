//! One node's transport: starting it, opening things on it, and stopping it.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use tidegate_shm::{Doorbell, FlushMode, ProcessBound, ReadySet, Writer};

use crate::address::AddressKind;
use crate::io::mailbox::{ControlCommand, Mailbox};
use crate::io::{SharedLoop, control_thread, discover, io_thread};
use crate::node::flusher::Flusher;
use crate::node::state::random;
use crate::proto::control::Input;
use crate::store::{RunningStore, StoreList, StoreSettings, WriterSide, charges};
use crate::{Address, ChannelReader, ChannelSpec, Config, Error, ErrorExt, ErrorKind, GateShared};
use crate::{
    NodeState, PoolRequest, PublishOptions, PublishedPartition, Result, RetryPolicy, check_origin, lock, node,
};

/// A running node. Dropping it shuts the node down.
pub struct NodeRuntime {
    handle: ProcessBound<NodeHandle>,
    addresses: Vec<Address>,
    flusher: ProcessBound<Flusher>,
    stores: ProcessBound<StoreList>,
    thread: ProcessBound<Mutex<Option<JoinHandle<()>>>>,
}

/// A partition that has just been opened.
pub struct Publication {
    /// Its one writer.
    pub writer: Writer,
    /// Its rings, and who reads them.
    pub partition: Arc<PublishedPartition>,
    /// Its store, if it has one.
    pub store: Option<Arc<RunningStore>>,
}

/// What a partition or a gate needs of its node. It does not keep the node running.
#[derive(Clone)]
pub struct NodeHandle {
    state: Arc<NodeState>,
    mailbox: Mailbox,
    io_loops: io_thread::IoLoops,
}

impl NodeRuntime {
    /// Binds the listeners and starts the control thread. `describe` encodes the node's metrics.
    pub fn start(
        config: Config,
        describe: impl Fn(&NodeState) -> Vec<u8> + Send + Sync + 'static,
    ) -> Result<Self> {
        let state = NodeState::new(config, u128::from_le_bytes(random()?), describe)?;
        io_thread::check(&state)?;
        let io_loops = Arc::default();
        let (addresses, mailbox, thread) = control_thread::start(&state, &io_loops)?;
        let control = mailbox.clone();
        Ok(Self {
            stores: ProcessBound::new(StoreList::new(state.clone(), move |input| control.input(input))),
            handle: ProcessBound::new(NodeHandle { state, mailbox, io_loops }),
            addresses,
            flusher: ProcessBound::new(Flusher::default()),
            thread: ProcessBound::new(Mutex::new(Some(thread))),
        })
    }

    /// Fails in a forked child, which has none of the node's threads.
    pub fn check_origin(&self) -> Result<()> {
        check_origin(self.handle.origin())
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
        options: PublishOptions,
        store: Option<StoreSettings>,
    ) -> Result<Publication> {
        self.check_origin()?;
        let state = &self.handle.state;
        let failed = |error| Error::os(format_args!("open partition \"{name}\""), &error);
        let mode = match interval {
            None => FlushMode::Manual,
            Some(Duration::ZERO) => FlushMode::EveryCommit,
            Some(_) => FlushMode::Timer(self.flusher.waker().map_err(failed)?),
        };
        // The store's minimum is held meanwhile, or the pool's floating buffers could take its place.
        let held = store
            .as_ref()
            .map(|_| charges::reserve(state, name, request.subpartitions, options.compression, true))
            .transpose()?;
        let request = PoolRequest { stored: store.is_some(), ..request };
        let writer = request.open(state, name, state.config.huge_pages, mode)?;
        drop(held);
        let (partition, store) = match store {
            None => (state.publish(name, writer.shared(), options)?, None),
            Some(settings) => {
                state.registry.check_free(name)?;
                let log = settings.create_log(
                    name,
                    request.subpartitions,
                    request.alignment,
                    options.compression,
                )?;
                let served = PublishOptions { compression: options.compression, ..Default::default() };
                let partition = state.unnamed_partition(name, writer.shared(), served);
                let side = WriterSide { partition: partition.clone(), on_task_event: options.on_task_event };
                (partition, Some(self.stores.start(log, Some(side))?))
            }
        };
        if let Some(interval) = interval.filter(|interval| !interval.is_zero()) {
            self.flusher.watch(writer.shared(), interval);
        }
        self.handle.mailbox.input(Input::Published(name.into()));
        Ok(Publication { writer, partition, store })
    }

    /// Serves the partitions that are stored in `folder`, each of which succeeds or fails alone.
    pub fn serve(&self, folder: &Path) -> Result<Vec<Result<Arc<RunningStore>>>> {
        self.check_origin()?;
        self.stores.serve(folder)
    }

    /// The stored partition of this name.
    pub fn stored(&self, name: &str) -> Option<Arc<RunningStore>> {
        self.check_origin().ok().and_then(|()| self.stores.find(name))
    }

    /// Opens a gate, and requests each of its `channels`.
    pub fn request(
        &self,
        channels: Vec<ChannelSpec>,
        retry_policy: RetryPolicy,
    ) -> Result<(Arc<GateShared>, Vec<ChannelReader>)> {
        self.check_origin()?;
        let NodeHandle { state, mailbox, .. } = &*self.handle;
        let control = mailbox.clone();
        let commands = Box::new(move |channel, command| control.input(Input::Command(channel, command)));
        state.open_gate(channels, retry_policy, commands, |request| mailbox.input(Input::Request(request)))
    }

    /// Requests one more channel of `gate`, with this `number`.
    pub fn request_later(
        &self,
        gate: &Arc<GateShared>,
        number: usize,
        channel: ChannelSpec,
    ) -> Result<ChannelReader> {
        self.check_origin()?;
        let submit = |request| self.handle.mailbox.input(Input::Request(request));
        Ok(self.handle.state.open_channels(gate, number, vec![channel], submit)?.remove(0))
    }

    /// Connects to the node at `address`, and returns the address at which that one finds this one.
    pub fn connect(&self, address: Address) -> Result<Address> {
        self.check_origin()?;
        let (reply, answer) = std::sync::mpsc::channel();
        self.handle.mailbox.post(ControlCommand::Connect(address, reply));
        answer.recv().unwrap_or_else(|_| Err(Error::shutdown()))?;
        Ok(Address(AddressKind::Peer(self.handle.state.incarnation)))
    }

    /// Fetches what the node at `address` says of itself.
    pub fn inspect(&self, address: Address) -> Result<Vec<u8>> {
        self.check_origin()?;
        let (reply, answer) = std::sync::mpsc::channel();
        self.handle.mailbox.post(ControlCommand::Inspect(address, reply));
        answer.recv().unwrap_or_else(|_| Err(Error::shutdown()))
    }

    /// The observable nodes of this user, in this network namespace.
    pub fn discover() -> Result<Vec<Address>> {
        discover::nodes()
    }

    /// Waits until every partition has been consumed or has failed.
    pub fn drain(&self, timeout: Duration) -> Result<()> {
        self.check_origin()?;
        self.handle.state.registry.wait_until_empty(timeout).map_or(Ok(()), |name| {
            Err(Error::new(
                ErrorKind::TimedOut,
                format!("partition \"{name}\" was not consumed within {timeout:?}"),
            ))
        })
    }

    /// Fails what is still open, closes every connection and listener, and ends the threads.
    pub fn shutdown(&self) {
        if self.check_origin().is_err() {
            return;
        }
        self.handle.state.registry.stop(&Error::shutdown());
        self.handle.mailbox.input(Input::Stop(Error::shutdown()));
        // A callback or a waker may drop the node, on a thread that the control thread waits for.
        if !node::thread::is_own()
            && let Some(thread) = lock(&self.thread).take()
        {
            let _ = thread.join();
        }
        self.flusher.stop();
        self.stores.join();
    }
}

impl Drop for NodeRuntime {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl NodeHandle {
    /// Counts payload bytes that were copied.
    pub fn count_copy(&self, len: usize) {
        self.state.counters.copied_bytes.fetch_add(len as u64, std::sync::atomic::Ordering::Relaxed);
    }

    /// The loop of the I/O thread whose ready set has this `id`, if that is one of this node's.
    pub fn io_loop(&self, id: u64) -> Option<Arc<SharedLoop>> {
        lock(&self.io_loops).iter().filter_map(Weak::upgrade).find(|io_loop| io_loop.id() == id)
    }

    /// Whether a read that does not wait should still look at the sockets.
    #[inline]
    pub fn is_caller_driven(&self) -> bool {
        self.state.config.caller_driven
    }

    /// Has the producers in other processes forward `ready`, as this process has done.
    pub fn report_forwarded(&self, ready: Arc<ReadySet>) {
        self.mailbox.input(Input::Forwarded(ready));
    }

    /// Passes rings of `doorbell` from other processes on to its task, until the guard is dropped.
    pub fn relay(&self, doorbell: &Arc<Doorbell>) -> Box<dyn Send + Sync> {
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        self.mailbox.post(ControlCommand::Relay(doorbell.clone(), dropped));
        Box::new(guard)
    }

    /// Rings `doorbell` at `deadline`, unless the guard is dropped first.
    pub fn ring_at(&self, doorbell: &Arc<Doorbell>, deadline: std::time::Instant) -> Box<dyn Send + Sync> {
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        self.mailbox.post(ControlCommand::Alarm(doorbell.clone(), deadline, dropped));
        Box::new(guard)
    }
}

impl std::ops::Deref for NodeHandle {
    type Target = NodeState;

    fn deref(&self) -> &NodeState {
        &self.state
    }
}
