//! Finding this user's nodes in this network namespace, without connecting to any.

use std::io;
use std::os::unix::fs::MetadataExt;

use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::unix::nlas::UnixDiagName;
use netlink_packet_sock_diag::unix::{ShowFlags, StateFlags, UnixRequest};

use super::sock_diag::{self, Scope};
use crate::{Address, Error, ErrorExt, Result};

/// The flag that asks for a socket's owner, and the attribute that answers. The crate has neither.
const UDIAG_SHOW_UID: ShowFlags = ShowFlags::from_bits_retain(0x40);
const UNIX_DIAG_UID: u16 = 7;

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
    let (state_flags, show_flags) = (StateFlags::LISTEN, ShowFlags::NAME | UDIAG_SHOW_UID);
    let request = UnixRequest { state_flags, inode: 0, show_flags, cookie: [0; 8] };
    let mut nodes = Vec::new();
    for answer in sock_diag::ask(SockDiagMessage::UnixRequest(request), Scope::AllThatMatch)? {
        let SockDiagMessage::UnixResponse(socket) = answer else { continue };
        let attribute = socket.nlas.iter().find(|it| (it.kind(), it.value_len()) == (UNIX_DIAG_UID, 4));
        let mut owner = [0; 4];
        attribute.ok_or(io::ErrorKind::Unsupported)?.emit_value(&mut owner);
        if let Some(UnixDiagName::Abstract(name)) = socket.name().filter(|_| u32::from_ne_bytes(owner) == uid)
        {
            nodes.extend(str::from_utf8(name).ok().and_then(Address::from_abstract_name));
        }
    }
    Ok(nodes)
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
