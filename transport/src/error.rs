//! The one error type.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// The result of a Tidegate call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address has none of the known forms.
    InvalidAddress,
    /// A setting or an argument is out of range, a name is taken, or a call comes out of turn.
    InvalidArgument,
    /// The node cannot listen on an address.
    Listen,
    /// The memory budget cannot cover a minimum.
    Budget,
    /// A record or a payload is over its limit. Nothing was written.
    RecordTooLarge,
    /// A call that does not wait found no room. Nothing was written.
    Full,
    /// A wait ran out of time.
    TimedOut,
    /// No node answered at the address before the deadline. Or no consumer came within a partition's
    /// `consumer_timeout`.
    Unreachable,
    /// The secret, a certificate, the user or the protocol version was refused.
    Denied,
    /// The partition did not appear before the deadline, or has no such subpartition.
    PartitionNotFound,
    /// The subpartition has, or had, another consumer.
    AlreadyConsumed,
    /// The producer gave up. [`Error::reason`] has its own words.
    ProducerFailed,
    /// The consumer left before the end.
    Cancelled,
    /// The peer died, shut down, or fell silent.
    PeerLost,
    /// The peer broke the protocol, or is not a Tidegate node.
    Protocol,
    /// A stated limit, or one of the operating system's, was reached.
    Limit,
    /// This node has shut down.
    Shutdown,
    /// A callback, or one of the node's threads, panicked. If it was an I/O thread, its peers get `PeerLost`,
    /// and the next connection starts a new one.
    Panicked,
    /// A record could not be encoded or decoded.
    Codec,
    /// Checkpoint state or a stored partition is damaged, or does not fit.
    InvalidState,
    /// The operating system refused something.
    Os,
    /// The value was inherited through `fork`, and only the parent process can use it.
    Forked,
    /// A stored or shared channel does not have the position that was asked for, or no longer has it. If it is
    /// gone from a log, the message names the oldest that is kept.
    NoSuchPosition,
    /// A subscriber that chose to [fail](crate::WhenBehind::Fail) was so far behind that the writer took its room.
    FellBehind,
}

/// A failure, with a message that names its cause. Peers' text in the message is escaped.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    channel: Option<usize>,
    detail: Option<Arc<Detail>>,
}

#[derive(Debug)]
enum Detail {
    /// A failed producer's own words.
    Reason(Box<str>),
    /// The wrapper keeps [`Error`] unwind-safe. That holds, as the value is only a code or a text.
    Os(AssertUnwindSafe<io::Error>),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For [`ErrorKind::ProducerFailed`], the producer's reason as it gave it. It is a peer's text,
    /// so print it through [`Escaped`].
    pub fn reason(&self) -> Option<&str> {
        match self.detail.as_deref()? {
            Detail::Reason(reason) => Some(reason),
            Detail::Os(_) => None,
        }
    }

    /// The channel of a gate, or the subpartition of a partition, that the error belongs to.
    pub fn channel(&self) -> Option<usize> {
        self.channel
    }

    /// The same error with another kind, and `advice` after its message.
    pub(crate) fn reworded(&self, kind: ErrorKind, advice: &str) -> Self {
        Self { kind, message: format!("{}; {advice}", self.message).into(), ..self.clone() }
    }
}

impl std::error::Error for Error {
    /// The operating system's error, if that was the cause. The message already quotes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self.detail.as_deref()? {
            Detail::Os(AssertUnwindSafe(cause)) => Some(cause),
            Detail::Reason(_) => None,
        }
    }
}

/// Makes errors. It is a trait so that the public type, which `tidegate` re-exports, lacks these.
pub trait ErrorExt: Sized {
    /// An error of `kind`.
    fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self;

    /// Names the channel or the subpartition that the error belongs to.
    #[must_use]
    fn on_channel(self, channel: usize) -> Self;

    /// Keeps `cause` as the error's `source`.
    #[must_use]
    fn caused_by(self, cause: &io::Error) -> Self;

    /// The producer of `partition` gave up, for `reason`.
    fn producer_failed(partition: &str, reason: &str) -> Self;

