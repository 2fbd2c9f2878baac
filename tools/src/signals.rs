//! The signals that end the command.

use std::{process, thread};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};

fn ending() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT])
}

/// From now on SIGTERM and SIGINT wait for [`await_ending`]. No other thread of the command may be running.
pub fn hold_ending() -> Result<()> {
    Ok(ending().thread_block()?)
}

/// Blocks until SIGTERM or SIGINT.
pub fn await_ending() -> Result<()> {
    hold_ending()?;
    Ok(ending().wait().map(drop)?)
}

/// Call it before any thread starts, as threads inherit the mask.
pub fn prepare() -> Result<()> {
    // A write past `ulimit -f` then fails with an error, instead of ending the process.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    // The kernel drops a signal to a container's first process, unless that handles or blocks it.
    if process::id() == 1 {
        let ending = ending() | Signal::SIGHUP | Signal::SIGQUIT;
        ending.thread_block()?;
        thread::Builder::new().spawn(move || {
            if let Ok(signal) = ending.wait() {
                process::exit(128 + signal as i32);
            }
        })?;
    }
    Ok(())
}
