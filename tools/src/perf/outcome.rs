//! The result of one case. Its fields are the keys of `--json`.

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

use super::args::{Case, Options, Test, Wait};
use super::layout::BULK_RECORD_BYTES;
use super::measure::Measured;
use super::memory;
use super::protocol::Counters;
use crate::table::printable;

#[derive(Serialize)]
pub struct Outcome {
    pub test: &'static str,
    pub transport: String,
    pub driver: Option<String>,
    pub caller_driven: bool,
    pub wait: Wait,
    pub pinned: bool,
    pub shared: bool,
    pub size: usize,
    pub channels: usize,
    pub producers: usize,
    pub consumers: usize,
    pub seconds: f64,
    pub records: u64,
    pub records_per_second: f64,
    pub bytes_per_second: f64,
    pub copied_bytes: u64,
    pub received_bytes: u64,
    pub fixed_read_bytes: u64,
    pub retransmits: u64,
    pub reverse: bool,
    /// This host.
    pub client: End,
    pub server: Option<End>,
    pub setup_ns: u64,
    /// The peak memory. `None` in a test against a server, whose peak may stem from an earlier test.
    pub memory_bytes: Option<u64>,
    #[serde(flatten)]
    pub latency: Option<Latency>,
}

/// One of the hosts of a test.
#[derive(Serialize)]
pub struct End {
    pub host: String,
    pub machine: String,
    pub driver: Option<String>,
    pub congestion_control: Option<String>,
}

impl End {
    fn of(counters: &Counters, over_tcp: bool) -> Self {
        Self {
            host: counters.host.name.clone(),
            machine: counters.host.description.clone(),
            driver: counters.driver.clone().filter(|_| over_tcp),
            congestion_control: counters.congestion_control.clone().filter(|_| over_tcp),
        }
    }

    /// Its name, and how it ran TCP.
    pub fn in_brief(&self) -> String {
        let tcp = [self.driver.as_deref(), self.congestion_control.as_deref()];
        let words = [&*self.host].into_iter().chain(tcp.into_iter().flatten());
        printable(&Vec::from_iter(words).join(", "))
    }

    pub fn in_full(&self) -> String {
        format!("{}; {}", self.in_brief(), printable(&self.machine))
    }
}

#[derive(Serialize)]
pub struct Latency {
    pub rate: Option<f64>,
    pub bulk_bytes_per_second: Option<f64>,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub p9999_ns: u64,
    pub max_ns: u64,
    #[serde(skip)]
    pub histogram: Histogram<u64>,
}

impl Outcome {
    pub fn new(case: &Case, options: &Options, measured: Measured) -> Result<Self> {
        let Measured { whole, counters, .. } = measured;
        let after = counters.iter().map(|(_, after)| after);
        let grown = |counter: fn(&Counters) -> u64| {
            let each = counters.iter();
            each.map(|(before, after)| counter(after).saturating_sub(counter(before))).sum()
        };
        let reader = after.clone().find(|node| node.transport.is_some());
        let reader = reader.context("no channel was connected")?;
        let transport = reader.transport.clone().unwrap_or_default();
        let over_tcp = transport == "tcp";

        let records = whole.records(case.test);
        let (test, producers, consumers, latency) = match case.test {
            Test::Throughput { producers, consumers } => ("throughput", producers, consumers, None),
            Test::Latency { rate, beside_bulk } => {
                let histogram = whole.round_trips;
                let bulk_bytes = whole.consumed as f64 * BULK_RECORD_BYTES as f64;

                let latency = Latency {
                    rate,
                    bulk_bytes_per_second: beside_bulk.then(|| bulk_bytes / whole.seconds),
                    p50_ns: histogram.value_at_quantile(0.5),
                    p90_ns: histogram.value_at_quantile(0.9),
                    p99_ns: histogram.value_at_quantile(0.99),
                    p999_ns: histogram.value_at_quantile(0.999),
                    p9999_ns: histogram.value_at_quantile(0.9999),
                    max_ns: histogram.max(),
                    histogram,
                };
                ("latency", 1, 1, Some(latency))
            }
        };
        ensure!(records > 0, "no record arrived in the measured time; raise --seconds");
        let records_per_second = records as f64 / whole.seconds;
        Ok(Self {
            test,
            transport,
            driver: reader.driver.clone().filter(|_| over_tcp),
            caller_driven: measured.caller_driven && over_tcp,
            wait: options.wait,
            pinned: options.pin,
            shared: options.shared,
            size: case.size_bytes,
            channels: case.channels * producers * consumers,
            producers,
            consumers,
            seconds: whole.seconds,
            records,
            records_per_second,
            bytes_per_second: records_per_second * case.size_bytes as f64,
            copied_bytes: grown(|node| node.copied_bytes),
            received_bytes: grown(|node| node.received_bytes),
            fixed_read_bytes: grown(|node| node.fixed_read_bytes),
            retransmits: whole.retransmits,
            reverse: options.reverse,
            client: End::of(&counters[0].1, over_tcp),
            server: options.connect.as_ref().map(|_| End::of(&counters[1].1, over_tcp)),
            setup_ns: measured.setup.as_nanos() as u64,
            memory_bytes: (options.connect.is_none())
                .then(|| memory::total_bytes(after.map(|node| &node.memory))),
            latency,
        })
    }

    /// The hosts, with what to call each.
    pub fn ends(&self) -> Vec<(&'static str, &End)> {
        match &self.server {
            Some(server) => vec![("client", &self.client), ("server", server)],
            None => vec![("host", &self.client)],
        }
    }

    /// The transport, with the driver if there is one.
    pub fn path(&self) -> String {
        match &self.driver {
            Some(driver) => format!("{} ({driver})", self.transport),
            None => self.transport.clone(),
        }
    }
}
