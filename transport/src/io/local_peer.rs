//! Who is at the other end of a Unix socket or a loopback connection, and whether that user is let in.
//!
//! The kernel reports every user that this user namespace does not map as one *overflow* id, usually
//! 65534. So inside a container that id can stand for anybody on the host.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::{fmt, fs, io};

use nix::sys::socket::{getsockopt, sockopt};
use tokio::net::UnixStream;

use super::tcp_owner::TcpOwner;
use crate::Config;

const DEFAULT_OVERFLOW_UID: u32 = 65_534;

/// Why a peer on this host does not count as this process's own user, or as an allowed one.
#[derive(Debug)]
pub enum Stranger {
    /// It runs as this other user.
    OtherUser(u32),
    /// It shows as this overflow id, which may stand for anybody.
    Unmapped(u32),
    /// Its socket was not found, for this reason.
    Unknown(String),
}

impl Stranger {
    /// Judges a peer that shows as `uid`. `is_vouched_for` is asked only if that may stand for anybody.
    fn judge(uid: u32, allowed_users: &[u32], is_vouched_for: impl FnOnce() -> bool) -> Option<Self> {
        if !allowed_users.contains(&uid) && uid != nix::unistd::geteuid().as_raw() {
            Some(Self::OtherUser(uid))
        } else {
            (may_be_unmapped(uid) && !is_vouched_for()).then_some(Self::Unmapped(uid))
        }
    }

    /// The reason, and the settings with which a node lets such a peer in over TCP.
    pub(super) fn with_loopback_advice(&self) -> String {
        let otherwise = "give both nodes a shared `secret`, or open the port with `insecure` on both";
        match self {
            Self::OtherUser(_) => format!("{self}; allow that with allow_user on both nodes, or {otherwise}"),
            Self::Unmapped(_) | Self::Unknown(_) => format!("{self}; {otherwise}"),
        }
    }

    fn with_shm_advice(&self) -> String {
        let advice = match self {
            Self::Unmapped(uid) => {
                format!("run as a different user, or set both allow_user({uid}) and a secret")
            }
            Self::OtherUser(_) | Self::Unknown(_) => "allow that with allow_user on both nodes".into(),
        };
        format!("{self}; {advice}, or use tcp:// with a secret")
    }
}

impl fmt::Display for Stranger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherUser(uid) => write!(f, "it runs as another user ({uid})"),
            Self::Unmapped(uid) => {
                write!(
                    f,
                    "it may run as another user, as this user namespace shows every unmapped user as {uid}"
                )
            }
            Self::Unknown(why) => {
                write!(f, "it may run as another user, as its socket cannot be found ({why})")
            }
        }
    }
}

/// Checks the user at the far end of the loopback connection from `near` to `far`. That end must have been
/// accepted, if it is the listener's. It fails only if descriptors have run out, which may pass.
pub fn loopback_stranger(
    near: SocketAddr,
    far: SocketAddr,
    allowed_users: &[u32],
) -> io::Result<Option<Stranger>> {
    match TcpOwner::of(far, near) {
        Ok(Some(owner)) => Ok(Stranger::judge(owner.uid, allowed_users, || may_see_holder(owner.inode))),
        Ok(None) => Ok(Some(Stranger::Unknown("it is closed, or its address is translated".into()))),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => Err(error),
        Err(error) => Ok(Some(Stranger::Unknown(format!("by netlink or in /proc: {error}")))),
    }
}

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
        let is_vouched_for =
            || (config.allowed_users.contains(&uid) && config.secret.is_some()) || may_signal(stream);
        let refusal =
            Stranger::judge(uid, &config.allowed_users, is_vouched_for).map(|why| why.with_shm_advice());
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

/// Whether the socket `inode` is open in a process whose descriptors this one may read. As with
/// [`may_signal`], the kernel compares the true users for that.
fn may_see_holder(inode: u64) -> bool {
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let mut descriptors = entries("/proc".into()).flat_map(|process| entries(process.join("fd")));
    descriptors.any(|descriptor| descriptor.read_link().is_ok_and(|target| target == socket))
}
