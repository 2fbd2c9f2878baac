//! Results as text for a terminal.

use hdrhistogram::Histogram;

use super::args::{Case, Test, Transport};
use super::measure::Interval;
use super::outcome::{Latency, Outcome};
use crate::table;
use crate::units::{byte_rate, bytes, count, nanoseconds};

const BAR_COLUMNS: f64 = 44.0;
const MAX_BARS: f64 = 18.0;

pub const THROUGHPUT_HEADER: [&str; 8] =
    ["throughput", "size", "channels", "records/s", "payload", "copied", "set-up", "memory"];
pub const LATENCY_HEADER: [&str; 9] =
    ["round trip", "size", "channels", "p50", "p90", "p99", "p99.9", "p99.99", "max"];

pub fn throughput_rows(outcomes: &[Outcome]) -> Vec<[String; 8]> {
    let row = |outcome: &Outcome| {
        let payload_bytes = (outcome.records as f64 * outcome.size as f64).max(1.0);
        [
            outcome.path(),
            bytes(outcome.size as f64),
            outcome.channels.to_string(),
            count(outcome.records_per_second),
            byte_rate(outcome.bytes_per_second),
            format!("{:.1}%", outcome.copied_bytes as f64 * 100.0 / payload_bytes),
            nanoseconds(outcome.setup_ns as f64),
            outcome.memory_bytes.map_or("-".into(), |n| bytes(n as f64)),
        ]
    };
    let outcomes = outcomes.iter().filter(|outcome| outcome.latency.is_none());
    outcomes.map(row).collect()
}

pub fn latency_rows(outcomes: &[Outcome]) -> Vec<[String; 9]> {
    let row = |outcome: &Outcome| {
        let latency = outcome.latency.as_ref()?;
        Some([
            outcome.path(),
            bytes(outcome.size as f64),
            outcome.channels.to_string(),
            nanoseconds(latency.p50_ns as f64),
            nanoseconds(latency.p90_ns as f64),
            nanoseconds(latency.p99_ns as f64),
            nanoseconds(latency.p999_ns as f64),
            nanoseconds(latency.p9999_ns as f64),
            nanoseconds(latency.max_ns as f64),
        ])
    };
    outcomes.iter().filter_map(row).collect()
}

pub fn summary(outcomes: &[Outcome]) -> String {
    let mut parts = Vec::new();
    let (throughput, latency) = (throughput_rows(outcomes), latency_rows(outcomes));
    if !throughput.is_empty() {
        parts.push(table::render(THROUGHPUT_HEADER, 1, throughput));
    }
    if !latency.is_empty() {
        parts.push(table::render(LATENCY_HEADER, 1, latency));
    }
    if let [only] = outcomes {
        parts.extend(match &only.latency {
            Some(latency) => Some(latency_details(only, latency)),
            None => tcp_details(only),
        });
        parts.extend(subscriber_details(only));
    }
    parts.extend(hosts(outcomes));
    parts.join("\n")
}

/// Who took part, if there was a server or TCP.
fn hosts(outcomes: &[Outcome]) -> Option<String> {
    let outcome = outcomes.iter().max_by_key(|outcome| outcome.driver.is_some())?;
    let mut text: String =
        outcome.ends().iter().map(|(role, end)| format!("{role}: {}\n", end.in_brief())).collect();
    if outcome.driver.is_some() {
        let retransmits = outcomes.iter().map(|outcome| outcome.retransmits).fold(0, u64::saturating_add);
        text += &format!("{retransmits} retransmits\n");
    }
    (outcome.driver.is_some() || outcome.server.is_some()).then_some(text)
}

fn subscriber_details(outcome: &Outcome) -> Option<String> {
    let (subscribers, each) = (outcome.consumers, outcome.records_per_second / outcome.consumers as f64);
    (outcome.shared && subscribers > 1)
        .then(|| format!("each of {subscribers} subscribers read {} records a second\n", count(each)))
}

fn tcp_details(outcome: &Outcome) -> Option<String> {
    let received = outcome.received_bytes as f64;
    outcome.driver.is_some().then(|| {
        format!(
            "{:.1}% of the bytes went into registered buffers\n",
            outcome.fixed_read_bytes as f64 * 100.0 / received,
        )
    })
}

fn latency_details(outcome: &Outcome, latency: &Latency) -> String {
    let mut text = distribution(&latency.histogram);
    text += &format!(
        "\n{} round trips, {} a second",
        count(outcome.records as f64),
        count(outcome.records_per_second)
    );
    if let Some(rate) = latency.rate {
        text += &format!(" of {} scheduled", count(rate));
    }
    if let Some(bulk) = latency.bulk_bytes_per_second {
        text += &format!(", beside {}", byte_rate(bulk));
    }
    text + "\n"
}

/// A histogram with logarithmic buckets. A bucket that is not empty always has a bar, so the tail shows.
fn distribution(histogram: &Histogram<u64>) -> String {
    let least = histogram.min().max(1) as f64;
    let span = (histogram.max() + 1) as f64 / least;
    let ratio = span.powf(1.0 / MAX_BARS).max(1.05);
    let bar_of = |time_ns: u64| (time_ns as f64 / least).log(ratio) as usize;
    let mut counts = vec![0; bar_of(histogram.max()) + 1];
    for step in histogram.iter_recorded() {
        counts[bar_of(step.value_iterated_to())] += step.count_at_value();
    }
    let tallest = counts.iter().copied().max().unwrap_or(1) as f64;
    let mut so_far = 0;
    let rows = counts.iter().zip(1..).map(|(&records, bar)| {
        so_far += records;
        let eighths = (records as f64 / tallest * BAR_COLUMNS * 8.0).ceil() as usize;
        let tip = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
        [
            format!("{:>7}", nanoseconds(least * ratio.powi(bar))),
            "█".repeat(eighths / 8) + tip,
            count(records as f64),
            format!("{:.4}%", so_far as f64 * 100.0 / histogram.len() as f64),
        ]
    });
    table::render(["  up to", "", "count", "so far"], 2, rows)
}

/// The progress line for one interval of a running test.
pub fn live(case: &Case, interval: &Interval) -> String {
    let may_use_tcp = matches!(case.transport, None | Some(Transport::Tcp));
    let retransmits = if may_use_tcp { format!(", {} retr", interval.retransmits) } else { String::new() };
    match case.test {
        Test::Throughput { .. } => {
            let rate = interval.consumed as f64 / interval.seconds;
            let payload = byte_rate(rate * case.size_bytes as f64);
            format!("{} records/s, {payload}{retransmits}", count(rate))
        }
        Test::Latency { .. } => {
            let trips = &interval.round_trips;
            let [p50, p99, max] = [0.5, 0.99, 1.0].map(|q| nanoseconds(trips.value_at_quantile(q) as f64));
            let rate = count(trips.len() as f64 / interval.seconds);
            format!("{rate} trips/s, p50 {p50}, p99 {p99}, max {max}{retransmits}")
        }
    }
}
