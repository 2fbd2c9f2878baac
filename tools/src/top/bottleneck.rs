//! Names the consumer that holds a pipeline back.

use std::collections::HashMap;

use tidegate::Transport;

use super::model::{Group, Member, Model, Watched};

/// A writer that waits for less of its time than this is not held back.
pub const HELD_BACK_SHARE: f64 = 0.1;

/// How many of the most delayed subpartitions are followed to their readers.
const MAX_SUSPECTS: usize = 32;

pub struct Bottleneck<'a> {
    pub subpartition: &'a Member,
    /// The share of its time that the writer waits for this peer, over all the peer's subpartitions.
    pub share: f64,
    /// The gate that reads it, if that is watched too.
    pub reader: Option<(&'a Watched, &'a Group)>,
}

fn held_back(node: &Watched) -> impl Iterator<Item = &Group> {
    let groups = node.groups.iter();
    groups.filter(|group| !group.key.is_gate && group.flow.waiting_share() >= HELD_BACK_SHARE)
}

/// Whether a channel in `consumer` that reads from `address` may lead to `producer`.
fn leads_to(address: &str, consumer: &Watched, producer: &Watched) -> bool {
    let own = &producer.snapshot.metrics.addresses;
    match address.rsplit_once(':') {
        _ if own.iter().any(|own| own == address) => true,
        // A host has many names, so compare only the ports.
        Some((_, port)) if port.parse::<u16>().is_ok() => {
            own.iter().any(|own| own.rsplit(':').next() == Some(port))
        }
        _ => std::ptr::eq(consumer, producer),
    }
}

fn reader<'a>(model: &'a Model, producer: &Watched, written: &Member) -> Option<(&'a Watched, &'a Group)> {
    // Of a shared subpartition's readers, only those in the laggard's process can be the cause.
    let may_be_cause = |node: &&Watched| match written.laggard() {
        Some(laggard) if laggard.transport == Transport::Thread => std::ptr::eq(*node, producer),
        Some(laggard) => node.snapshot.local_pid.is_some_and(|pid| laggard.peer == format!("process {pid}")),
        None => written.subscribers.is_empty(),
    };
    model.watched().filter(may_be_cause).find_map(|node| {
        let reads = |channel: &Member| {
            channel.subpartition == written.subpartition
                && channel.partition == written.partition
                && (channel.peer.as_ref()).is_some_and(|peer| leads_to(peer, node, producer))
        };
        let gates = node.groups.iter().filter(|group| group.key.is_gate);
        let lag =
            |gate: &Group| gate.members.iter().filter(|it| reads(it)).map(|it| it.flow.queued_bytes).max();
        Some((node, gates.filter(|gate| lag(gate).is_some()).max_by_key(|gate| lag(gate))?))
    })
}

/// Finds the peer that a writer waits for the longest. Returns that peer's slowest subpartition, and the
/// waiting share of all its subpartitions together.
fn slowest(partition: &Group) -> Option<(&Member, f64)> {
    let mut by_peer: HashMap<_, f64> = HashMap::new();
    for member in &partition.members {
        *by_peer.entry(&member.peer).or_default() += member.flow.waiting_share();
    }
    let shares = |member: &Member| (by_peer[&member.peer], member.flow.waiting_share());
    let worst = partition.members.iter().reduce(|a, b| if shares(b) > shares(a) { b } else { a })?;
    Some((worst, shares(worst).0.min(1.0)))
}

/// Whether the standard output of `node` leads to a node that is held back.
fn pipes_into_held_back(model: &Model, node: &Watched) -> bool {
    let is_downstream = |pid| node.snapshot.downstream.contains(&pid);
    model
        .watched()
        .any(|next| next.snapshot.local_pid.is_some_and(is_downstream) && held_back(next).next().is_some())
}

/// The consumer that its writer waits for the longest. Backpressure travels upstream, so one
/// whose reader is held back in turn, by its own partitions or through a pipe, comes second to one at the end of the chain.
pub fn find(model: &Model) -> Option<Bottleneck<'_>> {
    let mut suspects = Vec::new();
    for node in model.watched() {
        suspects.extend(held_back(node).filter_map(slowest).map(|(worst, share)| (node, worst, share)));
    }
    suspects.sort_by(|a, b| b.2.total_cmp(&a.2));
    let traced = suspects.into_iter().take(MAX_SUSPECTS);
    let traced = traced.map(|(node, subpartition, share)| {
        let reader = reader(model, node, subpartition);
        let passes_on = reader.is_some_and(|(reader, _)| {
            pipes_into_held_back(model, reader)
                || held_back(reader)
                    .any(|next| !std::ptr::eq(reader, node) || next.key.name != subpartition.partition)
        });
        let found = Bottleneck { subpartition, share, reader };
        (passes_on, found)
    });
    Some(traced.min_by_key(|(passes_on, _)| *passes_on)?.1)
}

impl Bottleneck<'_> {
    /// Two lines: which consumer it is, and how much it holds its producer back.
    pub fn describe(&self, width: usize) -> [String; 2] {
        let written = self.subpartition;
        let who = match (self.reader, written.laggard().map(|it| &it.peer).or(written.peer.as_ref())) {
            (Some((node, gate)), _) => format!(
                "gate {} in {}",
                gate.key.name,
                node.title(width.saturating_sub(gate.key.name.len() + 9))
            ),
            (None, Some(peer)) => format!("the consumer at {peer}"),
            (None, None) if written.transport.is_some() => "a consumer that is not watched".into(),
            (None, None) => "a consumer that has not connected".into(),
        };
        let (name, index) = (&written.partition, written.subpartition);
        let percent = self.share * 100.0;
        let pipe = self.reader.and_then(|(node, _)| node.snapshot.piped_into.as_ref());
        let pipe = pipe.map(|command| format!("; piped into {command}")).unwrap_or_default();
        [who, format!("costs its writer {percent:.0}% of the time, most at {name}[{index}]{pipe}")]
    }
}
