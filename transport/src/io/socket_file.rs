//! The file behind a `shm:///PATH` listener. A path has one owner at a time, and only that removes it.

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::stat::{Mode, fchmod};
use socket2::{Domain, SockAddr, Socket, Type};

/// A path's lock is held for a few system calls, so only a stopped process holds it this long.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_RETRY: Duration = Duration::from_millis(1);

/// Removes a listener's file when dropped, unless the path has come to name another file.
///
/// Drop it before the socket. While that is open, nobody takes the file for stale, and no other file can
/// have its inode number.
pub(super) struct SocketFile {
    path: PathBuf,
    file: Metadata,
}

impl SocketFile {
    /// Makes `socket` listen at `path`, in place of a file that a dead process left there.
    ///
    /// Only the owner can connect to it, or if it is `shared` anybody: the handshake checks the user.
    pub(super) fn listen(socket: &Socket, path: &Path, shared: bool, backlog: i32) -> io::Result<Self> {
        // A socket that is bound and does not listen yet looks stale, so the lock covers both steps.
        let _lock = PathLock::take(path)?;
        if is_stale(path) {
            let _ = fs::remove_file(path);
        }
        // The file starts with the socket's mode, less the umask. Some sandboxes refuse the call.
        let _ = fchmod(socket, Mode::S_IRUSR | Mode::S_IWUSR);
        socket.bind(&SockAddr::unix(path)?)?;
        let finish = || {
            if shared {
                open_to_all(path)?;
            }
            socket.listen(backlog).and_then(|()| path.symlink_metadata())
        };
        let file = finish().inspect_err(|_| _ = fs::remove_file(path))?;
        Ok(Self { path: path.to_owned(), file })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // The lock only guards against a replacement between the next two calls, so go on without it.
        let _lock = PathLock::take(&self.path);
        if names(&self.path, &self.file) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn names(path: &Path, file: &Metadata) -> bool {
    path.symlink_metadata().is_ok_and(|found| (found.dev(), found.ino()) == (file.dev(), file.ino()))
}

/// Whether `path` is a socket file that nothing listens on.
fn is_stale(path: &Path) -> bool {
    let connect =
        || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&SockAddr::unix(path)?);
    path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
        && connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Sets the mode through a descriptor, so that a link that was put at `path` meanwhile is not followed.
fn open_to_all(path: &Path) -> io::Result<()> {
    let flags = nix::fcntl::OFlag::O_PATH | nix::fcntl::OFlag::O_NOFOLLOW | nix::fcntl::OFlag::O_CLOEXEC;
    let file = File::from(nix::fcntl::open(path, flags, Mode::empty())?);
    if !file.metadata()?.file_type().is_socket() {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), Permissions::from_mode(0o666))
}

/// The right to change what a socket path names. It is a lock on a file beside the path, which exists only
/// while it is held. That also excludes processes of other containers that share the folder.
struct PathLock {
    path: PathBuf,
    file: File,
}

impl PathLock {
    fn take(socket_path: &Path) -> io::Result<Self> {
        let mut path = socket_path.as_os_str().to_owned();
        path.push(".tidegate-lock");
        let (path, deadline) = (PathBuf::from(path), Instant::now() + LOCK_TIMEOUT);
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        while Instant::now() < deadline {
            let file = options.open(&path)?;
            match file.try_lock() {
                // The last holder removed the file after it was opened here.
                Ok(()) if !names(&path, &file.metadata()?) => {}
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY),
                // A file system without locks leaves a race, which is better than no listener.
                Ok(()) | Err(TryLockError::Error(_)) => return Ok(Self { path, file }),
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }
}

impl Drop for PathLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing alone would not unlock it if another thread has forked meanwhile.
        let _ = self.file.unlock();
    }
}
