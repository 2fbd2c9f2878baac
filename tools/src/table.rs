//! Results as text.

use comfy_table::{CellAlignment, Table, presets};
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
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt() + "\n"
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

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_after_wide_characters() {
        let rows = [["東京", "7"], ["Oslo1", "1000"]].map(|row| row.map(String::from));
        assert_eq!(super::render(["name", "n"], 1, rows), "name      n\n東京      7\nOslo1  1000\n");
    }
}
