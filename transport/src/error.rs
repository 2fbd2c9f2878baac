//! The one error type.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::io;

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
    /// No node answered at the address before the deadline.
    Unreachable,
    /// The secret, the user or the protocol version was refused.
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
    /// The peer broke the protocol.
    Protocol,
    /// A stated limit, or one of the operating system's, was reached.
    Limit,
    /// This node has shut down.
    Shutdown,
    /// A callback, or one of the node's threads, panicked.
    Panicked,
    /// A record could not be encoded or decoded.
    Codec,
    /// Stored checkpoint state is damaged, or does not fit.
    InvalidState,
    /// The operating system refused something.
    Os,
}

/// A failure, with a message that names its cause. Peers' text in the message is escaped.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    channel: Option<usize>,
    reason: Option<Box<str>>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For [`ErrorKind::ProducerFailed`], the producer's reason as it gave it. It is a peer's text,
    /// so print it through [`Escaped`].
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// The channel of a gate, or the subpartition of a partition, that the error belongs to.
    pub fn channel(&self) -> Option<usize> {
        self.channel
    }

    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), channel: None, reason: None }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[doc(hidden)]
    #[must_use]
    pub fn on_channel(self, channel: usize) -> Self {
        Self { channel: Some(channel), ..self }
    }

    #[doc(hidden)]
    pub fn producer_failed(partition: &str, reason: &str) -> Self {
        let message = format!("the producer of \"{partition}\" failed: {reason}");
        Self { reason: Some(reason.into()), ..Self::new(ErrorKind::ProducerFailed, message) }
    }

    #[doc(hidden)]
    pub fn protocol(peer: &str, fault: impl Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("{peer} broke the protocol: {fault}"))
    }

    #[doc(hidden)]
    pub fn os(action: impl Display, error: &io::Error) -> Self {
        if error.raw_os_error() != Some(libc::EMFILE) {
            return Self::new(ErrorKind::Os, format!("cannot {action}: {error}"));
        }
        let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
        let limit = limit.map_or(0, |(soft, _)| soft);
        let advice = format!("the limit of {limit} open descriptors is reached; raise it with `ulimit -n`");
        Self::new(ErrorKind::Limit, format!("cannot {action}: {advice}"))
    }

    pub(crate) fn peer_lost(peer: &str, cause: impl Display) -> Self {
        Self::new(ErrorKind::PeerLost, format!("peer lost: {peer}: {cause}"))
    }

    pub(crate) fn shutdown() -> Self {
        Self::new(ErrorKind::Shutdown, "this node has shut down")
    }

    pub(crate) fn panicked(what: &str) -> Self {
        Self::new(ErrorKind::Panicked, format!("{what} panicked"))
    }

    #[doc(hidden)]
    pub fn cancelled(peer: &str) -> Self {
        Self::new(ErrorKind::Cancelled, format!("the consumer ({peer}) cancelled before the end"))
    }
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
