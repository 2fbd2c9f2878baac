//! Asking the kernel's socket diagnostics about the sockets of this network namespace.
//!
//! ```text
//! message  0 length: u32   4 type: u16   6 flags: u16   8 sequence and port: 8 bytes   16 body
//! ```
//!
//! Messages are padded to four bytes, and their numbers are in the host's byte order.

use std::io::{self, Read};

use socket2::{Domain, Protocol, Socket, Type};

const HEADER_BYTES: usize = 16;
/// The kernel's largest batch of answers.
const BATCH_BYTES: usize = 32 << 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// How many sockets a request is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    One,
    AllThatMatch,
}

/// Sends the body `request`, and returns the body of each answer.
pub(super) fn ask(request: &[u8], scope: Scope) -> io::Result<Vec<Vec<u8>>> {
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol))?;
    let len = (HEADER_BYTES + request.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | if scope == Scope::One { 0 } else { libc::NLM_F_DUMP }) as u16;
    let kind = SOCK_DIAG_BY_FAMILY;
    kernel.send(
        &[&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], request].concat(),
    )?;
    let (mut answers, mut batch) = (Vec::new(), vec![0; BATCH_BYTES]);
    loop {
        let len = kernel.read(&mut batch)?;
        let mut messages = &batch[..len];
        while !messages.is_empty() {
            let (len, kind) =
                (u32::from_ne_bytes(field(messages, 0)?), u16::from_ne_bytes(field(messages, 4)?));
            let body = take(&mut messages, HEADER_BYTES, len as usize)?;
            match kind {
                SOCK_DIAG_BY_FAMILY if scope == Scope::One => return Ok(vec![body.into()]),
                SOCK_DIAG_BY_FAMILY => answers.push(body.into()),
                // The last message holds zero or an error number.
                _ if i32::from(kind) == libc::NLMSG_DONE && field(body, 0)? == [0; 4] => return Ok(answers),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
}

pub(super) fn field<const N: usize>(bytes: &[u8], at: usize) -> io::Result<[u8; N]> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(io::ErrorKind::InvalidData.into())
}

/// Removes an item of `len` bytes and its padding from `items`, and returns what follows its header.
pub(super) fn take<'a>(items: &mut &'a [u8], header_bytes: usize, len: usize) -> io::Result<&'a [u8]> {
    let body = items.get(header_bytes..len).ok_or(io::ErrorKind::InvalidData)?;
    *items = items.get(len.next_multiple_of(4)..).unwrap_or_default();
    Ok(body)
}
