//! What is known of each node: its newest snapshot, and rates from the ones before.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tidegate::{Compression, NodeMetrics, SubscriberMetrics, Transport, WhenBehind};

use super::watch::{FetchOutcome, Report, Snapshot};
use crate::table::{checkpoint_wait, via};

pub const HISTORY: usize = 60;
const MIN_NAME_COLUMNS: usize = 24;

#[derive(Default)]
pub struct Model {
    /// Each node, or why it cannot be reached, by the address at which it is watched.
    pub nodes: BTreeMap<String, Result<Watched, String>>,
}

pub struct Watched {
    pub snapshot: Snapshot,
    pub groups: Vec<Group>,
}

/// A partition or a gate.
pub struct Group {
    pub key: GroupKey,
    pub flow: Flow,
    /// Only a partition has one.
    pub pool: Option<Pool>,
    /// What a gate's pending checkpoint waits for.
    pub checkpoint_wait: Option<String>,
    pub members: Vec<Member>,
}

#[derive(Clone, Copy)]
pub struct Pool {
    pub used_share: f64,
    pub charged_bytes: u64,
    /// Its writer has ended, so only its consumers hold it.
    pub finished: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GroupKey {
    pub is_gate: bool,
    pub name: String,
    /// Tells it from others of its name, also from those that have closed.
    id: u64,
}

/// A subpartition or a channel.
pub struct Member {
    pub partition: String,
    pub subpartition: usize,
    /// The other end.
    pub peer: Option<String>,
    pub transport: Option<String>,
    /// What is shown in place of its transport, if it carries nothing.
    pub state: Option<&'static str>,
    pub kept_buffers: u64,
    /// Those of a shared subpartition, the furthest behind first.
    pub subscribers: Vec<SubscriberMetrics>,
    pub flow: Flow,
}

impl Member {
    /// The subscriber that its writer waits for, when it does.
    pub fn laggard(&self) -> Option<&SubscriberMetrics> {
        self.subscribers.iter().find(|subscriber| subscriber.when_behind == WhenBehind::Wait)
    }
}

fn by_lag(subscribers: &[SubscriberMetrics]) -> Vec<SubscriberMetrics> {
    let mut subscribers = subscribers.to_vec();
    subscribers.sort_by_key(|subscriber| std::cmp::Reverse(subscriber.lag_bytes));
    subscribers
}

#[derive(Default)]
pub struct Flow {
    pub records: u64,
    pub bytes: u64,
    /// For a writer the time back-pressured, and for a gate the time idle.
    waited: Duration,
    pub queued_bytes: u64,
    /// Only TCP has credit.
    pub credit_bytes: Option<u64>,
    /// What a gate or a channel holds of its node's floating credit.
    pub borrowed_bytes: u64,
    /// `None` until there are two snapshots.
    pub rates: Option<Rates>,
    /// Bytes a second, the newest last.
    pub history: VecDeque<f32>,
}

#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub records: f64,
    pub bytes: f64,
    pub waiting_share: f64,
}

impl Flow {
    fn sum(members: &[Member], waited: Duration) -> Self {
        let sum = |field: fn(&Self) -> u64| {
            let values = members.iter().map(|member| field(&member.flow));
            values.fold(0, u64::saturating_add)
        };
        Self {
            records: sum(|flow| flow.records),
            bytes: sum(|flow| flow.bytes),
            borrowed_bytes: sum(|flow| flow.borrowed_bytes),
            queued_bytes: sum(|flow| flow.queued_bytes),
            credit_bytes: members
                .iter()
                .filter_map(|member| member.flow.credit_bytes)
                .reduce(u64::saturating_add),
            waited,
            ..Self::default()
        }
    }

    fn follow(&mut self, before: Self, seconds: f64) {
        let waited = self.waited.saturating_sub(before.waited);
        let rates = Rates {
            records: self.records.saturating_sub(before.records) as f64 / seconds,
            bytes: self.bytes.saturating_sub(before.bytes) as f64 / seconds,
            waiting_share: (waited.as_secs_f64() / seconds).min(1.0),
        };
        self.rates = Some(rates);
        self.history = before.history;
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(rates.bytes as f32);
    }

    pub fn waiting_share(&self) -> f64 {
        self.rates.unwrap_or_default().waiting_share
    }
}

