//! The test's own end of a connection, and of the memory that comes with it.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tidegate::NodeBuilder;
use tidegate_transport::proto::frame::{HEADER_BYTES, Header, Kind};
use tidegate_transport::proto::handshake::{Role, Status};
use tidegate_transport::proto::message::Message;

use crate::common::handshake::{establish, read, shake_hands};

/// Longer than a test may take, as this peer sends no heartbeats.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(600);
const CMSG_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

pub fn patient(node: NodeBuilder) -> NodeBuilder {
    node.liveness_timeout(LIVENESS_TIMEOUT).handshake_timeout(LIVENESS_TIMEOUT)
}

pub struct Remote {
    stream: TcpStream,
    sent_bytes: usize,
}

impl Remote {
    pub fn new(mut stream: TcpStream, role: Role) -> Self {
        stream.set_nodelay(true).unwrap();
        establish(&mut stream, role);
        Self { stream, sent_bytes: 0 }
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        // The node may hang up as soon as it sees the fault.
        let _ = self.stream.write_all(bytes);
        self.sent_bytes += bytes.len();
    }

    /// Sends a frame with the padding that it needs.
    pub fn send(&mut self, kind: Kind, channel: u64, body: &[u8]) {
        let alignment = if let Kind::Data { alignment, .. } = kind { alignment.into() } else { 1 };
        let pad = (self.sent_bytes + HEADER_BYTES).wrapping_neg() % alignment;
        let header = Header { kind, channel, pad: pad as u8, len: body.len() as u32 };
        self.send_bytes(&[&header.encode()[..], &vec![0; pad], body].concat());
    }

    pub fn tell(&mut self, message: &Message) {
        self.send(Kind::Message, 0, &message.encode());
    }

    pub fn hear(&mut self) -> Message {
        Message::decode(&self.skip_to(|kind| kind == Kind::Message)).unwrap()
    }

    /// The padding and body of the next frame that is `wanted`.
    pub fn skip_to(&mut self, wanted: fn(Kind) -> bool) -> Vec<u8> {
        loop {
            let header = Header::decode(&read(&mut self.stream)).unwrap();
            let mut body = vec![0; header.frame_bytes() - HEADER_BYTES];
            self.stream.read_exact(&mut body).unwrap();
            if wanted(header.kind) {
                return body;
            }
        }
    }
}

pub struct Local(UnixStream);

impl Local {
    pub fn new(mut stream: UnixStream, role: Role) -> Self {
        assert_eq!(shake_hands(&mut stream, role), Status::Accepted);
        Self(stream)
    }

    pub fn send_bytes(&mut self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) {
        let mut space = [MaybeUninit::uninit(); CMSG_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        let sent = rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL);
        assert_eq!(sent, Ok(bytes.len()));
    }

    pub fn tell(&mut self, message: &Message, descriptors: &[BorrowedFd<'_>]) {
        let body = message.encode();
        self.send_bytes(&[&(body.len() as u32).to_le_bytes()[..], &body].concat(), descriptors);
    }

    /// The next control message, which must come with `N` descriptors.
    pub fn hear<const N: usize>(&mut self) -> (Message, [OwnedFd; N]) {
        let (mut len, mut space) = ([0; 4], [MaybeUninit::uninit(); CMSG_BYTES]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut len)], &mut ancillary, flags).unwrap();
        let mut descriptors = Vec::new();
        if let Some(RecvAncillaryMessage::ScmRights(rights)) = ancillary.drain().next() {
            descriptors.extend(rights);
        }
        let mut body = vec![0; u32::from_le_bytes(len) as usize];
        self.0.read_exact(&mut body).unwrap();
        (Message::decode(&body).unwrap(), descriptors.try_into().unwrap())
    }
}

/// The words of a control region that the tests write to. All but the header's are the first ring's.
pub mod word {
    pub const VERSION: u64 = 1;
    pub const SUBPARTITIONS: u64 = 2;
    pub const SLOT_COUNT: u64 = 3;
    pub const CURSOR: u64 = 32;
    /// In the first of two rings.
    pub const RELEASED: u64 = 112;
    pub const STATE: u64 = 114;
    pub const PINS: u64 = 116;
    pub const SLOTS_OF_TWO: u64 = 128;
    /// In the only ring.
    pub const SLOTS: u64 = 96;
}

pub fn poke(control: BorrowedFd<'_>, words: &[(u64, u64)]) {
    let control = File::from(control.try_clone_to_owned().unwrap());
    words.iter().for_each(|(word, value)| control.write_all_at(&value.to_le_bytes(), word * 8).unwrap());
}
