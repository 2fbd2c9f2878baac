//! Prints the library's warnings, as a Python or C program has no way to subscribe to them.

use std::io::{self, Write};
use std::sync::Once;

use tracing_subscriber::filter::LevelFilter;

/// Standard error without the standard library's lock, which a forked child could find taken for good.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(nix::unistd::write(io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on, diagnostics go to standard error: the warnings, or the level that `TIDEGATE_LOG` names.
pub(crate) fn print() -> tidegate::Result<()> {
    static SUBSCRIBED: Once = Once::new();
    let level = std::env::var("TIDEGATE_LOG").ok().filter(|level| !level.is_empty());
    let level = level.map_or(Ok(LevelFilter::WARN), |level| level.parse());
    let level = level.map_err(|error| crate::invalid(format_args!("TIDEGATE_LOG: {error}")))?;
    let printer = tracing_subscriber::fmt().with_writer(|| Stderr).log_internal_errors(false);
    SUBSCRIBED.call_once(|| _ = printer.with_max_level(level).without_time().try_init());
    Ok(())
}
