//! Finding this user's nodes in this network namespace, without connecting to any.
//!
//! The kernel's socket diagnostics give each listener's name and owner:
//!
//! ```text
//! message    0 length: u32   4 type: u16   6 flags: u16   8 sequence and port: 8 bytes   16 body
//! request    0 family: u8   4 states: u32   8 inode: u32   12 attributes to show: u32   16 cookie: 8 bytes
//! answer     0 the socket's summary: 16 bytes   16 attributes
//! attribute  0 length: u16   2 type: u16   4 value
//! ```
//!
//! Messages and attributes are padded to four bytes, and all numbers are in the host's byte order.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use socket2::{Domain, Protocol, Socket, Type};

use crate::{Address, Error, ErrorExt, Result};

const HEADER_BYTES: usize = 16;
const SUMMARY_BYTES: usize = 16;
/// The kernel's largest batch of answers.
const BATCH_BYTES: usize = 32 << 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const STATE_LISTEN: u32 = 1 << 10;
const SHOW_NAME_AND_UID: u32 = 0x01 | 0x40;
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_UID: u16 = 7;

/// The inspection addresses of this user's nodes, in the order of their process ids.
pub(crate) fn nodes() -> Result<Vec<Address>> {
    let uid = nix::unistd::geteuid().as_raw();
    let found = by_socket_owner(uid).or_else(|_| by_process_owner(uid));
    let mut nodes = found.map_err(|error| Error::os("list Unix sockets", &error))?;
    nodes.sort_by_cached_key(|(address, pid)| (*pid, address.to_string()));
    nodes.dedup();
    Ok(nodes.into_iter().map(|(address, _)| address).collect())
}

/// It needs Linux 5.3, with `unix_diag`.
fn by_socket_owner(uid: u32) -> io::Result<Vec<(Address, u32)>> {
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol))?;
    kernel.send(&request())?;
    let (mut nodes, mut batch) = (Vec::new(), vec![0; BATCH_BYTES]);
    loop {
        let len = kernel.read(&mut batch)?;
        let mut messages = &batch[..len];
        while !messages.is_empty() {
            let (len, kind) =
                (u32::from_ne_bytes(field(messages, 0)?), u16::from_ne_bytes(field(messages, 4)?));
            let body = take(&mut messages, HEADER_BYTES, len as usize)?;
            match kind {
                SOCK_DIAG_BY_FAMILY => nodes.extend(node_of(body, uid)?),
                // The last message holds zero or an error number.
                _ if i32::from(kind) == libc::NLMSG_DONE && field(body, 0)? == [0; 4] => return Ok(nodes),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
}

fn request() -> [u8; HEADER_BYTES + 24] {
    let mut bytes = [0; HEADER_BYTES + 24];
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_ne_bytes());
    bytes[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    bytes[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let body = &mut bytes[HEADER_BYTES..];
    body[0] = libc::AF_UNIX as u8;
    body[4..8].copy_from_slice(&STATE_LISTEN.to_ne_bytes());
    body[12..16].copy_from_slice(&SHOW_NAME_AND_UID.to_ne_bytes());
    bytes
}

/// The node that an answer describes, if the socket is a node's and `uid` owns it.
fn node_of(answer: &[u8], uid: u32) -> io::Result<Option<(Address, u32)>> {
    let (mut attributes, mut name, mut owner) = (answer.get(SUMMARY_BYTES..).unwrap_or_default(), None, None);
    while !attributes.is_empty() {
        let (len, kind) =
            (u16::from_ne_bytes(field(attributes, 0)?), u16::from_ne_bytes(field(attributes, 2)?));
        let value = take(&mut attributes, 4, len.into())?;
        match kind {
            ATTRIBUTE_NAME => name = value.strip_prefix(b"\0").and_then(|name| str::from_utf8(name).ok()),
            ATTRIBUTE_UID => owner = Some(u32::from_ne_bytes(field(value, 0)?)),
            _ => {}
        }
    }
    let is_own = owner.ok_or(io::ErrorKind::Unsupported)? == uid;
    Ok(name.filter(|_| is_own).and_then(Address::from_abstract_name))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> io::Result<[u8; N]> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(io::ErrorKind::InvalidData.into())
}

/// Removes an item of `len` bytes and its padding from `items`, and returns what follows its header.
fn take<'a>(items: &mut &'a [u8], header_bytes: usize, len: usize) -> io::Result<&'a [u8]> {
    let body = items.get(header_bytes..len).ok_or(io::ErrorKind::InvalidData)?;
    *items = items.get(len.next_multiple_of(4)..).unwrap_or_default();
    Ok(body)
}

/// A guess from the process id in each name, which may be one of another PID namespace. So a node is left
/// out only if that id is another user's, and not 1. Inspecting a wrong guess gives `Denied`.
fn by_process_owner(uid: u32) -> io::Result<Vec<(Address, u32)>> {
    let is_foreign =
        |pid| pid != 1 && std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() != uid);
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix")?).into_owned();
    let nodes = table.lines().filter_map(|line| Address::from_abstract_name(line.split_once(" @")?.1));
    Ok(nodes.filter(|(_, pid)| !is_foreign(*pid)).collect())
}
