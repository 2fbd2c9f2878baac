//! What `/proc` says of a process.

use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

/// One process, as `/proc` shows it.
#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    /// This process.
    pub fn own() -> Self {
        Self(std::process::id())
    }

    fn entries(self, folder: &str) -> Vec<std::path::PathBuf> {
        let entries = std::fs::read_dir(format!("/proc/{}/{folder}", self.0)).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// How many it has open.
    pub fn descriptors(self) -> usize {
        self.entries("fd").len()
    }

    /// How many it has running.
    pub fn threads(self) -> usize {
        self.entries("task").len()
    }

    fn status(self) -> String {
        std::fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap()
    }

    /// Resident heap and stacks.
    pub fn anonymous_bytes(self) -> usize {
        field(&self.status(), "RssAnon:") << 10
    }

    /// The same, and shared memory.
    pub fn memory_bytes(self) -> usize {
        let status = self.status();
        (field(&status, "RssAnon:") + field(&status, "RssShmem:")) << 10
    }

    /// How often its living threads have gone to sleep.
    pub fn sleeps(self) -> usize {
        self.sleeps_of("")
    }

    /// The same for those whose name starts with `name`.
    pub fn sleeps_of(self, name: &str) -> usize {
        let statuses =
            self.entries("task").into_iter().map(|task| std::fs::read_to_string(task.join("status")));
        let named = statuses.flatten().filter(|status| status.starts_with(&format!("Name:\t{name}")));
        named.map(|status| field(&status, "voluntary_ctxt_switches:")).sum()
    }

    /// Its CPU time, and that of the children that it has waited for.
    pub fn cpu(self) -> Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = fields.skip(11).take(4).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_secs(1) * ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as u32
    }
}

fn field(status: &str, name: &str) -> usize {
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}
