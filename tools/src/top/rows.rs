//! Flattens the model into the lines of the table.

use std::collections::HashSet;

use tidegate::{StoredMetrics, SubscriberMetrics};

use super::model::{Group, GroupKey, Member, Model, Watched};

/// A folded partition or gate shows this many of its channels.
const FOLDED_MEMBERS: usize = 6;

#[derive(Clone, Copy, Default)]
pub enum Order {
    #[default]
    Pressure,
    Rate,
    Index,
}

impl Order {
    pub fn next(self) -> Self {
        match self {
            Self::Pressure => Self::Rate,
            Self::Rate => Self::Index,
            Self::Index => Self::Pressure,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pressure => "pressure",
            Self::Rate => "rate",
            Self::Index => "index",
        }
    }

    /// The sort key, greatest first. It is coarse, so that lines do not swap with every snapshot.
    fn rank(self, member: &Member) -> (u64, u64) {
        let flow = &member.flow;
        match self {
            Self::Pressure => {
                ((flow.waiting_share() * 20.0) as u64, (flow.queued_bytes >> 16).max(1).ilog2().into())
            }
            Self::Rate => (flow.rates.unwrap_or_default().bytes as u64, 0),
            Self::Index => (0, 0),
        }
    }
}

/// A partition or gate, by the address of its node.
pub type GroupId = (String, GroupKey);

pub enum Row<'a> {
    Node(&'a Watched),
    Failed(&'a str),
    Stored(&'a StoredMetrics),
    Group(&'a Group),
    /// What a gate's checkpoint waits for.
    Checkpoint(&'a Group, &'a str),
    Member(&'a Group, &'a Member),
    Subscriber(&'a Group, &'a SubscriberMetrics),
    Hidden(&'a Group, usize),
}

impl<'a> Row<'a> {
    pub fn group(&self) -> Option<&'a Group> {
        match *self {
            Self::Group(group)
            | Self::Checkpoint(group, _)
            | Self::Member(group, _)
            | Self::Subscriber(group, _)
            | Self::Hidden(group, _) => Some(group),
            Self::Node(_) | Self::Failed(_) | Self::Stored(_) => None,
        }
    }
}

/// Each row with the address of its node.
pub fn all<'a>(model: &'a Model, order: Order, unfolded: &HashSet<GroupId>) -> Vec<(&'a str, Row<'a>)> {
    let mut nodes: Vec<_> = model.nodes.iter().collect();
    nodes.sort_by_key(|(_, state)| state.as_ref().ok().map(|node| node.snapshot.metrics.pid));
    let mut rows = Vec::new();
    for (address, state) in nodes {
        let mut push = |row| rows.push((address.as_str(), row));
        let node = match state {
            Ok(node) => node,
            Err(cause) => {
                push(Row::Failed(cause));
                continue;
            }
        };
        push(Row::Node(node));
        node.snapshot.metrics.stored.iter().for_each(|stored| push(Row::Stored(stored)));
        for group in &node.groups {
            push(Row::Group(group));
            group.checkpoint_wait.iter().for_each(|wait| push(Row::Checkpoint(group, wait)));
            let mut members: Vec<_> = group.members.iter().collect();
            members.sort_by_key(|member| std::cmp::Reverse(order.rank(member)));
            let hidden = members.len().saturating_sub(FOLDED_MEMBERS);
            let may_fold = !unfolded.contains(&(address.clone(), group.key.clone()));
            let folded = hidden > 1 && may_fold;
            if folded {
                members.truncate(FOLDED_MEMBERS);
            }
            for member in members {
                push(Row::Member(group, member));
                let is_shown = |&(rank, subscriber): &(usize, &SubscriberMetrics)| {
                    !may_fold
                        || rank < FOLDED_MEMBERS
                        || member.laggard().is_some_and(|it| std::ptr::eq(it, subscriber))
                };
                let shown = member.subscribers.iter().enumerate().filter(is_shown);
                let count = shown.map(|(_, subscriber)| push(Row::Subscriber(group, subscriber))).count();
                if count < member.subscribers.len() {
                    push(Row::Hidden(group, member.subscribers.len() - count));
                }
            }
            if folded {
                push(Row::Hidden(group, hidden));
            }
        }
    }
    rows
}
