//! Results as text.

use tidegate::{Compression, StoredMetrics, Transport};

use crate::units;

/// Text from elsewhere, with whatever a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    tidegate::Escaped(text).to_string()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| printable(&value.to_string()))
}

/// Lines up `rows` under `header`: the first `text_columns` to the left, the rest to the right.
pub fn render<const N: usize>(
    header: [&str; N],
    text_columns: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| line[column].chars().count());
        widths.max().unwrap_or(0)
    });
    let mut text = String::new();
    for line in &lines {
        for (column, (cell, width)) in line.iter().zip(widths).enumerate() {
            text += &if column < text_columns {
                format!("{cell:<width$}  ")
            } else {
                format!("{cell:>width$}  ")
            };
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}

/// What carries a channel.
pub fn via(transport: Option<Transport>, compression: Compression) -> Option<String> {
    Some(format!("{}{}", transport?, if compression == Compression::Lz4 { "+lz4" } else { "" }))
}

/// A stored partition, in a few words.
pub fn stored_state(stored: &StoredMetrics) -> String {
    let state = match stored.complete {
        _ if stored.writing => "being written",
        true => "complete",
        false => "cut short",
    };
    let (size, files) = (units::bytes(stored.disk_bytes as f64), stored.files);
    format!(
        "{state}, {size} in {files} files, {} subpartitions, {} consumers",
        stored.subpartitions, stored.consumers
    )
}

/// Which channels the gate's pending checkpoint waits for, and for how long.
pub fn checkpoint_wait(gate: &tidegate::GateMetrics) -> Option<String> {
    let mut awaited = gate.channels.iter().filter(|channel| !channel.checkpoint_wait.is_zero());
    let (id, first) = (gate.pending_checkpoint?, awaited.next()?);
    let others = match awaited.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "checkpoint {id} has waited {:.1} s for channel {}, {}[{}]{others}",
        first.checkpoint_wait.as_secs_f64(),
        first.index,
        printable(&first.partition),
        first.subpartition,
    ))
}

/// A subscriber, and what it does when it is behind.
pub fn subscriber_name(subscriber: &tidegate::SubscriberMetrics) -> String {
    let lapped = if subscriber.lapped { ", lapped" } else { "" };
    printable(&format!("{} ({}{lapped})", subscriber.peer, subscriber.when_behind))
}
