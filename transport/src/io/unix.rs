//! Control messages on a Unix socket: each is a `u32` length and its bytes, and descriptors
//! travel with the first byte of their message. The socket's closing is the peer's death notice.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tidegate_shm::{CloseOnFork, Memory, ReadySet, SharedWriter};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};

use super::mailbox::{ControlCommand, Mailbox};
use super::tasks::{Task, TaskContext};
use crate::proto::control::{Attachment, ConnectionId, Enclosure, Input};
use crate::proto::message::Message;
use crate::{Error, ErrorExt, Peer, limits};

const CMSG_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// An [`Enclosure`] while its message waits to be written.
enum QueuedEnclosure {
    /// Weak, so that gates that have given up on a stopped peer hold no descriptors.
    Gate(Weak<ReadySet>),
    Memory(Arc<SharedWriter>),
}

impl QueuedEnclosure {
    /// The requests of a gate that is gone still follow, so that their writers learn of the cancel. They
    /// name `stand_in` as their ready set. It is slow to make, so all such gates of a backlog share it.
    fn send(
        &self,
        socket: &UnixStream,
        bytes: &[u8],
        stand_in: &mut Option<Arc<ReadySet>>,
    ) -> io::Result<usize> {
        match self {
            Self::Gate(ready) => {
                let ready = match ready.upgrade().or_else(|| stand_in.clone()) {
                    Some(ready) => ready,
                    None => stand_in.insert(Arc::new(ReadySet::new(0)?)).clone(),
                };
                send(socket, bytes, ready.descriptors().as_ref().map_or(&[], |descriptors| descriptors))
            }
            Self::Memory(writer) => send(socket, bytes, &writer.descriptors()),
        }
    }
}

type WatchedSocket = Rc<AsyncFd<Arc<CloseOnFork<UnixStream>>>>;
type Outgoing = (Vec<u8>, Option<QueuedEnclosure>);

/// The two tasks that serve one socket. Dropping this ends both.
pub(super) struct UnixConnection {
    queue: mpsc::UnboundedSender<Outgoing>,
    unsent_bytes: Rc<Cell<usize>>,
    writer: Task,
    _reader: Task,
}

impl UnixConnection {
    pub(super) fn open(
        context: &TaskContext,
        id: ConnectionId,
        socket: Arc<CloseOnFork<UnixStream>>,
        peer: &Peer,
    ) -> io::Result<Self> {
        let watched = Rc::new(super::watch::socket(socket)?);
        let (queue, unsent) = mpsc::unbounded_channel();
        let unsent_bytes = Rc::new(Cell::new(0));
        let writing = write(watched.clone(), unsent, unsent_bytes.clone());
        let (mailbox, name) = (context.mailbox.clone(), peer.name.clone());
        let writer = context.spawn(async move {
            // The socket stays open: its end would tell the peer to reuse what is still read here.
            if let Err(error) = writing.await {
                let error = Error::os(format_args!("write to {name}"), &error);
                mailbox.input(Input::Disconnected { id, error, peer_is_gone: false });
            }
        });
        let (mailbox, name, backlog) = (context.mailbox.clone(), peer.name.clone(), unsent_bytes.clone());
        let reader = context.spawn(async move {
            let (error, peer_is_gone) = match read(&watched, &mailbox, id, &backlog).await {
                Ok(()) => (Error::peer_lost(&name, "it exited, or its node shut down"), true),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    (Error::protocol(&name, error), false)
                }
                Err(error) => (Error::peer_lost(&name, &error).caused_by(&error), false),
            };
            mailbox.input(Input::Disconnected { id, error, peer_is_gone });
        });
        Ok(Self { queue, unsent_bytes, writer, _reader: reader })
    }

    pub(super) fn send(&self, message: &Message, enclosure: Option<Enclosure>) {
        let body = message.encode();
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        self.unsent_bytes.set(self.unsent_bytes.get() + weight(&bytes));
        let enclosure = enclosure.map(|enclosure| match enclosure {
            Enclosure::Gate(ready) => QueuedEnclosure::Gate(Arc::downgrade(&ready)),
            Enclosure::Memory(writer) => QueuedEnclosure::Memory(writer),
        });
        // The writer is gone only if the peer is, which the reader reports.
        let _ = self.queue.send((bytes, enclosure));
    }

    /// Stops reading. The task that is returned ends when all is written.
    pub(super) fn into_writer(self) -> Task {
        self.writer
    }
}

/// What a queued message takes in memory.
fn weight(bytes: &[u8]) -> usize {
    bytes.len() + 64
}

