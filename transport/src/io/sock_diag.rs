//! Asking the kernel's socket diagnostics about the sockets of this network namespace.

use std::io::{self, Read};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use socket2::{Domain, Protocol, Socket, Type};

/// The kernel's largest batch of answers.
const BATCH_BYTES: usize = 32 << 10;

/// How many sockets a request is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    One,
    AllThatMatch,
}

/// Sends `request`, and returns its answers.
pub(super) fn ask(request: SockDiagMessage, scope: Scope) -> io::Result<Vec<SockDiagMessage>> {
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol))?;
    let (mut request, mut batch) = (NetlinkMessage::from(request), vec![0; BATCH_BYTES]);
    request.header.flags = NLM_F_REQUEST | if scope == Scope::One { 0 } else { NLM_F_DUMP };
    request.finalize();
    let bytes = &mut batch[..request.buffer_len()];
    request.serialize(bytes);
    kernel.send(bytes)?;
    let mut answers = Vec::new();
    loop {
        let len = kernel.read(&mut batch)?;
        let mut rest = &batch[..len];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(message.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(answer) if scope == Scope::One => return Ok(vec![answer]),
                NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(answers),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
}
