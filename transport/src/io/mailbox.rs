//! The control thread's one queue. Other threads and its own tasks all report through it, so what one
//! of them posts is handled in order.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use tidegate_shm::{Doorbell, Loan};
use tokio::sync::{mpsc, oneshot};

use super::tcp::TcpConnection;
use crate::proto::control::{ConnectionId, Input};
use crate::proto::message::Message;
use crate::{Address, Error, Peer, Result};

/// The socket of a connection whose handshake is over.
pub(crate) enum PeerSocket {
    Unix(UnixStream),
    Tcp(Box<TcpConnection>),
}

/// A connection whose handshake is over.
pub(crate) struct Established {
    pub(crate) id: ConnectionId,
    pub(crate) socket: PeerSocket,
    pub(crate) peer: Peer,
    pub(crate) incarnation: u128,
    /// The peer dialed, and so has passed a listener.
    pub(crate) accepted: bool,
}

/// What an I/O thread tells the control thread.
pub(crate) enum IoEvent {
    /// A message, and its part of what its connection may have waiting.
    Message(ConnectionId, Message, Loan),
    Down(ConnectionId, Error),
    /// Rings of a connection that is down. Dropping one closes it, and a writer that finds its ring
    /// closed asks why. So they are dropped here, after the `Down` that has put the reason on record.
    Discard(#[allow(dead_code)] Box<dyn Send>),
    /// The thread has ended, and its connections with it.
    Died(Error),
}

pub(crate) enum ControlCommand {
    /// For the state machine.
    Input(Input),
    /// Take a connection into use, and say how that went.
    Establish(Established, oneshot::Sender<Result<()>>),
    /// From the I/O thread of this number.
    Io(usize, IoEvent),
    /// Answered once all that was posted before it has been handled.
    Sync(oneshot::Sender<()>),
    /// Pass a doorbell's rings from other processes on to its task, until the receiver's sender is dropped.
    Relay(Arc<Doorbell>, oneshot::Receiver<()>),
    /// Ring a doorbell at a time, unless the receiver's sender is dropped first.
    Alarm(Arc<Doorbell>, Instant, oneshot::Receiver<()>),
    /// Fetch another node's metrics.
    Inspect(Address, std::sync::mpsc::Sender<Result<Vec<u8>>>),
    /// Make sure that there is a connection to another node.
    Connect(Address, std::sync::mpsc::Sender<Result<()>>),
}

#[derive(Clone)]
pub(crate) struct Mailbox(mpsc::UnboundedSender<ControlCommand>);

impl Mailbox {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<ControlCommand>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Once the thread has stopped, a command is dropped, which fails whatever waits for it.
    pub(crate) fn post(&self, command: ControlCommand) {
        let _ = self.0.send(command);
    }

    pub(crate) fn input(&self, input: Input) {
        self.post(ControlCommand::Input(input));
    }
}
