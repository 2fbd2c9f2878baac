//! Control messages on a Unix socket: each is a `u32` length and its bytes, and descriptors
//! travel with the first byte of their message. The socket's closing is the peer's death notice.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tidegate_shm::{ReadySet, SharedWriter};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::{Control, Shared, Task};
use crate::io::ConnectionId;
use crate::proto::message::Message;
use crate::{Error, ErrorExt, limits};

const CMSG_BYTES: usize = rustix::cmsg_space!(ScmRights(3));
const BATCH_BYTES: usize = 32 << 10;

/// Whose descriptors go with a message.
pub(super) enum Enclosure {
    None,
    Gate(Arc<ReadySet>),
    Memory(Arc<SharedWriter>),
}

impl Enclosure {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::None => Vec::new(),
            Self::Gate(ready) => ready.descriptors().into_iter().flatten().collect(),
            Self::Memory(source) => source.descriptors().into(),
        }
    }
}

type Socket = Rc<AsyncFd<Arc<UnixStream>>>;

pub(super) struct Pipe {
    /// Whoever reads the peer's memory holds this too: while it is open, the peer reuses nothing.
    pub(super) socket: Arc<UnixStream>,
    send_queue: mpsc::UnboundedSender<(Vec<u8>, Enclosure)>,
    unsent_bytes: Rc<Cell<usize>>,
    writer: tokio::task::JoinHandle<()>,
    _reader: Task,
}

impl Pipe {
    pub(super) fn open(
        control: &Control,
        link: ConnectionId,
        stream: tokio::net::UnixStream,
        peer: &Arc<str>,
    ) -> io::Result<Self> {
        let socket = Arc::new(stream.into_std()?);
        let watched = Rc::new(crate::io::watch::socket(socket.clone())?);
        let (send_queue, unsent) = mpsc::unbounded_channel();
        let unsent_bytes = Rc::new(Cell::new(0));
        let writing = write(watched.clone(), unsent, unsent_bytes.clone());
        let (shared, to) = (control.shared(), peer.clone());
        let writer = control.spawn(async move {
            // The socket stays open: its end would tell the peer to reuse what is still read here.
            if let Err(error) = writing.await {
                shared.borrow_mut().on_link_down(
                    link,
                    &Error::os(format_args!("write to {to}"), &error),
                    false,
                );
            }
        });
        let (shared, peer, backlog) = (control.shared(), peer.clone(), unsent_bytes.clone());
        let reader = control.spawn_owned(async move {
            let (error, peer_is_gone) = match read(&watched, &shared, link, &backlog).await {
                Ok(()) => (Error::peer_lost(&peer, "it exited, or its node shut down"), true),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    (Error::protocol(&peer, error), false)
                }
                Err(error) => (Error::peer_lost(&peer, error), false),
            };
            shared.borrow_mut().on_link_down(link, &error, peer_is_gone);
        });
        Ok(Self { socket, send_queue, unsent_bytes, writer, _reader: reader })
    }

    pub(super) fn send(&self, message: &Message, enclosure: Enclosure) {
        let body = message.encode();
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        self.unsent_bytes.set(self.unsent_bytes.get() + weight(&bytes));
        // The writer is gone only if the peer is, which the reader reports.
        let _ = self.send_queue.send((bytes, enclosure));
    }

    /// Stops reading. The task that is returned ends when all is written.
    pub(super) fn into_writer(self) -> tokio::task::JoinHandle<()> {
        self.writer
    }
}

/// What a queued message takes in memory.
fn weight(bytes: &[u8]) -> usize {
    bytes.len() + 64
}

async fn write(
    socket: Socket,
    mut unsent: mpsc::UnboundedReceiver<(Vec<u8>, Enclosure)>,
    unsent_bytes: Rc<Cell<usize>>,
) -> io::Result<()> {
    let mut next = unsent.recv().await;
    while let Some((mut bytes, mut enclosure)) = next.take() {
        unsent_bytes.set(unsent_bytes.get() - weight(&bytes));
        while let Ok(more) = unsent.try_recv() {
            if bytes.len() >= BATCH_BYTES || !matches!(more.1, Enclosure::None) {
                next = Some(more);
                break;
            }
            unsent_bytes.set(unsent_bytes.get() - weight(&more.0));
            bytes.extend(more.0);
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match socket
                .async_io(Interest::WRITABLE, |socket| send(socket, rest, &enclosure.descriptors()))
                .await
            {
                Ok(len) => (rest, enclosure) = (&rest[len..], Enclosure::None),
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

/// Hands messages to `control` until the peer closes its socket.
async fn read(
    socket: &Socket,
    control: &Shared,
    link: ConnectionId,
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
            let descriptors = match message {
                Message::Gate { .. } | Message::Memory { .. } => {
                    enclosures.pop_front().ok_or_else(|| fault("descriptors are missing"))?
                }
                _ => Vec::new(),
            };
            control.borrow_mut().on_message(link, message, descriptors);
            rest = after;
        }
        let left = filled - rest.len()..filled;
        filled = left.len();
        buffer.copy_within(left, 0);
        if enclosures.len() > 1 {
            return Err(fault("it sends descriptors that nothing asked for"));
        }
        if unsent_bytes.get() > limits::MESSAGE_BACKLOG_BYTES {
            return Err(fault("it sends requests and reads no answers"));
        }
    }
}

/// The descriptors of a message, or the error of a process that had no room for them.
pub(super) fn expect<const N: usize>(descriptors: Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    descriptors.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))
}
