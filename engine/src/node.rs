//! The node and its settings.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tidegate_transport::{Address, Config, Driver, Error, ErrorExt, NodeRuntime, Result, ToAddress, limits};

use crate::metrics::probe::NodeProbe;
use crate::node_inner::{NodeInner, RecordRules, check_name};
use crate::{GateBuilder, NodeMetrics, PartitionBuilder, StoredPartition};

/// One process's endpoint: its memory budget, its partitions and its connections.
///
/// Clones share the node. Dropping the last one shuts it down, and whatever is still open on it
/// fails. Drop it before the process exits, so that its last acknowledgements are sent.
///
/// A node stays with the parent of a `fork`. In the child, it and all that is open on it give
/// [`ErrorKind::Forked`](crate::ErrorKind::Forked), and drop without any effect.
///
/// ```
/// let node = tidegate::Node::builder()
///     .listen("127.0.0.1:0")
///     .secret("the same on every node")
///     .memory_budget_bytes(64 << 20)
///     .start()?;
/// println!("consumers find this node at {}", node.addresses()[0]);
/// assert_eq!(node.metrics().budget_bytes, 64 << 20);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Node(Arc<NodeInner>);

impl Node {
    /// A node with the default settings, which listens nowhere.
    pub fn builder() -> NodeBuilder {
        let rules = RecordRules {
            max_bytes: 1 << 30,
            spill_threshold_bytes: 5 << 20,
            spill_dir: std::env::temp_dir(),
            spill: Default::default(),
        };
        NodeBuilder { config: Config::default(), rules, name: None, error: None }
    }

    /// Where it listens, in the order given, with the real port in place of port 0.
    pub fn addresses(&self) -> &[Address] {
        self.0.runtime.addresses()
    }

    /// Prepares a partition that consumers find under `name`.
    ///
    /// Consumers that ask for a name after its partition has ended are told how it ended, until
    /// the name is opened again. So give each attempt at a task a name of its own.
    pub fn partition(&self, name: impl Into<String>) -> PartitionBuilder {
        PartitionBuilder::new(self.0.clone(), name.into())
    }

    /// Serves the partitions that are [stored](PartitionBuilder::store) in `folder`, and returns them in the
    /// order of their names. The folder may be read-only, and several nodes may serve it.
    ///
    /// A partition that cannot be served is left out: one that is still being written, or whose header is
    /// damaged, or whose name this node has already. The cause is logged, consumers that ask for it are told,
    /// and [`serve_each`](Self::serve_each) returns it. The call fails if no partition can be served. A later
    /// call adds those that have become ready. The files are synced before they are offered.
    pub fn serve(&self, folder: impl AsRef<Path>) -> Result<Vec<StoredPartition>> {
        let outcomes = self.serve_each(folder)?;
        if outcomes.iter().all(Result::is_err) {
            return outcomes.into_iter().collect();
        }
        let log = |error: &Error| tidegate_transport::log!(WARN, "a stored partition is not served: {error}");
        Ok(outcomes.into_iter().filter_map(|outcome| outcome.inspect_err(log).ok()).collect())
    }

    /// Like [`serve`](Self::serve), with an outcome for each partition in `folder`. An error names the
    /// partition, or its file if the name cannot be read.
    pub fn serve_each(&self, folder: impl AsRef<Path>) -> Result<Vec<Result<StoredPartition>>> {
        let outcomes = self.0.runtime.serve(folder.as_ref())?;
        Ok(outcomes.into_iter().map(|outcome| outcome.map(StoredPartition)).collect())
    }

    /// The stored partition that this node writes or serves under `name`.
    pub fn stored(&self, name: &str) -> Option<StoredPartition> {
        self.0.runtime.stored(name).map(StoredPartition)
    }

    /// Prepares a gate.
    pub fn gate(&self) -> GateBuilder {
        GateBuilder::new(self.0.clone())
    }

    /// A snapshot of this node.
    pub fn metrics(&self) -> NodeMetrics {
        let snapshot = |()| self.0.probe.snapshot(self.0.runtime.handle());
        self.0.runtime.check_origin().map(snapshot).unwrap_or_default()
    }