async fn write(
    socket: WatchedSocket,
    mut unsent: mpsc::UnboundedReceiver<Outgoing>,
    unsent_bytes: Rc<Cell<usize>>,
) -> io::Result<()> {
    let (mut next, mut stand_in) = (unsent.recv().await, None);
    while let Some((mut bytes, mut enclosure)) = next.take() {
        unsent_bytes.set(unsent_bytes.get() - weight(&bytes));
        while let Ok(more) = unsent.try_recv() {
            // One read of the peer takes no more.
            if bytes.len() >= limits::MESSAGE_BYTES || more.1.is_some() {
                next = Some(more);
                break;
            }
            unsent_bytes.set(unsent_bytes.get() - weight(&more.0));
            bytes.extend(more.0);
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let attempt = |socket: &Arc<CloseOnFork<UnixStream>>| match &enclosure {
                Some(enclosure) => enclosure.send(socket, rest, &mut stand_in),
                None => send(socket, rest, &[]),
            };
            match socket.async_io(Interest::WRITABLE, attempt).await {
                Ok(len) => (rest, enclosure) = (&rest[len..], None),
                Err(error) => match error.raw_os_error() {
                    // The kernel caps a user's descriptors in flight, and gives no notice when some land.
                    Some(libc::ETOOMANYREFS) => tokio::time::sleep(Duration::from_millis(1)).await,
                    // The peer is gone, which the reader reports after its last messages.
                    Some(libc::EPIPE | libc::ECONNRESET) => return Ok(()),
                    _ => return Err(error),
                },
            }
        }
        if next.is_none() {
            stand_in = None;
            next = unsent.recv().await;
        }
    }
    Ok(())
}

fn send(socket: &UnixStream, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CMSG_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)?)
}

/// One read, and the descriptors that came with it. Too few come when the process has run out.
fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<Vec<OwnedFd>>)> {
    let mut space = [MaybeUninit::uninit(); CMSG_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    let enclosed = !descriptors.is_empty() || received.flags.contains(ReturnFlags::CTRUNC);
    Ok((received.bytes, enclosed.then_some(descriptors)))
}

/// Posts messages until the peer closes its socket.
async fn read(
    socket: &WatchedSocket,
    mailbox: &Mailbox,
    id: ConnectionId,
    unsent_bytes: &Cell<usize>,
) -> io::Result<()> {
    let fault = |fault| io::Error::new(io::ErrorKind::InvalidData, fault);
    let (mut buffer, mut filled) = (vec![0; 4 + limits::MESSAGE_BYTES], 0);
    let mut enclosures = VecDeque::new();
    loop {
        match socket.async_io(Interest::READABLE, |socket| receive(socket, &mut buffer[filled..])).await {
            Ok((0, _)) => return Ok(()),
            Ok((len, descriptors)) => {
                filled += len;
                enclosures.extend(descriptors);
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(()),
            Err(error) => return Err(error),
        }
        let mut rest = &buffer[..filled];
        while let Some((len, body)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            if len > limits::MESSAGE_BYTES {
                return Err(fault("a control message is over its size limit"));
            }
            let Some((body, after)) = body.split_at_checked(len) else { break };
            let message = Message::decode(body).map_err(fault)?;
            let attachment = match message {
                Message::Gate { .. } => {
                    enclosures.pop_front().map(|fds| Attachment::Gate(map(fds, ReadySet::attach)))
                }
                Message::Memory { .. } => {
                    enclosures.pop_front().map(|fds| Attachment::Memory(map(fds, Memory::attach)))
                }
                _ => None,
            };
            mailbox.input(Input::Message(id, message, attachment));
            rest = after;
        }
        let left = filled - rest.len()..filled;
        filled = left.len();
        buffer.copy_within(left, 0);
        if enclosures.len() > 1 {
            return Err(fault("it sends descriptors that nothing asked for"));
        }
        // Read no more until these are handled, so that a peer cannot fill the mailbox.
        let (reply, handled) = oneshot::channel();
        mailbox.post(ControlCommand::Sync(reply));
        let _ = handled.await;
        if unsent_bytes.get() > limits::MESSAGE_BACKLOG_BYTES {
            return Err(fault("it sends requests and reads no answers"));
        }
    }
}

/// Maps a peer's memory. Too few descriptors mean that this process had no room for them.
fn map<const N: usize, T>(
    descriptors: Vec<OwnedFd>,
    attach: fn([OwnedFd; N]) -> io::Result<T>,
) -> io::Result<Arc<T>> {
    attach(descriptors.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?).map(Arc::new)
}
