//! Logging that cannot take a thread down.

/// Emits a `tracing` event at a level such as `WARN`, and survives a subscriber that panics.
///
/// `tracing_subscriber::fmt` panics by default when standard error is full or closed, and a stranger's
/// connection is enough to make a node log.
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {{
        let emit = || ::tracing::event!(::tracing::Level::$level, $($message)+);
        let _ = ::std::panic::catch_unwind(::std::panic::AssertUnwindSafe(emit));
    }};
}
