//! A partition's subscribers, as its node sees them: where each starts, and who is there. Those of a stored
//! partition are its live consumers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{DATA, Gauge, History, JoinError, JoinTerms, LogPoint, ReadLease, Signal};

use crate::channel::{ExactPosition, Fallback, JoinRequest, Joined, PositionKind};
use crate::error::corrupt_ring;
use crate::record::{self, tag};
use crate::{Error, ErrorExt, ErrorKind, NodeState, Peer, PublishedPartition, Result, SubpartitionStatus};
use crate::{WhenBehind, limits, lock};

/// What a subscriber takes of the budget for its words and its node's account of it.
const ACCOUNT_BYTES: usize = 1024;

/// One subscriber, for the metrics.
#[allow(missing_docs)]
pub struct SubscriberStatus {
    pub subpartition: usize,
    pub peer: Arc<Peer>,
    pub when_behind: WhenBehind,
    pub gauge: Gauge,
    pub channel: Arc<SubpartitionStatus>,
}

/// Keeps a subscriber listed, and its partition's name taken.
pub(crate) struct Subscription {
    node: Arc<NodeState>,
    partition: Arc<PublishedPartition>,
    id: u64,
    pub(crate) status: Arc<SubscriberStatus>,
    pub(crate) start: ExactPosition,
    pub(crate) joined: Joined,
}

impl Subscription {
    pub(crate) fn charge_bytes(partition: &PublishedPartition, yields: bool) -> usize {
        ACCOUNT_BYTES + if yields { partition.writer.buffer_bytes() } else { 0 }
    }

    /// Adds `peer` to a subpartition that `partition` has. One that `was_lapped` is running, so no limit refuses it.
    pub(crate) fn open(
        node: &Arc<NodeState>,
        partition: &Arc<PublishedPartition>,
        subpartition: usize,
        peer: &Arc<Peer>,
        signal: Signal,
        (goal, JoinRequest { when_behind, fallback }): (PositionKind, JoinRequest),
        was_lapped: bool,
    ) -> Result<(Self, ReadLease)> {
        let yields = when_behind != WhenBehind::Wait;
        let bytes = Self::charge_bytes(partition, yields);
        // Half of the places are for those that come back before they have given up their old ones.
        if !was_lapped && lock(&partition.subscribers).len() >= partition.writer.subscriber_places() / 2 {
            return Err(explain(JoinError::Full));
        }
        let charge = match node.reserve_for_partition(bytes, "a subscriber") {
            // The pool has kept its earlier payment, and has the buffer back that this was for.
            Err(_) if was_lapped => node.lender.loan(),
            charge => charge?,
        };
        let terms = JoinTerms { signal, yields, charge };
        let log = ExactPosition::log_of(partition.log, subpartition);
        let seek = |history: &mut History<'_>| {
            seek(history, log, goal, fallback)
                .map(|()| (position(log, history.point()), joined(history.point())))
        };
        let (lease, (start, joined)) =
            partition.writer.subscribe(subpartition, terms, seek).map_err(explain)?;

        let (id, peer, gauge) = (node.new_id(), peer.clone(), lease.gauge());
        let status =
            Arc::new(SubscriberStatus { subpartition, peer, when_behind, gauge, channel: Arc::default() });
        partition.users.fetch_add(1, Relaxed);
        lock(&partition.subscribers).insert(id, status.clone());
        Ok((Self { node: node.clone(), partition: partition.clone(), id, status, start, joined }, lease))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        lock(&self.partition.subscribers).remove(&self.id);
        self.node.end(&self.partition);
        self.partition.wake_writer();
    }
}

/// Where a subscriber would start at the latest record. `None` if the ring is corrupt.
pub(crate) fn latest(partition: &PublishedPartition, subpartition: usize) -> Option<ExactPosition> {
    let find = |history: &mut History<'_>| to_latest(history).ok().map(|()| position(0, history.point()));
    partition.writer.with_history(subpartition, find).ok()?
}

fn explain(error: JoinError<Error>) -> Error {
    match error {
        JoinError::Refused(error) => error,
        JoinError::Full => Error::new(
            ErrorKind::Limit,
            format!("a shared partition has at most {} subscribers at once", limits::SUBSCRIBERS),
        ),
        JoinError::NoMemory(errno) => Error::os("commit memory for a subscriber", &io::Error::from(errno)),
        JoinError::Corrupt(fault) => corrupt_ring(fault),
    }
}

fn position(log: u64, point: &LogPoint) -> ExactPosition {
    let counted = (0..).zip(&point.events).filter(|(tag, _)| tag::is_applications(*tag));
    ExactPosition { log, records: point.records, events: counted.map(|(_, events)| events.count).sum() }
}

