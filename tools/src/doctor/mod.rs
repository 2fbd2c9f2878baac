//! `tidegate doctor`: tries what the library relies on, and says what the results mean.

mod trial;

use std::{fs, thread};

use anyhow::{Result, ensure};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde::Serialize;

use crate::units;
pub use trial::allocate_huge_page;
use trial::{Killed, Trial};

const ENOUGH_LOCKED_BYTES: u64 = 8 * 1024 * 1024;
const ENOUGH_DESCRIPTORS: u64 = 1024;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    trial: Option<Trial>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something optional is missing.
    Note,
    /// The library works, but more slowly or at a smaller scale.
    Warn,
    /// A transport does not work.
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    found: String,
    meaning: &'static str,
    /// Empty if all is well.
    change: Vec<Change>,
}

#[derive(Serialize)]
struct Change {
    on: &'static str,
    action: &'static str,
}

/// The fixed text of a check.
struct Topic {
    name: &'static str,
    meaning: &'static str,
    /// The status when it does not pass.
    lacking: Status,
    /// On a host, in Docker and in Kubernetes.
    change: [&'static str; 3],
}

impl Topic {
    /// Makes the check, which passes if `found` is `Ok`. Both variants hold the text to show.
    fn judge(&self, found: Result<String, String>) -> Check {
        let places = ["Host", "Docker", "Kubernetes"].into_iter();
        let change = places.zip(self.change).filter(|_| found.is_err());
        Check {
            name: self.name,
            meaning: self.meaning,
            change: change.map(|(on, action)| Change { on, action }).collect(),
            status: found.as_ref().map_or(self.lacking, |_| Status::Ok),
            found: found.unwrap_or_else(|found| found),
        }
    }
}

const SHARED_MEMORY: Topic = Topic {
    name: "memfd",
    meaning: "Every partition lives in sealed memfds, which local consumers read in place.",
    lacking: Status::Fail,
    change: [
        "use Linux 5.1 or newer, allow memfd_create and Unix sockets, and lift `ulimit -f`",
        "use the default seccomp profile; between containers, share a volume for shm:///PATH",
        "use the RuntimeDefault seccomp profile; within a pod, shm://NAME works as it is",
    ],
};
const TCP: Topic = Topic {
    name: "tcp",
    meaning: "Remote channels need it, and so does any HOST:PORT address.",
    lacking: Status::Fail,
    change: [
        "ip link set lo up, and let the firewall pass loopback traffic",
        "allow sockets in the seccomp profile",
        "allow sockets in the pod's seccomp profile",
    ],
};
const URING: Topic = Topic {
    name: "io_uring",
    meaning: "Without it the polling driver runs TCP. Compare the two with `perf --driver`.",
    lacking: Status::Warn,
    change: [
        "use Linux 5.10 or newer and a build for glibc, and sysctl kernel.io_uring_disabled=0",
        "--security-opt seccomp=FILE, with io_uring_setup, _enter and _register allowed",
        "the same file as securityContext.seccompProfile, of type Localhost",
    ],
};
const DEADLY_URING: Topic = Topic {
    name: "io_uring",
    meaning: "A program on the default driver is killed too. One that chooses the driver `poll` is not.",
    lacking: Status::Fail,
    change: [
        "SystemCallErrorNumber=EPERM in the systemd unit, or allow io_uring_setup, _enter and _register",
        "allow those calls in the seccomp profile, or give them SCMP_ACT_ERRNO",
        URING.change[2],
    ],
};
const MORE_LOCKED_MEMORY: [&str; 3] = [
    "ulimit -l 65536, or LimitMEMLOCK=64M in the systemd unit",
    "--ulimit memlock=67108864",
    "LimitMEMLOCK=64M in the unit of the node's container runtime",
];
const REGISTRATION: Topic = Topic {
    name: "registered_buffers",
    meaning: "They spare the kernel from pinning pages at each read. They need io_uring.",
    lacking: Status::Warn,
    change: MORE_LOCKED_MEMORY,
};
const LOCKED_MEMORY: Topic = Topic {
    name: "locked_memory",
    meaning: "All of a user's registered buffers share this limit. Root is exempt.",
    lacking: Status::Warn,
    change: MORE_LOCKED_MEMORY,
};
const MEMBARRIER: Topic = Topic {
    name: "membarrier",
    meaning: "Without it each record costs a fence, which slows small records several times.",
    lacking: Status::Warn,
    change: [
        "use a kernel with CONFIG_MEMBARRIER",
        "allow membarrier in the seccomp profile, as the default one does",
        "allow membarrier in the pod's seccomp profile, as RuntimeDefault does",
    ],
};
const HUGE_PAGES: Topic = Topic {
    name: "huge_pages",
    meaning: "Optional. With `huge_pages(true)` they save TLB misses in large pools.",
    lacking: Status::Note,
    change: [
        "sysctl vm.nr_hugepages=128",
        "reserve them on the host",
        "reserve them on the node, and set resources.limits.hugepages-2Mi",
    ],
};
const DESCRIPTORS: Topic = Topic {
    name: "descriptors",
    meaning: "Each peer, partition and gate takes a few. Channels take none.",
    lacking: Status::Warn,
    change: [
        "ulimit -n 65536, or LimitNOFILE=65536 in the systemd unit",
        "--ulimit nofile=65536",
        "ulimit -n 65536 in the container's entry point",
    ],
};
const CONGESTION: Topic = Topic {
    name: "congestion_control",
    meaning: "BBR paces its packets, which can halve throughput on a short, fast path.",
    lacking: Status::Warn,
    change: [
        "congestion_control(\"cubic\") on the node, or sysctl net.ipv4.tcp_congestion_control=cubic",
        "--sysctl net.ipv4.tcp_congestion_control=cubic",
        "the same in securityContext.sysctls, once the kubelet allows it",
    ],
};
const CPUS: Topic = Topic {
    name: "cpus",
    meaning: "Each busy writer, reader and I/O thread wants a core. Never spin on a shared one.",
    lacking: Status::Warn,
    change: [
        "allow two or more cores (taskset, CPUQuota=)",
        "--cpus 2 or more, or --cpuset-cpus",
        "resources.limits.cpu of 2 or more; the static CPU manager gives whole cores",
    ],
};

fn worked<T>(trial: &Result<T>, found: &str) -> Result<String, String> {
    let trial = trial.as_ref().map_err(crate::failure::describe);
    trial.map(|_| found.into())
}

fn verdict(is_good: bool, found: String) -> Result<String, String> {
    if is_good { Ok(found) } else { Err(found) }
}

fn limit(resource: Resource, enough: u64, show: fn(u64) -> String) -> Result<String, String> {
    match getrlimit(resource).map_err(|error| error.to_string())?.0 {
        RLIM_INFINITY => Ok("unlimited".into()),
        soft => verdict(soft >= enough, show(soft)),
    }
}

fn checks() -> Vec<Check> {
    const ARRIVED: &str = "a record arrived";
    let (shm, tcp) = (Trial::Shm.in_child(), Trial::Tcp.in_child());
    let uring = tcp.is_ok().then(|| Trial::Uring.in_child());
    let congestion = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control");
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let size = |bytes: u64| units::bytes(bytes as f64);

    let mut checks = vec![SHARED_MEMORY.judge(worked(&shm, ARRIVED)), TCP.judge(worked(&tcp, ARRIVED))];
    checks.extend(uring.as_ref().map(|trial| {
        let is_deadly = trial.as_ref().is_err_and(|error| error.is::<Killed>());
        if is_deadly { DEADLY_URING } else { URING }.judge(worked(trial, ARRIVED))
    }));
    checks.extend(uring.and_then(Result::ok).map(|node| {
        let found = format!("{} registered", size(node.registered_bytes));
        REGISTRATION.judge(verdict(node.registered_bytes > 0, found))
    }));
    checks.extend(shm.or(tcp).ok().map(|node| {
        let found = if node.membarrier { "allowed" } else { "refused" };
        MEMBARRIER.judge(verdict(node.membarrier, found.into()))
    }));
    checks.extend([
        HUGE_PAGES.judge(match Trial::HugePage.in_child() {
            Ok(_) => Ok("one was allocated".into()),
            Err(error) => Err(format!("none can be allocated ({error})")),
        }),
        LOCKED_MEMORY.judge(limit(Resource::RLIMIT_MEMLOCK, ENOUGH_LOCKED_BYTES, size)),
        DESCRIPTORS.judge(limit(Resource::RLIMIT_NOFILE, ENOUGH_DESCRIPTORS, |n| n.to_string())),
        CONGESTION.judge(match congestion {
            Ok(name) => verdict(!name.starts_with("bbr"), name.trim().into()),
            Err(error) => Err(format!("cannot be read ({error})")),
        }),
        CPUS.judge(verdict(cpus >= 2, cpus.to_string())),
    ]);
    checks
}

fn paragraph(check: &Check) -> String {
    let status = match check.status {
        Status::Ok => "ok",
        Status::Note => "note",
        Status::Warn => "WARN",
        Status::Fail => "FAIL",
    };
    let name = check.name;
    let mut text = format!("{status:<5} {name}: {}\n", check.found);
    text += &format!("      {}\n", check.meaning);
    for Change { on, action } in &check.change {
        text += &format!("      {on}: {action}\n");
    }
    text
}

pub fn run(args: &DoctorArgs) -> Result<()> {
    if let Some(trial) = args.trial {
        return trial.here();
    }
    let checks = checks();
    crate::stdio::print(&match args.json {
        true => serde_json::json!({ "checks": checks }).to_string() + "\n",
        false => checks.iter().map(paragraph).collect(),
    })?;
    ensure!(
        checks.iter().all(|check| check.status != Status::Fail),
        "a transport does not work on this host; the failed checks say what to change"
    );
    Ok(())
}
