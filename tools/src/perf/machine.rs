//! The host that a worker runs on, and its CPUs.

use std::{env, fs};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    /// Its CPUs and its kernel.
    pub description: String,
}

impl Machine {
    pub fn this() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name"));
        let description = format!(
            "{} CPUs ({}), Linux {}",
            cpuinfo.lines().filter(|line| line.starts_with("processor")).count(),
            model.map_or(env::consts::ARCH, |model| model.trim_start_matches(['\t', ':', ' '])),
            read("/proc/sys/kernel/osrelease").trim(),
        );
        Self { name: read("/proc/sys/kernel/hostname").trim().into(), description }
    }
}

/// The CPUs that the calling thread may run on. There is at least one.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

/// Confines the calling thread, and every thread that it starts from now on, unless `cpus` is empty.
pub fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter()
        .try_for_each(|&cpu| set.set(cpu))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .with_context(|| format!("cannot pin to CPUs {cpus:?}"))
}