    /// Fetches a snapshot of the node at `address`, under the same access rules as a channel.
    /// It makes one attempt, and blocks for at most the handshake timeout.
    ///
    /// ```
    /// # use tidegate::Node;
    /// let watched = Node::builder().listen("127.0.0.1:0").start()?;
    /// let _orders = watched.partition("orders").open()?;
    ///
    /// let snapshot = Node::builder().start()?.inspect(&watched.addresses()[0])?;
    /// assert_eq!(snapshot.partitions[0].name, "orders");
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn inspect(&self, address: impl ToAddress) -> Result<NodeMetrics> {
        let address = address.to_address()?;
        let snapshot = self.0.runtime.inspect(address.clone())?;
        serde_json::from_slice(&snapshot).map_err(|error| {
            Error::protocol(&address.to_string(), format_args!("its snapshot is malformed: {error}"))
        })
    }

    /// Connects to the node at `address`, unless it is connected, and returns the address under which that
    /// node's gates find this one. It is the same for every peer, and works for as long as the connection
    /// lasts. It makes one attempt. This node must [serve dialed peers](NodeBuilder::serve_dialed_peers).
    ///
    /// ```
    /// # use tidegate::Node;
    /// let collector = Node::builder().listen("127.0.0.1:0").start()?;
    /// let behind_firewall = Node::builder().serve_dialed_peers(true).start()?;
    /// let finish = behind_firewall.partition("logs").open()?.finish();
    ///
    /// let address = behind_firewall.connect(&collector.addresses()[0])?;
    /// // The application passes the address on, as text or in a task event.
    /// let mut gate = collector.gate().channel(address, "logs", 0).open()?;
    /// while gate.next()?.is_some() {}
    /// finish.wait()?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn connect(&self, address: impl ToAddress) -> Result<Address> {
        self.0.runtime.connect(address.to_address()?)
    }

    /// Addresses to [`inspect`](Node::inspect) this user's nodes at, in this network namespace.
    pub fn discover() -> Result<Vec<Address>> {
        NodeRuntime::discover()
    }

    /// Fails whatever is still open, and closes every connection and listener. Records that were
    /// kept stay valid. It blocks while its last messages leave, for a second at most, and while
    /// stored partitions write what was flushed.
    pub fn shutdown(&self) {
        self.0.runtime.shutdown();
    }

    /// Waits up to `timeout` until every partition has been consumed or has failed, and then
    /// shuts down either way. The error names a partition that was cut off. A stored one counts
    /// while it is written or read.
    pub fn shutdown_timeout(&self, timeout: Duration) -> Result<()> {
        let drained = self.0.runtime.drain(timeout);
        self.shutdown();
        drained
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}

/// The settings of a [`Node`]. They are checked by [`start`](NodeBuilder::start).
#[must_use]
pub struct NodeBuilder {
    config: Config,
    rules: RecordRules,
    name: Option<String>,
    error: Option<Error>,
}

