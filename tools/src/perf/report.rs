//! `--report`: one page of charts and tables that needs no other file.

use std::env;
use std::time::SystemTime;

use super::chart::{Chart, Series, escape};
use super::outcome::Outcome;
use super::text;
use crate::units::{byte_rate, bytes, count, nanoseconds};

const PERCENTILES: [&str; 6] = ["0", "90", "99", "99.9", "99.99", "99.999"];

/// A quantity that differs between cases.
#[derive(Clone, Copy)]
struct ChartAxis {
    title: &'static str,
    of: fn(&Outcome) -> usize,
    tick: fn(f64) -> String,
    /// Formats a value for a legend.
    name: fn(f64) -> String,
}

const SIZE: ChartAxis =
    ChartAxis { title: "record size", of: |outcome| outcome.size, tick: bytes, name: bytes };
const CHANNELS: ChartAxis = ChartAxis {
    title: "channels",
    of: |outcome| outcome.channels,
    tick: |channels| channels.to_string(),
    name: |channels| format!("{channels} channel{}", if channels == 1.0 { "" } else { "s" }),
};

/// Charts throughput against `along`, with a line for each transport and each value of `held`.
fn throughput(
    outcomes: &[Outcome],
    title: &'static str,
    [along, held]: [ChartAxis; 2],
    value: fn(&Outcome) -> f64,
    y_label: fn(f64) -> String,
) -> Chart {
    let mut outcomes: Vec<_> = outcomes.iter().filter(|o| o.latency.is_none()).collect();
    let position = |outcome: &Outcome| ((along.of)(outcome) as f64).max(0.5).log2();
    let line = |outcome: &Outcome| ((held.of)(outcome), outcome.path());
    outcomes.sort_by_key(|outcome| (line(outcome), (along.of)(outcome)));
    let (mut series, mut x_ticks) = (Vec::new(), Vec::new());
    for members in outcomes.chunk_by(|a, b| line(a) == line(b)) {
        if members.len() > 1 {
            let (held_at, path) = line(members[0]);
            series.push(Series {
                name: format!("{path}, {}", (held.name)(held_at as f64)),
                points: members.iter().map(|o| (position(o), value(o))).collect(),
            });
            let tick = |o: &&Outcome| (position(o), (along.tick)((along.of)(o) as f64));
            x_ticks.extend(members.iter().map(tick));
        }
    }
    x_ticks.sort_by(|a, b| a.0.total_cmp(&b.0));
    x_ticks.dedup();
    Chart { title, x_title: along.title, x_ticks, y_label, series }
}

/// Charts latency by percentile, on an axis of 90%, 99%, 99.9% and so on.
fn latency(outcomes: &[Outcome]) -> Chart {
    let mut outcomes: Vec<_> = outcomes.iter().collect();
    outcomes.sort_by_key(|outcome| (outcome.size, outcome.channels, outcome.path()));
    let series = |outcome: &Outcome| {
        let histogram = &outcome.latency.as_ref()?.histogram;
        // Stop at the highest percentile that the number of round trips supports.
        let nines = (0..=50).map(|tenths| f64::from(tenths) / 10.0);
        let nines = nines.take_while(|&nines| 10f64.powf(nines) <= histogram.len() as f64);
        let point = |x: f64| (x, histogram.value_at_quantile(1.0 - 10f64.powf(-x)) as f64);
        let (size, channels) = (bytes(outcome.size as f64), outcome.channels as f64);
        Some(Series {
            name: format!("{}, {size}, {}", outcome.path(), (CHANNELS.name)(channels)),
            points: nines.map(point).collect(),
        })
    };
    let tick = |(nines, label)| (f64::from(nines), format!("{label}%"));
    Chart {
        title: "Round trip by percentile",
        x_title: "percentile",
        x_ticks: (0..).zip(PERCENTILES).map(tick).collect(),
        y_label: nanoseconds,
        series: outcomes.into_iter().filter_map(series).collect(),
    }
}

fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut html = format!("<section><table><tr><th>{}", header.join("<th>"));
    for row in rows {
        html += &format!("<tr><td>{}", row.map(|cell| escape(&cell)).join("<td>"));
    }
    html + "</table></section>\n"
}

/// The hosts, a paragraph each.
fn hosts(outcomes: &[Outcome]) -> String {
    let ends =
        outcomes.iter().max_by_key(|outcome| outcome.driver.is_some()).into_iter().flat_map(Outcome::ends);
    ends.map(|(role, end)| format!("<p>{role}: {}", escape(&end.in_full()))).collect()
}

pub fn page(outcomes: &[Outcome]) -> String {
    let records = |outcome: &Outcome| outcome.records_per_second;
    let payload = |outcome: &Outcome| outcome.bytes_per_second;
    let (by_size, by_channels) = ([SIZE, CHANNELS], [CHANNELS, SIZE]);
    let charts = [
        throughput(outcomes, "Records a second by size", by_size, records, count),
        throughput(outcomes, "Payload by size", by_size, payload, byte_rate),
        throughput(outcomes, "Records a second by channels", by_channels, records, count),
        latency(outcomes),
    ];
    let arguments = env::args_os().skip(1);
    let arguments: Vec<_> = arguments.map(|a| a.display().to_string()).collect();
    format!(
        "<!doctype html>\n<html lang='en'><meta charset='utf-8'>\
         <meta name='viewport' content='width=device-width'><title>tidegate perf</title>\n\
         <style>{style}</style>\n<h1>tidegate perf</h1>\
         <p><code>tidegate {command}</code><p>Version {version}, {time}{hosts}\n\
         <main>{charts}</main>\n{throughput}{latency}</html>\n",
        style = include_str!("report.css"),
        command = escape(&arguments.join(" ")),
        version = env!("CARGO_PKG_VERSION"),
        hosts = hosts(outcomes),
        time = humantime::format_rfc3339_seconds(SystemTime::now()),
        charts = charts.map(|chart| chart.figure()).concat(),
        throughput = table(text::THROUGHPUT_HEADER, text::throughput_rows(outcomes)),
        latency = table(text::LATENCY_HEADER, text::latency_rows(outcomes)),
    )
}
