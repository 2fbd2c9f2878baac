//! Divides a case among workers.

use anyhow::Result;

use super::args::{Case, PerfArgs, Test, Transport, Wait};
use super::machine;
use super::protocol::{Host, Job, Role, Task, TaskInput, Tuning};
use super::remote::Server;
use crate::node;

pub const BULK_RECORD_BYTES: usize = 32 * 1024;

pub struct Layout {
    /// The job of `perf serve`, if it has one, has no [`Host`].
    pub jobs: Vec<Job>,
    pub tuning: Tuning,
}

/// The tasks of each worker, with those that start the traffic first.
fn divide(case: &Case, args: &PerfArgs, has_io_threads: bool) -> Vec<Vec<Task>> {
    let run = node::unique_name("perf");
    let name = |stream: &str, worker: usize| format!("{run}-{stream}{worker}");
    let input = |stream, worker, subpartitions| TaskInput {
        worker: Some(worker),
        partition: name(stream, worker),
        subpartitions,
    };
    let channels = case.channels;
    let task = |role, subpartitions, output, inputs| Task {
        role,
        size_bytes: case.size_bytes,
        subpartitions,
        pool_bytes: args.options.pool,
        shared: args.options.shared,
        compress: args.options.compress,
        spin: args.options.wait == Wait::Spin,
        cpu: None,
        output,
        inputs,
    };
    match case.test {
        Test::Throughput { producers, consumers } => {
            let shares = if args.options.shared { 1 } else { consumers };
            let width = shares * channels;
            let produce = |p| vec![task(Role::Produce, width, Some(name("data", p)), vec![])];
            let consume = |c: usize| {
                let c = c % shares;
                let share = |p| input("data", p, c * channels..(c + 1) * channels);
                let inputs = (0..producers).map(share).collect();
                vec![task(Role::Consume, width, None, inputs)]
            };
            let producers = (0..producers).map(produce);
            producers.chain((0..consumers).map(consume)).collect()
        }
        Test::Latency { rate, beside_bulk } => {
            let ping = rate.map_or(Role::Ping, |per_second| Role::PacedPing {
                per_second,
                yields: has_io_threads || beside_bulk,
            });
            let end = |role, own: usize| {
                let inputs = vec![input("trip", 1 - own, 0..channels)];
                vec![task(role, channels, Some(name("trip", own)), inputs)]
            };
            let (mut near, mut far) = (end(ping, 0), end(Role::Echo, 1));
            if beside_bulk {
                let bulk = |role, output, inputs| Task {
                    size_bytes: BULK_RECORD_BYTES,
                    spin: false,
                    ..task(role, 1, output, inputs)
                };
                near.push(bulk(Role::Produce, Some(name("bulk", 0)), vec![]));
                far.push(bulk(Role::Consume, None, vec![input("bulk", 0, 0..1)]));
            }
            vec![near, far]
        }
    }
}

/// Puts all workers into one process. Each worker's CPU is then given to its threads.
fn merge(workers: Vec<Vec<Task>>, cpu: impl Fn(usize) -> Option<usize>) -> Vec<Task> {
    let mut merged = Vec::new();
    for (worker, tasks) in workers.into_iter().enumerate() {
        for mut task in tasks {
            task.cpu = cpu(worker);
            task.inputs.iter_mut().for_each(|input| input.worker = None);
            merged.push(task);
        }
    }
    merged
}

pub fn plan(
    case: &Case,
    args: &PerfArgs,
    settings: &node::Settings,
    server: Option<&Server>,
) -> Result<Layout> {
    let options = &args.options;
    let may_use_tcp = matches!(case.transport, Some(Transport::Tcp) | None);
    let tuning = args.tuning.clone();

    let cpus = machine::allowed_cpus()?;
    let cpu = |worker: usize| options.pin.then(|| cpus[worker % cpus.len()]);
    let host =
        |cpu| Host { settings: settings.clone(), tuning: tuning.clone(), listen: None, dial: None, cpu };
    let writing_host = |mut host: Host| {
        match (server, args.pace().and_then(|pace| pace.listen.as_ref())) {
            (Some(_), Some(address)) => host.listen = Some(address.to_string()),
            (Some(server), None) => host.dial = Some(server.address.to_string()),
            (None, _) if case.transport == Some(Transport::Tcp) => {
                host.listen = Some("tcp://127.0.0.1:0".into())
            }
            (None, _) => host.listen = Some(format!("shm://{}", node::unique_name("perf"))),
        }
        host
    };

    let workers = divide(case, args, may_use_tcp);
    let mut jobs = Vec::new();
    if case.transport == Some(Transport::Thread) {
        jobs.push(Job { host: Some(host(None)), tasks: merge(workers, cpu) });
    } else {
        for (worker, tasks) in workers.into_iter().enumerate() {
            let is_remote =
                server.is_some() && matches!(tasks[0].role, Role::Produce | Role::Echo) != options.reverse;
            // The client of a server is its only process, and takes the first CPU.
            let own = host(cpu(if server.is_some() { 0 } else { worker }));
            let own = if is_remote || tasks[0].output.is_none() { own } else { writing_host(own) };
            jobs.push(Job { host: (!is_remote).then_some(own), tasks });
        }
    }
    Ok(Layout { jobs, tuning })
}