impl NodeBuilder {
    /// Serves partitions at `address`, besides any given before.
    ///
    /// Without a [`secret`](Self::secret) or certificates, a loopback port admits only this user and
    /// those of [`allow_user`](Self::allow_user), and any other port is refused.
    /// [`insecure`](Self::insecure) lifts both limits.
    pub fn listen(mut self, address: impl ToAddress) -> Self {
        match address.to_address() {
            Ok(address) => self.config.listen.push(address),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Lets every node that this one dials read its partitions, on that same connection. Off by default:
    /// then only a peer that has passed a listener may. See [`Node::connect`].
    pub fn serve_dialed_peers(mut self, serves: bool) -> Self {
        self.config.serve_dialed_peers = serves;
        self
    }

    /// Names the node in its metrics, and so in `tidegate top`. Without one, that shows the command line.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The ceiling on the node's buffers: 256 MiB by default, and at least 512 KiB. Memory is charged to it as
    /// partitions and gates open. A partition's minimum must leave a sixteenth of it for gates, whose remote
    /// channels take 8 KiB each.
    pub fn memory_budget_bytes(mut self, bytes: usize) -> Self {
        self.config.budget_bytes = bytes;
        self
    }

    /// The most that one TCP channel may have on its way to this node, or unread in it: at least
    /// 6 KiB. A channel's window follows its link and its reader by itself, and without this setting
    /// it can reach about a 24th of the budget that is free.
    ///
    /// A window shrinks as its gate slows down. If the producer falls idle, it does so within two heartbeats,
    /// which is 2.5 s by default.
    pub fn max_window_bytes(mut self, bytes: usize) -> Self {
        self.config.max_window_bytes = Some(bytes);
        self
    }

    /// A secret that every peer must prove it knows, and is proved to. It is never sent. With it every
    /// TCP connection runs inside TLS 1.3, unless [`encrypt`](Self::encrypt) turns that off. The proof
    /// is bound to the session, so a relay in the middle fails.
    ///
    /// White space at either end and a byte-order mark do not count, so a key file can be passed as it is.
    pub fn secret(mut self, secret: impl Into<Vec<u8>>) -> Self {
        let secret = secret.into();
        self.config.secret =
            Some(secret.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&secret).trim_ascii().to_vec());
        self
    }

    /// Whether a [`secret`](Self::secret) means TLS, as it does by default. With `false` peers still
    /// prove the secret, but someone on the path can read and change the records. Both nodes must make
    /// the same choice: neither falls back. A node with certificates encrypts whatever this says.
    ///
    /// A build without the default feature `tls` refuses `true`, and needs `false` to listen or dial
    /// beyond loopback with a secret.
    pub fn encrypt(mut self, encrypt: bool) -> Self {
        self.config.encrypt = Some(encrypt);
        self
    }

    /// Encrypts every TCP connection with mutual TLS 1.3. Both sides show a certificate, and the
    /// dialer checks the host name or the IP address that it dialed. A [`secret`](Self::secret),
    /// if there is one, is checked too. The node never falls back to plain TCP.
    ///
    /// ```no_run
    /// use tidegate::{Certificates, Node};
    ///
    /// // When the files are renewed, new connections use the new ones.
    /// let certificates = Certificates::from_files("node.pem", "node.key", "ca.pem")?;
    /// let node = Node::builder().listen("0.0.0.0:7400").certificates(certificates).start()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "tls")]
    pub fn certificates(mut self, certificates: crate::Certificates) -> Self {
        self.config.certificates = Some(certificates);
        self
    }

    /// The name to check in every listener's certificate, in place of the host that was dialed. It serves where
    /// the certificate names a service, and the address is a pod's or a tunnel's.
    pub fn tls_name(mut self, name: impl Into<String>) -> Self {
        self.config.tls_name = Some(name.into());
        self
    }

    /// Lets a node without a secret or certificates listen beyond loopback, and talk over TCP to any
    /// user of this host. On loopback each end checks the other's user, so both nodes need it.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.config.insecure = insecure;
        self
    }

    /// Admits processes of this user too, to shared memory and to a loopback port without credentials.
    /// Both nodes must allow the other's user.
    ///
    /// A user namespace shows all users that it does not map as 65534. Inside one, allowing that
    /// id lets them all in, and so takes effect only together with a [`secret`](Self::secret).
    pub fn allow_user(mut self, uid: u32) -> Self {
        self.config.allowed_users.push(uid);
        self
    }

    /// Whether other nodes, and so `tidegate top`, may [`inspect`](Node::inspect) this one. On by
    /// default, which opens an abstract Unix socket for the node's own user.
    pub fn observable(mut self, observable: bool) -> Self {
        self.config.observable = observable;
        self
    }

    /// What runs the TCP connections.
    pub fn driver(mut self, driver: Driver) -> Self {
        self.config.driver = driver;
        self
    }

    /// Lets [`try_next`](crate::Gate::try_next) and its like read the sockets too, at the price of a
    /// system call whenever the gate is empty. It selects the polling driver. Without it, a flush
    /// and a read that waits already make their own system calls.
    pub fn caller_driven(mut self, caller_driven: bool) -> Self {
        self.config.caller_driven = caller_driven;
        self
    }

