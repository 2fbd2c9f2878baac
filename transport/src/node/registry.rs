//! The node's partitions by name, and the outcomes of those that are gone.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use sha2::{Digest as _, Sha256};

use super::stored::{StoreCommand, StoreEntry};
use crate::channel::{EndReason, Ending};
use crate::{Error, ErrorExt, PublishedPartition, Result, limits, lock};

/// Stands for a name whose partition is gone. Thousands of small strings that outlive all around
/// them would keep the allocator from reusing or returning the memory in between. The files of a
/// stored partition are named by it too, so it must never change.
pub(crate) type NameDigest = [u8; 16];

pub(crate) fn digest(name: &str) -> NameDigest {
    *Sha256::digest(name).first_chunk().expect("SHA-256 has 32 bytes")
}

#[derive(Default)]
struct RegistryState {
    live: HashMap<String, Arc<PublishedPartition>>,
    stored: BTreeMap<String, Arc<StoreEntry>>,
    /// The stored partitions that have a writer or a consumer.
    busy: BTreeSet<String>,
    /// The id of the partition that had the name last, and its reason if it failed.
    outcomes: HashMap<NameDigest, (u64, Option<Box<str>>)>,
    /// Oldest first.
    ended: VecDeque<(NameDigest, u64)>,
    /// Partitions that may have a writer or a consumer, named or not.
    all: Vec<Weak<PublishedPartition>>,
    /// A partition that was live when the node stopped.
    cut_off: Option<String>,
}

impl RegistryState {
    fn any_live(&self) -> Option<String> {
        let live = self.live.iter().filter(|(_, partition)| !partition.is_spent());
        live.map(|(name, _)| name).chain(&self.busy).next().cloned()
    }

    /// Keeps the outcome of partition `id` for those who ask for its name later.
    fn remember(&mut self, name: NameDigest, id: u64, failure: Option<Box<str>>) {
        if self.ended.len() == limits::REMEMBERED_PARTITIONS
            && let Some((name, id)) = self.ended.pop_front()
            && self.outcomes.get(&name).is_some_and(|(ended, _)| *ended == id)
        {
            self.outcomes.remove(&name);
        }
        self.outcomes.insert(name, (id, failure));
        self.ended.push_back((name, id));
    }