fn joined(point: &LogPoint) -> Joined {
    let last = |tag: u8| Some(point.events[usize::from(tag)]).filter(|events| events.count > 0);
    let slot_of = |tag| last(tag).map(|events| events.last_slot);
    Joined {
        in_record: point.remaining > 0,
        watermark: last(tag::WATERMARK).map(|events| events.last_value.cast_signed()),
        is_idle: slot_of(tag::IDLE).map(|slot| Some(slot) > slot_of(tag::ACTIVE)),
        checkpoint: [tag::BARRIER, tag::CANCEL].into_iter().filter_map(last).map(|it| it.last_value).max(),
        has_data_ended: last(tag::END_OF_DATA).is_some(),
    }
}

/// Walks to where a subscriber starts.
fn seek(history: &mut History<'_>, log: u64, goal: PositionKind, fallback: Fallback) -> Result<()> {
    let oldest = history.clone();
    let no_such_position = |cause: &str| Err(goal.refused(cause));
    let is_found = match (goal, goal.position().records()) {
        _ if fallback == Fallback::Always => return to_latest(history),
        (PositionKind::Latest, _) => return to_latest(history),
        (PositionKind::Oldest, _) => {
            while history.point().remaining > 0 && next(history)?.is_some() {
                history.pass();
            }
            true
        }
        (PositionKind::AfterBarrier(id), _) => past_barrier(history, id)?,
        (PositionKind::Exact(exact), _) if exact.log != log => {
            return no_such_position(
                "it belongs to another partition or subpartition, or an earlier one of this name",
            );
        }
        (PositionKind::Exact(exact), _) => to_counts(history, exact.records, Some(exact.events))?,
        (_, Some(records)) => {
            // A point does not say which of the dropped events came after the last dropped record.
            let first = position(log, history.point());
            (first.records < records || first.events == 0) && to_counts(history, records, None)?
        }
        (_, None) => return no_such_position("only a stored partition has such positions"),
    };
    if is_found {
        return Ok(());
    }
    let first = position(log, oldest.point()).records + u64::from(oldest.point().remaining > 0);
    *history = oldest;
    to_latest(history)?;
    let last = history.point().records;
    if fallback == Fallback::IfGone && goal.position().records().is_some_and(|records| records <= last) {
        return Ok(());
    }
    let kept = last.saturating_sub(first);
    no_such_position(&format!(
        "the shared partition holds only the last {kept} of its {last} records, and their events"
    ))
}

/// What follows, unless that is the channel's last event, which every subscriber must read.
fn next<'a>(history: &History<'a>) -> Result<Option<(tidegate_shm::Chunk, &'a [u8])>> {
    Ok(history.peek().map_err(corrupt_ring)?.filter(|(chunk, _)| !tag::is_last(chunk.tag)))
}

/// To the end, or to the start of a record that is being written in parts.
fn to_latest(history: &mut History<'_>) -> Result<()> {
    let mut first_part = None;
    while let Some((chunk, _)) = next(history)? {
        if chunk.tag == DATA && chunk.value > 0 && history.point().remaining == 0 {
            first_part = Some(history.clone());
        }
        history.pass();
    }
    if let Some(first_part) = first_part.filter(|_| history.point().remaining > 0) {
        *history = first_part;
    }
    Ok(())
}

fn past_barrier(history: &mut History<'_>, id: u64) -> Result<bool> {
    while let Some((chunk, body)) = next(history)? {
        history.pass();
        if chunk.tag == tag::BARRIER && record::barrier_id(body) == Some(id) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// To the first point that has `records` before it, and `events` if that is given.
fn to_counts(history: &mut History<'_>, records: u64, events: Option<u64>) -> Result<bool> {
    loop {
        let at = position(0, history.point());
        let Some(missing) = records.checked_sub(at.records) else { return Ok(false) };
        if missing == 0 && history.point().remaining == 0 && events.is_none_or(|events| events == at.events) {
            return Ok(true);
        }
        match next(history)? {
            Some((chunk, _)) if u64::from(chunk.records) <= missing => history.pass(),
            Some((_, bytes)) if missing > 0 => {
                let skip = |rest, _| record::split(rest, history.alignment()).map(|record| record.rest);
                let rest = (0..missing)
                    .try_fold(bytes, skip)
                    .ok_or_else(|| corrupt_ring("a record overruns its buffer"))?;
                history.pass_records(bytes.len() - rest.len(), missing as u32);
            }
            _ => return Ok(false),
        }
    }
}
