//! What `doctor` tries out. Each trial runs in a process of its own, as a seccomp filter may kill it.

use std::env;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::libc::{SIGALRM, SIGSYS};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::alarm;
use serde::{Deserialize, Serialize};
use tidegate::{Address, Driver, Item, Node, NodeMetrics};

use crate::{failure, node, stdio};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const TRIAL_SECONDS: u32 = 15;
const HUGE_PAGE_BYTES: i64 = 2 * 1024 * 1024;

#[derive(Clone, Copy, ValueEnum)]
pub enum Trial {
    Shm,
    Tcp,
    Uring,
    HugePage,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Found {
    pub registered_bytes: u64,
    pub membarrier: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("a seccomp filter kills the process that tries it")]
pub struct Killed;

impl Trial {
    pub fn in_child(self) -> Result<Found> {
        let name = self.to_possible_value().expect("no trial is hidden");
        let child = Command::new(env::current_exe()?).args(["doctor", "--trial", name.get_name()]).output();
        let child = child.context("cannot start a process for the trial")?;
        match child.status.signal() {
            Some(SIGSYS) => bail!(Killed),
            Some(SIGALRM) => bail!("it did not end within {TRIAL_SECONDS} s"),
            _ => ensure!(child.status.success(), "the trial ended with {}", child.status),
        }
        serde_json::from_slice::<Result<Found, String>>(&child.stdout)?.map_err(|cause| anyhow!(cause))
    }

    /// The child's side: it prints the outcome for its parent.
    pub fn here(self) -> Result<()> {
        // A filter that kills one thread leaves the others waiting for it. Neither death should dump core.
        alarm::set(TRIAL_SECONDS);
        _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        let outcome = match self {
            Self::Shm => exchange(&format!("shm://{}", node::unique_name("doctor")), Driver::Poll),
            Self::Tcp => exchange("tcp://127.0.0.1:0", Driver::Poll),
            Self::Uring => exchange("tcp://127.0.0.1:0", Driver::Uring),
            Self::HugePage => allocate_huge_page().map(|()| Found::default()),
        };
        stdio::print(&serde_json::to_string(&outcome.map_err(|error| failure::describe(&error)))?)
    }
}

/// Sends records between two nodes, and returns what the receiver found. Only a stream registers buffers.
fn exchange(listen: &str, driver: Driver) -> Result<Found> {
    let builder = || Node::builder().driver(driver).observable(false);
    let (producer, consumer) = (builder().listen(listen).start()?, builder().start()?);
    let mut partition = producer.partition("trial").open()?;
    let address: &Address = &producer.addresses()[0];
    let mut gate = consumer.gate().request_timeout(CONNECT_TIMEOUT).channel(address, "trial", 0).open()?;
    for record in (0..8).map(|number| [number; 30_000]) {
        partition.write(0, &record)?;
        partition.flush();
        let arrived = matches!(gate.next()?, Some(Item::Records(run)) if (&run).into_iter().eq([&record]));
        ensure!(arrived, "the record arrived changed");
    }
    let NodeMetrics { registered_bytes, membarrier, .. } = consumer.metrics();
    Ok(Found { registered_bytes, membarrier })
}

pub fn allocate_huge_page() -> Result<()> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB;
    let file = File::from(memfd_create("trial", flags)?);
    fallocate(&file, FallocateFlags::empty(), 0, HUGE_PAGE_BYTES)?;
    Ok(())
}