    fn check_free(&self, name: &str) -> Result<()> {
        if self.live.contains_key(name) || self.stored.contains_key(name) {
            return Err(Error::invalid(format!("partition \"{name}\" is already open on this node")));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    state: Mutex<RegistryState>,
    retired: Condvar,
    /// Set when the node stops.
    pub(super) node_ending: Arc<Ending>,
}

/// What is known under a name.
pub(crate) enum Lookup {
    Live(Arc<PublishedPartition>),
    Stored(Arc<StoreEntry>),
    /// Its last partition ended, and its consumers have left.
    Consumed,
    /// Its last partition failed, for this reason.
    Failed(String),
    Unknown,
}

impl Registry {
    pub(crate) fn insert(&self, partition: &Arc<PublishedPartition>) -> Result<()> {
        let mut state = lock(&self.state);
        self.check_running()?;
        state.check_free(&partition.name)?;
        state.live.insert(partition.name.clone(), partition.clone());
        if state.all.len() == state.all.capacity() {
            state.all.retain(|partition| partition.strong_count() > 0);
        }
        state.all.push(Arc::downgrade(partition));
        Ok(())
    }

    /// Checks, before any file is touched, that a stored partition could take `name` now.
    pub(crate) fn check_free(&self, name: &str) -> Result<()> {
        self.check_running().and_then(|()| lock(&self.state).check_free(name))
    }

    pub(crate) fn insert_stored(&self, entry: &Arc<StoreEntry>) -> Result<()> {
        let mut state = lock(&self.state);
        self.check_running()?;
        state.check_free(&entry.name)?;
        state.outcomes.remove(&digest(&entry.name));
        state.stored.insert(entry.name.clone(), entry.clone());
        Ok(())
    }

    /// Gives `reason` to those who ask for a stored partition that cannot be served, unless its name is taken.
    pub(crate) fn refuse(&self, name: NameDigest, id: u64, reason: &str) {
        let mut state = lock(&self.state);
        if !state.live.keys().chain(state.stored.keys()).any(|taken| digest(taken) == name) {
            state.remember(name, id, Some(reason.into()));
        }
    }

    /// Says whether a stored partition has a writer or a consumer, which a graceful shutdown waits for.
    pub(crate) fn set_busy(&self, entry: &Arc<StoreEntry>, is_busy: bool) {
        let mut state = lock(&self.state);
        match state.stored.get(&entry.name) {
            Some(own) if Arc::ptr_eq(own, entry) && is_busy => _ = state.busy.insert(entry.name.clone()),
            Some(own) if Arc::ptr_eq(own, entry) => _ = state.busy.remove(&entry.name),
            _ => {}
        }
        self.retired.notify_all();
    }

    /// Frees a stored partition's name, if it still has it. Consumers that ask for it wait again.
    pub(crate) fn remove_stored(&self, entry: &Arc<StoreEntry>) {
        self.set_busy(entry, false);
        lock(&self.state).stored.retain(|_, own| !Arc::ptr_eq(own, entry));
    }

    /// By name.
    pub(crate) fn all_stored(&self) -> Vec<Arc<StoreEntry>> {
        lock(&self.state).stored.values().cloned().collect()
    }

    pub(crate) fn find(&self, name: &str) -> Lookup {
        let state = lock(&self.state);
        if let Some(partition) = state.live.get(name) {
            return Lookup::Live(partition.clone());
        }
        if let Some(entry) = state.stored.get(name) {
            return Lookup::Stored(entry.clone());
        }
        match state.outcomes.get(&digest(name)) {
            Some((_, Some(reason))) => Lookup::Failed(reason.to_string()),
            Some((_, None)) => Lookup::Consumed,
            None => Lookup::Unknown,
        }
    }

    /// Frees `partition`'s name, if it still has it.
    pub(crate) fn retire(&self, partition: &PublishedPartition) {
        let mut state = lock(&self.state);
        if state.live.get(&partition.name).is_none_or(|live| live.id != partition.id) {
            return;
        }
        state.live.remove(&partition.name);
        match partition.failure_reason() {
            // A subscriber that comes too late waits for the next partition of that name.
            None if partition.writer.is_shared() => _ = state.outcomes.remove(&digest(&partition.name)),
            failure => state.remember(digest(&partition.name), partition.id, failure.map(Into::into)),
        }
        self.retired.notify_all();
    }

    /// Makes [`Registry::wait_until_empty`] look again.
    pub(crate) fn wake_waiters(&self) {
        let _state = lock(&self.state);
        self.retired.notify_all();
    }

    /// Waits for every partition to retire. Returns the name of one that did not.
    pub(crate) fn wait_until_empty(&self, timeout: Duration) -> Option<String> {
        let waited =
            self.retired.wait_timeout_while(lock(&self.state), timeout, |state| state.any_live().is_some());
        let (state, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        state.any_live().or_else(|| state.cut_off.clone())
    }

    /// Fails every writer, and refuses new partitions.
    pub(crate) fn stop(&self, error: &Error) {
        let mut state = lock(&self.state);
        self.node_ending.set(EndReason::Broken(error.clone()));
        state.cut_off = state.any_live().or(state.cut_off.take());
        state.outcomes.clear();
        let (_live, all) = (std::mem::take(&mut state.live), std::mem::take(&mut state.all));
        let stored = std::mem::take(&mut state.stored);
        state.busy.clear();
        // Wakers and callbacks are the user's code, which must not run under the lock.
        drop(state);
        all.iter().filter_map(Weak::upgrade).for_each(|partition| partition.wake_writer());
        stored.values().for_each(|entry| _ = entry.post(StoreCommand::Stop));
        self.retired.notify_all();
    }

    /// Fails once the node has stopped.
    pub(crate) fn check_running(&self) -> Result<()> {
        self.node_ending.check()
    }
}
