//! The second process of a test, and where the two ends run.

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::sys::{prctl, wait::waitpid};
use nix::unistd::{ForkResult, Pid, fork};

/// A forked process, which runs until this is dropped.
pub struct Child(Pid);

impl Child {
    /// Runs `body` in a copy of this process. Call it before any thread is started.
    pub fn fork(body: impl FnOnce() -> Result<()>) -> Result<Self> {
        // SAFETY: the process has one thread, so the child inherits no lock that is held.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok(Self(child)),
            ForkResult::Child => {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                if let Err(error) = body() {
                    eprintln!("the far end failed: {error:#}");
                }
                std::process::exit(1)
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
        let _ = waitpid(self.0, None);
    }
}

/// Keeps the calling thread on the allowed CPU of this rank.
pub fn pin(rank: usize) -> Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let cpu = (0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .nth(rank)
        .context("the comparison needs two CPUs")?;
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(this_thread, &only)?)
}