    /// The caller passed a wrong value.
    fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// `peer` broke the protocol.
    fn protocol(peer: &str, fault: impl Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("{peer} broke the protocol: {fault}"))
    }

    /// The operating system refused `action`.
    fn os(action: impl Display, cause: &io::Error) -> Self {
        let advice = match (cause.raw_os_error(), tidegate_shm::max_file_bytes()) {
            (Some(libc::EMFILE), _) => {
                let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
                let limit = limit.map_or(0, |(soft, _)| soft);
                format!("the limit of {limit} open descriptors is reached; raise it with `ulimit -n`")
            }
            (Some(libc::EFBIG), limit) if limit < usize::MAX => {
                format!("files and shared memory are limited to {limit} bytes; raise that with `ulimit -f`")
            }
            _ => return Self::new(ErrorKind::Os, format!("cannot {action}: {cause}")).caused_by(cause),
        };
        Self::new(ErrorKind::Limit, format!("cannot {action}: {advice}")).caused_by(cause)
    }

    /// The connection to `peer` ended.
    fn peer_lost(peer: &str, cause: impl Display) -> Self {
        Self::new(ErrorKind::PeerLost, format!("peer lost: {peer}: {cause}"))
    }

    /// This node has shut down.
    fn shutdown() -> Self {
        Self::new(ErrorKind::Shutdown, "this node has shut down")
    }

    /// A callback or a thread, named by `what`, panicked.
    fn panicked(what: &str) -> Self {
        Self::new(ErrorKind::Panicked, format!("{what} panicked"))
    }

    /// The consumer at `peer` left before the end.
    fn cancelled(peer: &str) -> Self {
        Self::new(ErrorKind::Cancelled, format!("the consumer ({peer}) cancelled before the end"))
    }
}

impl ErrorExt for Error {
    fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), channel: None, detail: None }
    }

    fn on_channel(self, channel: usize) -> Self {
        Self { channel: Some(channel), ..self }
    }

    fn caused_by(self, cause: &io::Error) -> Self {
        // `io::Error` is not `Clone`.
        let copy = match cause.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(cause.kind(), Escaped(&cause.to_string()).to_string()),
        };
        Self { detail: Some(Arc::new(Detail::Os(AssertUnwindSafe(copy)))), ..self }
    }

    fn producer_failed(partition: &str, reason: &str) -> Self {
        let message = format!("the producer of \"{partition}\" failed: {reason}");
        let detail = Some(Arc::new(Detail::Reason(reason.into())));
        Self { detail, ..Self::new(ErrorKind::ProducerFailed, message) }
    }
}

/// For a ring that any of several local processes may have overwritten.
pub(crate) fn corrupt_ring(fault: impl Display) -> Error {
    Error::protocol("a process that shares this partition", fault)
}

/// Fails in a forked child of the process that `origin` stands for.
#[inline]
pub fn check_origin(origin: tidegate_shm::Origin) -> Result<()> {
    if origin.is_inherited() {
        std::hint::cold_path();
        let message =
            "a node and all that is open on it stay with the parent of a fork; start a new node here";
        return Err(Error::new(ErrorKind::Forked, message));
    }
    Ok(())
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(channel) = self.channel {
            write!(f, "channel {channel}: ")?;
        }
        Escaped(&self.message).fmt(f)
    }
}

/// Prints text with its control and invisible characters escaped, so that it cannot drive a terminal
/// or forge a line of a log.
#[derive(Clone, Copy, Debug)]
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `str::escape_debug` keeps accents, but would also escape quotes and backslashes.
        self.0.split_inclusive(['"', '\'', '\\']).try_for_each(|part| {
            match part.strip_suffix(['"', '\'', '\\']) {
                Some(text) => {
                    text.escape_debug().fmt(f)?;
                    f.write_char(char::from(part.as_bytes()[text.len()]))
                }
                None => part.escape_debug().fmt(f),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_escaped_when_printed_and_kept_as_it_came() {
        let reason = "naïve \"x\"\n\x1b[2J\u{202e}";
        let error = Error::producer_failed("p", reason).on_channel(3);
        assert_eq!(
            error.to_string(),
            r#"channel 3: the producer of "p" failed: naïve "x"\n\u{1b}[2J\u{202e}"#
        );
        assert_eq!((error.kind(), error.reason()), (ErrorKind::ProducerFailed, Some(reason)));
    }
}
