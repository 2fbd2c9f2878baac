//! Snapshots as tables.

use std::time::Duration;

use tidegate::{GateMetrics, PartitionMetrics};

use super::target::Seen;
use crate::table::{self, or_dash, stored_state, via};
use crate::units;

fn bytes(value: u64) -> String {
    units::bytes(value as f64)
}

fn time(duration: Duration) -> String {
    units::nanoseconds(duration.as_nanos() as f64)
}

/// A line for each node.
pub fn list(nodes: &[Seen]) -> String {
    let rows = nodes.iter().map(|seen @ Seen { address, metrics: node }| {
        [
            node.pid.to_string(),
            table::printable(node.addresses.first().unwrap_or(address)),
            node.partitions.len().to_string(),
            node.gates.len().to_string(),
            node.stored.len().to_string(),
            bytes(node.used_bytes),
            table::printable(&seen.name()),
        ]
    });
    table::render(["pid", "address", "partitions", "gates", "stored", "memory", "name"], 7, rows)
}

/// All of one node.
pub fn snapshot(seen: &Seen) -> String {
    let node = &seen.metrics;
    let mut text = format!(
        "process {}, listening on {}\nmemory {} of {}, {} copied, {} connections{}\nname {}\n",
        node.pid,
        or_dash(Some(node.addresses.join(", ")).filter(|all| !all.is_empty())),
        bytes(node.used_bytes),
        bytes(node.budget_bytes),
        bytes(node.copied_bytes),
        node.connections,
        if node.encrypted { " with TLS" } else { "" },
        table::printable(&seen.name()),
    );
    if let Some(driver) = node.driver {
        text += &format!(
            "driver {driver}, {} received, {} of it into {} of registered buffers\n",
            bytes(node.received_bytes),
            bytes(node.fixed_read_bytes),
            bytes(node.registered_bytes),
        );
    }
    if let Some(note) = &node.driver_note {
        text += &format!("{}\n", table::printable(note));
    }
    text.extend(node.partitions.iter().map(partition));
    text.extend(
        node.stored.iter().map(|stored| format!("\nstored {:?}: {}\n", stored.name, stored_state(stored))),
    );
    text.extend(node.gates.iter().map(gate));
    text
}

fn partition(partition: &PartitionMetrics) -> String {
    let header = ["#", "via", "consumer", "records", "bytes", "queued", "kept", "credit", "waited"];
    let rows = partition.subpartitions.iter().map(|sub| {
        [
            sub.index.to_string(),
            or_dash(via(sub.transport, sub.compression)),
            or_dash(sub.peer.as_ref()),
            sub.records.to_string(),
            bytes(sub.bytes),
            bytes(sub.queued_bytes),
            sub.kept_buffers.to_string(),
            bytes(sub.credit_bytes),
            time(sub.backpressured),
        ]
    });
    let subscribers = Vec::from_iter(partition.subpartitions.iter().flat_map(|sub| {
        sub.subscribers.iter().map(|it| {
            let name = table::subscriber_name(it)
                + if it.holds_writer_back { ", holds the writer back" } else { "" };
            [sub.index.to_string(), it.transport.to_string(), name, bytes(it.lag_bytes)]
        })
    }));
    let subscribers =
        (!subscribers.is_empty()).then(|| table::render(["#", "via", "subscriber", "lag"], 3, subscribers));
    format!(
        "\npartition {:?}: {}pool {} of {}, holds {} of the budget, back-pressured for {}\n{}{}",
        partition.name,
        if partition.finished { "finished, " } else { "" },
        bytes(partition.pool_used_bytes),
        bytes(partition.pool_bytes),
        bytes(partition.charged_bytes),
        time(partition.backpressured),
        table::render(header, 3, rows),
        subscribers.unwrap_or_default(),
    )
}

fn gate(gate: &GateMetrics) -> String {
    let header = ["#", "via", "source", "state", "records", "bytes", "queued", "credit", "borrowed"];
    let rows = gate.channels.iter().map(|channel| {
        let state = match channel.transport {
            _ if channel.ended => "ended",
            _ if channel.reconnecting => "reconnecting",
            Some(_) => "open",
            None => "waiting",
        };
        let (name, address) = (table::printable(&channel.partition), &channel.address);
        [
            channel.index.to_string(),
            or_dash(channel.transport),
            format!("{name}[{}] at {}", channel.subpartition, or_dash(address.as_ref())),
            state.into(),
            channel.records.to_string(),
            bytes(channel.bytes),
            bytes(channel.queued_bytes),
            bytes(channel.credit_bytes),
            bytes(channel.borrowed_bytes),
        ]
    });
    format!(
        "\ngate {:?}: idle for {}, aligning for {}{}\n{}",
        gate.name,
        time(gate.idle),
        time(gate.alignment),
        table::checkpoint_wait(gate).map(|wait| format!("; {wait}")).unwrap_or_default(),
        table::render(header, 4, rows),
    )
}
