//! The text of each row.

use tidegate::SubscriberMetrics;

use super::model::{Flow, Group, Member, Watched};
use super::rows::Row;
use crate::table::{or_dash, printable, subscriber_name};
use crate::units;

pub const HEADER: [&str; 11] =
    ["NAME", "VIA", "REC/S", "BYTES/S", "HISTORY", "RECORDS", "BYTES", "QUEUED", "CREDIT", "POOL", "WAIT"];

pub type Cells = [String; HEADER.len()];

pub fn node_line(node: &Watched, width: usize) -> String {
    let metrics = &node.snapshot.metrics;
    // A command line often has the address in it.
    let mut parts =
        Vec::from_iter(metrics.addresses.first().filter(|&own| !node.snapshot.name.contains(own)).cloned());
    parts.extend(metrics.encrypted.then(|| "TLS".into()));
    parts.push(format!(
        "memory {} of {}",
        units::bytes(metrics.used_bytes as f64),
        units::bytes(metrics.budget_bytes as f64)
    ));
    let finished = node.groups.iter().filter_map(|group| group.pool.filter(|pool| pool.finished));
    let finished_bytes = finished.map(|pool| pool.charged_bytes).reduce(u64::saturating_add);
    parts
        .extend(finished_bytes.map(|bytes| format!("{} in finished partitions", units::bytes(bytes as f64))));
    parts.extend(metrics.driver.map(|driver| driver.to_string()));
    let borrowers = || node.groups.iter().filter(|group| group.flow.borrowed_bytes > 0);
    if let Some(most) = borrowers().max_by_key(|group| group.flow.borrowed_bytes) {
        let lent_bytes: f64 = borrowers().map(|group| group.flow.borrowed_bytes as f64).sum();
        parts.push(format!(
            "credit {}, most in gate {}",
            units::bytes(lent_bytes),
            printable(&most.key.name)
        ));
    }
    let facts = parts.join("  ");
    format!("{}  {facts}", node.title(width.saturating_sub(facts.chars().count() + 3)))
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn sparkline(flow: &Flow, width: usize) -> String {
    const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let recent = flow.history.iter().skip(flow.history.len().saturating_sub(width));
    let peak = recent.clone().copied().fold(0.0, f32::max);
    let level = |&rate: &f32| match rate {
        0.0 => '·',
        // The full-height block is left out, so that neighbouring rows do not touch.
        _ => LEVELS[(rate / peak * 6.0).round() as usize],
    };
    recent.map(level).collect()
}

fn cells(name: String, via: String, flow: &Flow, history: usize, last: [String; 2]) -> Cells {
    let tight = |text: String| text.replace(' ', "");
    let rate = |text: Option<String>| text.map_or("-".into(), tight);
    let [pool, wait] = last;
    [
        printable(&name),
        via,
        rate(flow.rates.map(|rates| units::count(rates.records))),
        rate(flow.rates.map(|rates| units::bytes(rates.bytes))),
        sparkline(flow, history),
        tight(units::count(flow.records as f64)),
        tight(units::bytes(flow.bytes as f64)),
        tight(units::bytes(flow.queued_bytes as f64)),
        rate(flow.credit_bytes.map(|bytes| units::bytes(bytes as f64))),
        pool,
        wait,
    ]
}

pub fn group_cells(group: &Group, history: usize) -> Cells {
    let mut transports = group.members.iter().filter_map(|m| m.transport.as_deref());
    let via = match transports.next() {
        Some(first) if transports.any(|other| other != first) => Some("mixed"),
        only => only,
    };
    let kind = if group.key.is_gate { "gate" } else { "out" };
    let last = [
        group.pool.map(|pool| percent(pool.used_share)).unwrap_or_default(),
        percent(group.flow.waiting_share()),
    ];
    let held = group.pool.filter(|pool| pool.finished).map(|pool| units::bytes(pool.charged_bytes as f64));
    let note = held.map(|held| format!(" (finished, {held})")).unwrap_or_default();
    let name = format!("  {kind} {}{note}", group.key.name);
    cells(name, or_dash(via), &group.flow, history, last)
}

pub fn member_cells(group: &Group, member: &Member, history: usize) -> Cells {
    let index = member.subpartition;
    let keeps = if member.kept_buffers > 0 { " (keeps records)" } else { "" };
    let (name, wait) = match group.key.is_gate {
        true => (format!("    [{index}] {}", member.partition), String::new()),
        false => (
            format!("    [{index}] {}{keeps}", member.peer.as_deref().unwrap_or("")),
            percent(member.flow.waiting_share()),
        ),
    };
    let via = member.state.map_or_else(|| or_dash(member.transport.as_ref()), Into::into);
    cells(name, via, &member.flow, history, [String::new(), wait])
}

/// Its lag stands under QUEUED.
pub fn subscriber_cells(subscriber: &SubscriberMetrics) -> Cells {
    HEADER.map(|title| match title {
        "NAME" => format!("      {}", subscriber_name(subscriber)),
        "VIA" => subscriber.transport.to_string(),
        "QUEUED" => units::bytes(subscriber.lag_bytes as f64).replace(' ', ""),
        _ => String::new(),
    })
}

fn held_credit(flow: &Flow) -> String {
    match flow.borrowed_bytes {
        0 => String::new(),
        bytes => format!(" Holds {} of credit.", units::bytes(bytes as f64)),
    }
}

/// The selected row in full, for what its columns cut off.
pub fn details(address: &str, row: &Row<'_>) -> String {
    match *row {
        Row::Node(node) => {
            let note = node.snapshot.metrics.driver_note.as_deref().unwrap_or_default();
            format!("{}, watched at {address}. {note}", node.title(usize::MAX))
        }
        Row::Failed(text) | Row::Checkpoint(_, text) => text.into(),
        Row::Stored(stored) => {
            let [file, memory] =
                [stored.file_read_bytes, stored.memory_read_bytes].map(|n| units::bytes(n as f64));
            format!(
                "Stored partition {}. Its consumers got {file} from disk and {memory} from memory.",
                stored.name
            )
        }
        Row::Group(group) | Row::Hidden(group, _) => {
            let (name, count) = (&group.key.name, group.members.len());
            match group.pool.map(|pool| units::bytes(pool.charged_bytes as f64)) {
                None => format!(
                    "Gate {name}. Channels: {count}.{} WAIT is its time without input.",
                    held_credit(&group.flow)
                ),
                Some(held) => format!(
                    "Partition {name}. Subpartitions: {count}. Holds {held}. WAIT is its time back-pressured."
                ),
            }
        }
        Row::Subscriber(group, subscriber) => {
            format!("Subscriber {} of {}. QUEUED is its lag.", subscriber_name(subscriber), group.key.name)
        }
        Row::Member(group, member) => format!(
            "{}[{}] {} {}.{}",
            member.partition,
            member.subpartition,
            if group.key.is_gate { "from" } else { "to" },
            member.peer.as_deref().unwrap_or("a place not known yet"),
            held_credit(&member.flow),
        ),
    }
}
