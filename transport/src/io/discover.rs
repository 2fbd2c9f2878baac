//! Finding this user's nodes in this network namespace, without connecting to any.
//!
//! The kernel's socket diagnostics give each listener's name and owner:
//!
//! ```text
//! request    0 family: u8   4 states: u32   8 inode: u32   12 attributes to show: u32   16 cookie: 8 bytes
//! answer     0 the socket's summary: 16 bytes   16 attributes
//! attribute  0 length: u16   2 type: u16   4 value
//! ```
//!
//! Attributes are padded to four bytes, and all numbers are in the host's byte order.

use std::io;
use std::os::unix::fs::MetadataExt;

use super::sock_diag::{self, Scope, field, take};
use crate::{Address, Error, ErrorExt, Result};

const SUMMARY_BYTES: usize = 16;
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
    let mut request = [0; 24];
    request[0] = libc::AF_UNIX as u8;
    request[4..8].copy_from_slice(&STATE_LISTEN.to_ne_bytes());
    request[12..16].copy_from_slice(&SHOW_NAME_AND_UID.to_ne_bytes());
    let answers = sock_diag::ask(&request, Scope::AllThatMatch)?;
    answers.iter().filter_map(|answer| node_of(answer, uid).transpose()).collect()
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

/// A guess from the process id in each name, which may be one of another PID namespace. So a node is left
/// out only if that id is another user's, and not 1. Inspecting a wrong guess gives `Denied`.
fn by_process_owner(uid: u32) -> io::Result<Vec<(Address, u32)>> {
    let is_foreign =
        |pid| pid != 1 && std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() != uid);
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix")?).into_owned();
    let nodes = table.lines().filter_map(|line| Address::from_abstract_name(line.split_once(" @")?.1));
    Ok(nodes.filter(|(_, pid)| !is_foreign(*pid)).collect())
}
