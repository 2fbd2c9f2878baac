//! Running tasks on the control thread, and what those tasks share.

use std::cell::RefCell;
use std::future::Future;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::mailbox::{ControlCommand, Established, Mailbox};
use crate::proto::control::{ConnectionId, Input};
use crate::proto::peers::Peers;
use crate::{Error, ErrorExt, NodeState, Result};

/// A task that ends when this is dropped.
pub(super) struct Task(pub(super) JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// What the control thread's tasks share. No cell is borrowed across an await.
pub(super) struct TaskContext {
    pub(super) node: Arc<NodeState>,
    pub(super) mailbox: Mailbox,
    pub(super) peers: RefCell<Peers>,
    /// The upgrade tokens of the TCP handshakes in progress.
    pub(super) tokens: RefCell<HashSet<u128>>,
    /// The connections that are up, each with its peer's incarnation.
    pub(super) connections: RefCell<HashMap<ConnectionId, u128>>,
}

impl TaskContext {
    pub(super) fn new(node: Arc<NodeState>, mailbox: Mailbox) -> Rc<Self> {
        let peers = RefCell::new(Peers::new(node.incarnation));
        Rc::new(Self { node, mailbox, peers, tokens: RefCell::default(), connections: RefCell::default() })
    }

    /// Runs `task` to its end. If it panics the node stops, so that nothing waits for it in vain.
    pub(super) fn spawn_detached(&self, task: impl Future<Output = ()> + 'static) -> JoinHandle<()> {
        let guard = StopOnPanic(self.mailbox.clone());
        tokio::task::spawn_local(async move {
            let _guard = guard;
            task.await;
        })
    }

    /// Likewise, for as long as the result is kept.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) -> Task {
        Task(self.spawn_detached(task))
    }

    /// Hands a connection to the control thread, and waits until it is in use.
    pub(super) async fn establish(&self, connection: Established) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        self.mailbox.post(ControlCommand::Establish(connection, reply));
        outcome.await.unwrap_or_else(|_| Err(Error::shutdown()))
    }

    /// Holds a place for a new TCP connection to a peer. `None` if it would be one too many.
    pub(super) fn reserve(&self, incarnation: u128, certificate: Option<Vec<u8>>) -> Option<Reservation<'_>> {
        let id = self.node.new_id();
        self.peers
            .borrow_mut()
            .reserve(id, incarnation, certificate)
            .then(|| Reservation { context: self, id })
    }
}

struct StopOnPanic(Mailbox);

impl Drop for StopOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.input(Input::Stop(Error::panicked("the node's control thread")));
        }
    }
}

/// Holds a connection's place during the last step of its handshake.
pub(super) struct Reservation<'a> {
    context: &'a TaskContext,
    pub(super) id: ConnectionId,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.context.peers.borrow_mut().withdraw(self.id);
    }
}
