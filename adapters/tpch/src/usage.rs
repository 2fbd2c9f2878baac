//! What a piece of work costs a cluster: time, CPU and memory.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::cluster::Cluster;

/// One measurement.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Wall-clock time.
    pub time: Duration,
    /// User and system time of the workers and the coordinator.
    pub cpu: Duration,
    /// The sum of each worker's peak resident set. A shared page counts wherever it is mapped.
    pub peak_bytes: u64,
}

impl Usage {
    /// Awaits `work`, and measures it.
    pub async fn of<T>(cluster: &Cluster, work: impl Future<Output = Result<T>>) -> Result<(T, Self)> {
        for pid in cluster.pids() {
            // Resets the peak: see proc_pid_clear_refs(5).
            fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
        }
        let (cpu_before, start) = (cpu_time(cluster)?, Instant::now());
        let result = work.await?;
        let usage = Self {
            time: start.elapsed(),
            cpu: cpu_time(cluster)? - cpu_before,
            peak_bytes: cluster.pids().map(peak_bytes).sum::<Result<_>>()?,
        };
        Ok((result, usage))
    }

    /// The cost of this work and then `next`.
    #[must_use]
    pub fn then(self, next: Self) -> Self {
        Self {
            time: self.time + next.time,
            cpu: self.cpu + next.cpu,
            peak_bytes: self.peak_bytes.max(next.peak_bytes),
        }
    }

    /// The median of each figure. There must be at least one run.
    pub fn median(runs: &[Self]) -> Self {
        fn median<T: Ord + Copy>(runs: &[Usage], figure: fn(&Usage) -> T) -> T {
            let mut figures: Vec<_> = runs.iter().map(figure).collect();
            figures.sort();
            figures[figures.len() / 2]
        }
        Self {
            time: median(runs, |run| run.time),
            cpu: median(runs, |run| run.cpu),
            peak_bytes: median(runs, |run| run.peak_bytes),
        }
    }
}

fn cpu_time(cluster: &Cluster) -> Result<Duration> {
    let times = cluster.pids().chain([std::process::id()]).map(|pid| {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?;
        Ok(Duration::from(clock.now()?))
    });
    times.sum()
}

fn peak_bytes(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.trim().strip_suffix(" kB"));
    Ok(kibibytes.context("a worker has no peak memory")?.parse::<u64>()? * 1024)
}
