//! How a blocking call waits: first with the GIL, then without it, in slices between which signals
//! are handled.
//!
//! Taking the GIL back from a busy thread costs the interpreter's switch interval, 5 ms. So a call
//! keeps it unless it has a real wait or a large copy ahead.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tidegate::ErrorKind;

use crate::error::{OrRaise, exception, raise};
use crate::settings::Seconds;

/// How long a wait keeps the GIL. A peer in another process often answers within it.
const WITH_GIL: Duration = Duration::from_micros(20);
/// The longest that Ctrl-C goes unnoticed.
const SLICE: Duration = Duration::from_millis(100);
/// A copy of this size takes some 100 µs, and releases the GIL.
pub(crate) const LARGE_BYTES: usize = 2 << 20;
/// A loop that never waits handles signals once in this many turns.
pub(crate) const TURNS_PER_SIGNAL_CHECK: usize = 1024;

/// Runs `work`, without the GIL if it goes through many `bytes`.
pub(crate) fn copying<T: Send>(py: Python<'_>, bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if bytes < LARGE_BYTES { work() } else { py.detach(work) }
}

#[derive(Clone, Copy)]
enum Phase {
    Try,
    WithGil,
    WithoutGil,
}

/// The waits of one call, which share its timeout.
pub(crate) struct Waiting {
    timeout: Duration,
    /// Set at the first wait, so that a call that does not wait never reads the clock.
    since: Option<Instant>,
    phase: Phase,
}

impl Waiting {
    #[inline]
    pub(crate) fn new(timeout: Option<Seconds>) -> Self {
        Self { timeout: timeout.map_or(Duration::MAX, |seconds| seconds.0), since: None, phase: Phase::Try }
    }

    /// Begins the call's next step, which copies `bytes`.
    #[inline]
    pub(crate) fn begin(&mut self, bytes: usize) {
        self.phase = if bytes < LARGE_BYTES { Phase::Try } else { Phase::WithoutGil };
    }

    fn left(&mut self) -> Duration {
        self.timeout.saturating_sub(self.since.get_or_insert_with(Instant::now).elapsed())
    }

    /// Runs `attempt`, which may block for the time that it is given.
    #[inline]
    pub(crate) fn attempt<T: Send>(
        &mut self,
        py: Python<'_>,
        attempt: impl FnOnce(Duration) -> T + Send,
    ) -> T {
        match self.phase {
            Phase::Try => attempt(Duration::ZERO),
            Phase::WithGil => attempt(self.left().min(WITH_GIL)),
            Phase::WithoutGil => {
                let slice = self.left().min(SLICE);
                py.detach(|| attempt(slice))
            }
        }
    }

    /// After an attempt that got nowhere: raises if a signal's handler does, or if the time is up.
    pub(crate) fn go_on(&mut self, py: Python<'_>, missing: &str, channel: Option<usize>) -> PyResult<()> {
        py.check_signals()?;
        if self.left().is_zero() {
            return Err(exception(
                py,
                "TimedOut",
                format_args!("{missing} within {:?}", self.timeout),
                channel,
            ));
        }
        self.phase = if let Phase::Try = self.phase { Phase::WithGil } else { Phase::WithoutGil };
        Ok(())
    }

    /// [`go_on`](Self::go_on) if `error` is an attempt's timeout. Any other is raised.
    pub(crate) fn go_on_after(
        &mut self,
        py: Python<'_>,
        missing: &str,
        error: &tidegate::Error,
    ) -> PyResult<()> {
        if error.kind() != ErrorKind::TimedOut {
            return Err(raise(py, error));
        }
        self.go_on(py, missing, error.channel())
    }

    /// Waits for `call`, which has no timeout of its own. After a timeout or a signal it is left to end.
    pub(crate) fn on_thread<T: Send + 'static>(
        &mut self,
        py: Python<'_>,
        missing: &str,
        call: impl FnOnce() -> tidegate::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (sender, mut receiver) = mpsc::channel();
        std::thread::Builder::new().name("tidegate-call".into()).spawn(move || sender.send(call()))?;
        loop {
            // A receiver is not `Sync`, so it is lent mutably.
            let receiver = &mut receiver;
            match self.attempt(py, move |time| receiver.recv_timeout(time)) {
                Ok(outcome) => return outcome.or_raise(py),
                Err(RecvTimeoutError::Timeout) => self.go_on(py, missing, None)?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(exception(py, "Panicked", "the call panicked", None));
                }
            }
        }
    }

    /// Repeats `attempt` for as long as it times out.
    #[inline]
    pub(crate) fn repeat(
        &mut self,
        py: Python<'_>,
        missing: &str,
        mut attempt: impl FnMut(Duration) -> tidegate::Result<()> + Send,
    ) -> PyResult<()> {
        while let Err(error) = self.attempt(py, &mut attempt) {
            self.go_on_after(py, missing, &error)?;
        }
        Ok(())
    }
}
