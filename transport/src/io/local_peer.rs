//! Who is at the other end of a Unix socket, and whether this node shares memory with that user.
//!
//! The kernel reports every user that this user namespace does not map as one *overflow* id, usually
//! 65534. So inside a container that id can stand for anybody on the host.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::{fs, io};

use nix::sys::socket::{getsockopt, sockopt};
use tokio::net::UnixStream;

use crate::Config;

const DEFAULT_OVERFLOW_UID: u32 = 65_534;

/// The process that connected a Unix socket, or that listened for it.
pub(super) struct LocalPeer {
    /// `None` if the process is outside this PID namespace.
    pid: Option<i32>,
    /// Why its user is not let in.
    pub(super) refusal: Option<String>,
}

impl LocalPeer {
    pub(super) fn of(stream: &UnixStream, config: &Config) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let is_listed = config.allowed_users.contains(&uid);
        let refusal = if !is_listed && uid != nix::unistd::geteuid().as_raw() {
            Some(format!(
                "it runs as another user ({uid}); allow that with allow_user on both nodes, or use tcp://"
            ))
        } else if may_be_unmapped(uid) && !(is_listed && config.secret.is_some()) && !may_signal(stream) {
            Some(format!(
                "it may run as another user, as this user namespace shows every unmapped user as {uid}; run \
                 as a different user, or set both allow_user({uid}) and a secret, or use tcp://"
            ))
        } else {
            None
        };
        Ok(Self { pid: credentials.pid().filter(|&pid| pid != 0), refusal })
    }

    /// Its name in errors and metrics. Processes without an id are told apart by their node's incarnation.
    pub(super) fn name(&self, incarnation: Option<u128>) -> String {
        match (self.pid, incarnation) {
            (Some(pid), _) => format!("process {pid}"),
            (None, Some(incarnation)) => format!("node {:08x} in another PID namespace", incarnation >> 96),
            (None, None) => "a process in another PID namespace".into(),
        }
    }
}

/// Whether `uid` is the overflow id, in a user namespace that leaves some users unmapped.
fn may_be_unmapped(uid: u32) -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    if uid != overflow.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_OVERFLOW_UID) {
        return false;
    }
    match fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => {
            let lengths =
                map.lines().filter_map(|range| range.split_whitespace().nth(2)?.parse::<u64>().ok());
            lengths.sum::<u64>() < u32::MAX.into()
        }
        // A kernel without user namespaces has no such file. Without `/proc`, assume the worst.
        Err(error) => error.kind() != io::ErrorKind::NotFound || fs::metadata("/proc/self").is_err(),
    }
}

/// Whether the kernel would let this process signal the peer. That check compares the true users, so it
/// passes only for this process's own user, or for one that its namespace controls. It is false before
/// Linux 6.5, and for a peer outside this PID namespace.
fn may_signal(stream: &UnixStream) -> bool {
    // A pidfd, because the peer may have exited and left its process id to another.
    getsockopt(stream, sockopt::PeerPidfd).is_ok_and(|peer| {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the call reads no memory when `info` is null, and signal 0 is checked but never sent.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, peer.as_raw_fd(), 0, no_info, 0) == 0 }
    })
}