    /// The most I/O threads to spread TCP connections over: 1 by default, and up to 64. Each connection stays
    /// on one thread.
    pub fn io_threads(mut self, count: usize) -> Self {
        self.config.io_threads = count;
        self
    }

    /// Spreads the channels from one peer over this many TCP connections: 1 by default, and up to
    /// 64. That helps where the network caps each flow. The larger of the two nodes' settings
    /// applies, and a channel stays on one connection.
    pub fn connections(mut self, count: usize) -> Self {
        self.config.connections = count;
        self
    }

    /// Lets the kernel send large batches straight from the pool, with io_uring's zero-copy send. Off by
    /// default: it can only pay on a real network card, and does nothing under TLS. It needs Linux 6.1. Without
    /// that, or past the locked-memory limit, sends are copied as usual. A buffer stays taken until the peer
    /// acknowledges it.
    pub fn zero_copy_send(mut self, zero_copy: bool) -> Self {
        self.config.zero_copy_send = zero_copy;
        self
    }

    /// Pins the I/O threads to these CPUs, one each, in turn.
    pub fn pin_io_threads(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.config.io_cpus = cpus.into_iter().collect();
        self
    }

    /// The TCP congestion control, such as `cubic`, in place of the host's default.
    pub fn congestion_control(mut self, name: impl Into<String>) -> Self {
        self.config.congestion_control = Some(name.into());
        self
    }

    /// Backs pools and receive buffers with huge pages where the host offers them. A pool of 4 MiB or more is
    /// then committed whole when it opens, in pages of 2 MiB, and never grows. The pool of a stored partition
    /// has none.
    pub fn huge_pages(mut self, huge_pages: bool) -> Self {
        self.config.huge_pages = huge_pages;
        self
    }

    /// The time within which a TCP peer that has gone silent is reported lost: 10 s by default.
    /// Its range is 50 ms to a day.
    pub fn liveness_timeout(mut self, timeout: Duration) -> Self {
        self.config.liveness_timeout = timeout;
        self
    }

    /// The time that a node has to answer an attempt to connect, and then again for each later step of the
    /// handshake: 5 s by default. Its range is 50 ms to a day.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.config.handshake_timeout = timeout;
        self
    }

    /// The largest record to write or to put together: 1 GiB by default, and under 2 GiB.
    pub fn max_record_bytes(mut self, bytes: usize) -> Self {
        self.rules.max_bytes = bytes;
        self
    }

    /// The size above which a record that spans buffers is put together in an unlinked file, and
    /// handed over mapped: 5 MiB by default.
    pub fn spill_threshold_bytes(mut self, bytes: usize) -> Self {
        self.rules.spill_threshold_bytes = bytes;
        self
    }

    /// Where those files go: the temporary directory by default.
    pub fn spill_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.rules.spill_dir = dir.into();
        self
    }

    /// Binds the listeners and starts the node.
    pub fn start(self) -> Result<Node> {
        self.error.map_or(Ok(()), Err)?;
        self.name.as_deref().map_or(Ok(()), check_name)?;
        if self.rules.max_bytes > limits::RECORD_BYTES {
            return Err(Error::invalid(format!("max_record_bytes can be {} at most", limits::RECORD_BYTES)));
        }
        // Registering is quickest before the node's threads exist.
        if !tidegate_shm::has_membarrier() {
            tidegate_transport::log!(WARN, "membarrier is forbidden here, so every write pays for a fence");
        }
        let probe = Arc::new(NodeProbe::new(self.name));
        let described = probe.clone();
        let describe =
            move |node: &_| serde_json::to_vec(&described.snapshot(node)).expect("metrics are plain data");
        let runtime = NodeRuntime::start(self.config, describe)?;
        probe.addresses.get_or_init(|| runtime.addresses().iter().map(ToString::to_string).collect());
        Ok(Node(Arc::new(NodeInner { runtime, rules: Arc::new(self.rules), probe })))
    }
}

impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder").field("listen", &self.config.listen).finish_non_exhaustive()
    }
}
