//! Result codes, and each thread's last failure.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use tidegate::{Error, ErrorKind};

/// A timeout that never runs out. Any negative one means the same.
#[expect(dead_code, reason = "only C names it")]
pub const TIDEGATE_FOREVER: i64 = -1;
/// In place of a channel's number: the item or the failure belongs to no single channel.
pub const TIDEGATE_NO_CHANNEL: i64 = -1;

/// What a call came to. Later versions may add failures, which are all negative.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Code {
    /// The call did its work.
    TidegateOk = 0,
    /// Every channel has ended, and there is no more to read.
    TidegateEnd = 1,
    /// The consumer made no room in time. Nothing of the record arrives, so write it again.
    TidegateBackpressure = 2,
    /// Nothing happened in time. Nothing is lost, so call again.
    TidegateTimedOut = 3,
    /// A failure that has no code of its own.
    TidegateFailed = -1,
    /// An address has none of the known forms.
    TidegateInvalidAddress = -2,
    /// An argument or an option is missing, unknown or out of range, or a name is taken.
    TidegateInvalidArgument = -3,
    /// The node cannot listen on an address.
    TidegateListen = -4,
    /// The memory budget cannot cover a minimum.
    TidegateBudget = -5,
    /// A record or a payload is over its limit. Nothing was written.
    TidegateRecordTooLarge = -6,
    /// No node answered at the address, or no consumer came, before the deadline.
    TidegateUnreachable = -7,
    /// The secret, the certificate, the user or the protocol version was refused.
    TidegateDenied = -8,
    /// The partition did not appear before the deadline, or has no such subpartition.
    TidegatePartitionNotFound = -9,
    /// The subpartition has, or had, another consumer.
    TidegateAlreadyConsumed = -10,
    /// The producer gave up. The message has its reason.
    TidegateProducerFailed = -11,
    /// The consumer left before the end.
    TidegateCancelled = -12,
    /// The peer died, shut down, or fell silent.
    TidegatePeerLost = -13,
    /// The peer broke the protocol.
    TidegateProtocol = -14,
    /// A stated limit, or one of the operating system's, was reached.
    TidegateLimit = -15,
    /// The node has shut down.
    TidegateShutdown = -16,
    /// The library has a bug. Free the handle.
    TidegatePanicked = -17,
    /// Stored checkpoint state is damaged, or does not fit.
    TidegateInvalidState = -18,
    /// The operating system refused something.
    TidegateOs = -19,
    /// The handle was inherited through fork.
    TidegateForked = -20,
    /// A stored or shared partition no longer holds the position, or never will.
    TidegateNoSuchPosition = -21,
    /// A subscriber with when_behind=fail was so far behind that the writer took its room.
    TidegateFellBehind = -22,
    /// A record could not be encoded or decoded.
    TidegateCodec = -23,
}

struct Failure {
    message: CString,
    channel: Option<usize>,
}

thread_local! {
    static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

/// The result of a call's body. Whoever makes the `Err` has noted its message.
pub(crate) type Outcome<T = ()> = Result<T, Code>;
/// Where a call puts a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

impl Code {
    /// Notes why the call ends with this code.
    #[cold]
    pub(crate) fn because(self, message: impl Display, channel: Option<usize>) -> Self {
        let message = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
        // It fails only while the thread exits.
        let _ = LAST.try_with(|last| last.replace(Some(Failure { message, channel })));
        self
    }
}

impl From<Error> for Code {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Full => Self::TidegateBackpressure,
            ErrorKind::TimedOut => Self::TidegateTimedOut,
            ErrorKind::InvalidAddress => Self::TidegateInvalidAddress,
            ErrorKind::InvalidArgument => Self::TidegateInvalidArgument,
            ErrorKind::Listen => Self::TidegateListen,
            ErrorKind::Budget => Self::TidegateBudget,
            ErrorKind::RecordTooLarge => Self::TidegateRecordTooLarge,
            ErrorKind::Unreachable => Self::TidegateUnreachable,
            ErrorKind::Denied => Self::TidegateDenied,
            ErrorKind::PartitionNotFound => Self::TidegatePartitionNotFound,
            ErrorKind::AlreadyConsumed => Self::TidegateAlreadyConsumed,
            ErrorKind::ProducerFailed => Self::TidegateProducerFailed,
            ErrorKind::Cancelled => Self::TidegateCancelled,
            ErrorKind::PeerLost => Self::TidegatePeerLost,
            ErrorKind::Protocol => Self::TidegateProtocol,
            ErrorKind::Limit => Self::TidegateLimit,
            ErrorKind::Shutdown => Self::TidegateShutdown,
            ErrorKind::Panicked => Self::TidegatePanicked,
            ErrorKind::InvalidState => Self::TidegateInvalidState,
            ErrorKind::Os => Self::TidegateOs,
            ErrorKind::Forked => Self::TidegateForked,
            ErrorKind::NoSuchPosition => Self::TidegateNoSuchPosition,
            ErrorKind::FellBehind => Self::TidegateFellBehind,
            ErrorKind::Codec => Self::TidegateCodec,
            _ => Self::TidegateFailed,
        };
        code.because(&error, error.channel())
    }
}

#[cold]
pub(crate) fn invalid(message: impl Display) -> Code {
    Code::TidegateInvalidArgument.because(message, None)
}

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    // The closure takes a copy. A borrowed `name` would be put on the stack in every call.
    argument.ok_or_else(|| invalid(std::fmt::from_fn(move |f| write!(f, "{name} is NULL"))))
}

/// `None` is without a limit.
#[inline]
pub(crate) fn timeout(nanoseconds: i64) -> Option<Duration> {
    nanoseconds.try_into().ok().map(Duration::from_nanos)
}

pub(crate) fn channel_number(channel: Option<usize>) -> i64 {
    channel.map_or(TIDEGATE_NO_CHANNEL, |channel| channel as i64)
}

/// Runs a call's body, and stops a panic from reaching C.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> Code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(outcome) => outcome.err().unwrap_or(Code::TidegateOk),
        Err(panic) => tidegate_binding::panicked(&*panic).into(),
    }
}

/// [`guard`] for a call with a result, which is `otherwise` if it fails.
#[inline(always)]
pub(crate) fn give<T>(out: Out<'_, T>, otherwise: T, body: impl FnOnce() -> Outcome<T>) -> Code {
    guard(|| {
        let out = required(out, "the place for the result")?.write(otherwise);
        body().map(|result| *out = result)
    })
}

/// [`give`] for a new handle.
pub(crate) fn create<T>(out: Out<'_, Option<Box<T>>>, body: impl FnOnce() -> Outcome<T>) -> Code {
    give(out, None, || body().map(|handle| Some(Box::new(handle))))
}

pub(crate) fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

fn last<T>(read: impl FnOnce(&Failure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().map(read)).ok().flatten()
}

/// Why this thread's last call that did not return TIDEGATE_OK ended so, in UTF-8. It is never NULL,
/// and lasts until the thread's next such call.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_error_message() -> *const c_char {
    last(|failure| failure.message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The channel or subpartition that the same failure belongs to, or TIDEGATE_NO_CHANNEL.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_error_channel() -> i64 {
    channel_number(last(|failure| failure.channel).flatten())
}
