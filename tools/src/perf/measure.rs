//! Runs one case from start to end.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use super::args::{Case, PerfArgs, Test, Transport};
use super::crew::Crew;
use super::layout::{self, Layout};
use super::machine::Machine;
use super::protocol::{Counters, Introduction, Reply, Request, Sample, ServerNode};
use super::remote::Server;
use super::roles::new_histogram;
use crate::node;

pub const INTERVAL: Duration = Duration::from_secs(1);

/// If no record has arrived by the end of a measurement, it goes on for up to this long.
const MAX_OVERTIME: Duration = Duration::from_secs(30);

/// What all workers measured in one stretch of time.
pub struct Interval {
    pub began: SystemTime,
    pub seconds: f64,
    pub consumed: u64,
    pub retransmits: u64,
    pub round_trips: Histogram<u64>,
}

impl Interval {
    /// Merges the workers' samples. Each timed its own count, so the interval's length is chosen to make
    /// its rate the sum of theirs.
    fn of(began: SystemTime, samples: &[Sample]) -> Self {
        let mut round_trips = new_histogram();
        for &(time_ns, count) in samples.iter().flat_map(|sample| &sample.round_trips) {
            round_trips.saturating_record_n(time_ns, count);
        }
        let consumed = samples.iter().map(|sample| sample.consumed).sum();
        let rates = samples.iter().map(|s| s.consumed as f64 / s.seconds);
        Self {
            began,
            seconds: match consumed {
                0 => samples[0].seconds,
                _ => consumed as f64 / rates.sum::<f64>(),
            },
            consumed,
            retransmits: samples.iter().map(|sample| sample.retransmits).fold(0, u64::saturating_add),
            round_trips,
        }
    }

    /// The count that `test` reports: records consumed, or round trips.
    pub fn records(&self, test: Test) -> u64 {
        match test {
            Test::Throughput { .. } => self.consumed,
            Test::Latency { .. } => self.round_trips.len(),
        }
    }

    fn extend(&mut self, next: &Self) -> Result<()> {
        self.seconds += next.seconds;
        self.consumed += next.consumed;
        self.retransmits = self.retransmits.saturating_add(next.retransmits);
        Ok(self.round_trips.add(&next.round_trips)?)
    }
}

pub struct Measured {
    pub setup: Duration,
    pub caller_driven: bool,
    pub whole: Interval,
    /// Each worker's counters before and after. Those on this host come first.
    pub counters: Vec<(Counters, Counters)>,
}

/// The length of an interval, and what is called with the result of each. Without an observer, the workers are sampled only at the end.
pub type Observer<'a> = Option<(Duration, &'a mut dyn FnMut(&Interval) -> Result<()>)>;

pub fn run(
    case: &Case,
    args: &PerfArgs,
    settings: &node::Settings,
    length: Duration,
    observer: Observer<'_>,
) -> Result<Measured> {
    let visitor = args.options.connect.as_ref().map(|address| {
        let node = settings.builder()?.start()?;
        let address =
            if case.transport == Some(Transport::Tcp) { address.tcp_only() } else { address.clone() };
        Server::find(&node, address).map(|server| (node, server))
    });
    let visitor = visitor.transpose()?;
    let server = visitor.as_ref().map(|(_, server)| server);
    let layout = layout::plan(case, args, settings, server)?;
    let caller_driven = layout.tuning.caller_driven;
    let tasks = layout.jobs.iter().map(|job| job.tasks.len()).sum();
    let server_at = layout.jobs.iter().position(|job| job.host.is_none());

    let mut crew = Crew::new();
    for job in &layout.jobs {
        let (None, Some((visitor, server))) = (&job.host, &visitor) else {
            crew.add_process()?;
            continue;
        };
        let node = ServerNode::new(&layout.tuning, settings, args.options.pin);
        let test = case.describe(args.options.reverse);
        crew.add_server(visitor, server, Introduction { host_name: Machine::this().name, test, node })?;
    }
    let hello = |reply| matches!(reply, Reply::Hello).then_some(());
    crew.gather(layout.jobs.len(), hello)?;
    let began = Instant::now();
    connect(&mut crew, layout, server_at.zip(server))?;
    crew.gather(tasks, |reply| matches!(reply, Reply::Ready).then_some(()))?;
    let setup = began.elapsed();

    crew.tell_all(&Request::Go)?;
    crew.watch(args.options.warmup)?;
    let before = counters(&mut crew)?;
    let whole = observe(&mut crew, case.test, length, observer)?;
    let mut counters: Vec<_> = before.into_iter().zip(counters(&mut crew)?).collect();
    if server_at == Some(0) {
        counters.reverse();
    }
    let readers = match case.test {
        Test::Throughput { consumers, .. } if args.options.shared => consumers,
        _ => 1,
    };
    stop(crew, tasks, readers as u64)?;

    let over_tcp = |(_, after): &(_, Counters)| after.transport.as_deref() == Some("tcp");
    ensure!(
        case.transport != Some(Transport::Shm) || !counters.iter().any(over_tcp),
        "the server's memory cannot be mapped from here; use --transport tcp"
    );
    Ok(Measured { setup, caller_driven, whole, counters })
}