fn groups(node: &NodeMetrics) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    let with_tls = |via: String| if node.encrypted { via.replace("tcp", "tls") } else { via };
    let mut add = |key, members: Vec<Member>, waited, pool, checkpoint_wait| {
        groups.push(Group { key, flow: Flow::sum(&members, waited), pool, checkpoint_wait, members });
    };
    for gate in &node.gates {
        let members = gate.channels.iter().map(|channel| Member {
            partition: channel.partition.clone(),
            subpartition: channel.subpartition,
            peer: channel.address.clone(),
            transport: via(channel.transport, Compression::None).map(with_tls),
            state: channel.ended.then_some("ended").or(channel.reconnecting.then_some("redials")),
            kept_buffers: 0,
            subscribers: Vec::new(),
            flow: Flow {
                records: channel.records,
                bytes: channel.bytes,
                queued_bytes: channel.queued_bytes,
                borrowed_bytes: channel.borrowed_bytes,
                credit_bytes: (channel.transport == Some(Transport::Tcp)).then_some(channel.credit_bytes),
                ..Flow::default()
            },
        });
        add(
            GroupKey { is_gate: true, name: gate.name.clone(), id: gate.id },
            members.collect(),
            gate.idle,
            None,
            checkpoint_wait(gate),
        );
    }
    for partition in &node.partitions {
        let members = partition.subpartitions.iter().map(|sub| Member {
            partition: partition.name.clone(),
            subpartition: sub.index,
            peer: sub
                .peer
                .clone()
                .or(partition.shared.then(|| format!("subscribers: {}", sub.subscribers.len()))),
            transport: via(sub.transport, sub.compression).map(with_tls),
            state: None,
            kept_buffers: sub.kept_buffers,
            subscribers: by_lag(&sub.subscribers),
            flow: Flow {
                records: sub.records,
                bytes: sub.bytes,
                waited: sub.backpressured,
                queued_bytes: sub.queued_bytes,
                credit_bytes: (sub.transport == Some(Transport::Tcp)).then_some(sub.credit_bytes),
                ..Flow::default()
            },
        });
        let used_share = partition.pool_used_bytes as f64 / partition.pool_bytes.max(1) as f64;
        let pool = Pool { used_share, charged_bytes: partition.charged_bytes, finished: partition.finished };
        let key = GroupKey { is_gate: false, name: partition.name.clone(), id: partition.id };
        add(key, members.collect(), partition.backpressured, Some(pool), None);
    }
    groups
}

impl Watched {
    fn follow(&mut self, before: Self) {
        let seconds = (self.snapshot.taken - before.snapshot.taken).as_secs_f64();
        let earlier = before.groups.into_iter().map(|g| (g.key.clone(), g));
        let mut earlier: HashMap<_, _> = earlier.collect();
        for group in &mut self.groups {
            if let Some(before) = earlier.remove(&group.key) {
                group.flow.follow(before.flow, seconds);
                for (member, before) in group.members.iter_mut().zip(before.members) {
                    member.flow.follow(before.flow, seconds);
                }
            }
        }
    }

    /// Its name and its process, in about `width` columns.
    pub fn title(&self, width: usize) -> String {
        let (name, pid) = (&self.snapshot.name, self.snapshot.metrics.pid);
        let room = width.saturating_sub(pid.to_string().len() + 3).max(MIN_NAME_COLUMNS);
        match name.chars().count() > room {
            true => format!("{name:.0$}… ({pid})", room - 1),
            false => format!("{name} ({pid})"),
        }
    }
}

impl Model {
    pub fn update(&mut self, Report { address, outcome }: Report) {
        let before = self.nodes.remove(&address).and_then(Result::ok);
        let state = match outcome {
            FetchOutcome::Gone => return,
            FetchOutcome::Failed(cause) => Err(cause),
            FetchOutcome::Snapshot(snapshot) => {
                let pid = snapshot.metrics.pid;
                let mut watched = Watched { groups: groups(&snapshot.metrics), snapshot: *snapshot };
                if let Some(before) = before.filter(|before| before.snapshot.metrics.pid == pid) {
                    watched.follow(before);
                }
                Ok(watched)
            }
        };
        self.nodes.insert(address, state);
    }

    pub fn watched(&self) -> impl Iterator<Item = &Watched> {
        self.nodes.values().flatten()
    }
}