fn connect(crew: &mut Crew, layout: Layout, server: Option<(usize, &Server)>) -> Result<()> {
    let workers = layout.jobs.len();
    for (worker, job) in layout.jobs.into_iter().enumerate() {
        crew.tell(worker, &Request::Open(Box::new(job)))?;
    }
    let mut addresses = crew.gather(workers, |reply| match reply {
        Reply::Listening(address) => Some(address),
        _ => None,
    })?;
    if let Some((worker, server)) = server {
        // Use the address that the user gave: the server's own may be a wildcard.
        addresses[worker] = Some(server.address.to_string());
    }
    crew.tell_all(&Request::Connect(addresses))
}

fn counters(crew: &mut Crew) -> Result<Vec<Counters>> {
    crew.ask(&Request::Counters, |reply| match reply {
        Reply::Counters(counters) => Some(counters),
        _ => None,
    })
}

fn observe(crew: &mut Crew, test: Test, length: Duration, mut observer: Observer<'_>) -> Result<Interval> {
    let mut sample = |wait| {
        let began = SystemTime::now();
        crew.watch(wait)?;
        let samples = crew.ask(&Request::Sample, |reply| match reply {
            Reply::Sample(sample) => Some(sample),
            _ => None,
        })?;
        anyhow::Ok(Interval::of(began, &samples))
    };
    let _warm_up = sample(Duration::ZERO)?;
    let start = Instant::now();
    let mut whole = Interval {
        began: SystemTime::now(),
        seconds: 0.0,
        consumed: 0,
        retransmits: 0,
        round_trips: new_histogram(),
    };
    let step = observer.as_ref().map_or(length, |(step, _)| *step);
    let mut reached = Duration::ZERO;
    while reached < length || (whole.records(test) == 0 && reached < length + MAX_OVERTIME) {
        reached = if reached < length { length.min(reached + step) } else { reached + INTERVAL };
        let interval = sample(reached.saturating_sub(start.elapsed()))?;
        whole.extend(&interval)?;
        if let Some((_, observer)) = &mut observer {
            observer(&interval)?;
        }
    }
    Ok(whole)
}

/// Each record has this many `readers`.
fn stop(mut crew: Crew, tasks: usize, readers: u64) -> Result<()> {
    crew.tell_all(&Request::Stop)?;
    let totals = crew.gather(tasks, |reply| match reply {
        Reply::Finished { written, read } => Some((written, read)),
        _ => None,
    })?;
    let written: u64 = totals.iter().map(|total| total.0).sum();
    let read: u64 = totals.iter().map(|total| total.1).sum();
    ensure!(
        written * readers == read,
        "{written} records were written for {readers} readers each, but {read} were read"
    );
    crew.dismiss()
}
