//! The node's partitions by name, and the outcomes of those that are gone.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use sha2::{Digest as _, Sha256};

use crate::proto::message::Refusal;
use crate::{Error, ErrorExt, PublishedPartition, Result, limits, lock};

/// Stands for a name whose partition is gone. Thousands of small strings that outlive all around
/// them would keep the allocator from reusing or returning the memory in between.
type Digest = [u8; 16];

fn digest(name: &str) -> Digest {
    *Sha256::digest(name).first_chunk().expect("SHA-256 has 32 bytes")
}

#[derive(Default)]
struct RegistryState {
    live: HashMap<String, Arc<PublishedPartition>>,
    /// The id of the partition that had the name last, and its reason if it failed.
    outcomes: HashMap<Digest, (u64, Option<Box<str>>)>,
    /// Oldest first.
    ended: VecDeque<(Digest, u64)>,
    /// Partitions that may have a writer or a consumer, named or not.
    all: Vec<Weak<PublishedPartition>>,
    stopped: Option<Error>,
    /// A partition that was live when the node stopped.
    cut_off: Option<String>,
}

impl RegistryState {
    fn any_live(&self) -> Option<String> {
        self.live.keys().next().cloned()
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    state: Mutex<RegistryState>,
    retired: Condvar,
}

impl Registry {
    pub(crate) fn insert(&self, published: &Arc<PublishedPartition>) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.stopped {
            return Err(error.clone());
        }
        if state.live.contains_key(&published.name) {
            return Err(Error::invalid(format!(
                "partition \"{}\" is already open on this node",
                published.name
            )));
        }
        state.live.insert(published.name.clone(), published.clone());
        if state.all.len() == state.all.capacity() {
            state.all.retain(|published| published.strong_count() > 0);
        }
        state.all.push(Arc::downgrade(published));
        Ok(())
    }

    /// `None` if the name is unknown.
    pub(crate) fn find(&self, name: &str) -> Option<Result<Arc<PublishedPartition>, Refusal>> {
        let state = lock(&self.state);
        state.live.get(name).cloned().map(Ok).or_else(|| {
            let (_, failure) = state.outcomes.get(&digest(name))?;
            Some(Err(failure.as_deref().map_or(Refusal::Consumed, |reason| Refusal::Failed(reason.into()))))
        })
    }

    /// Frees `published`'s name, if it still has it.
    pub(crate) fn retire(&self, published: &PublishedPartition) {
        let mut state = lock(&self.state);
        if state.live.get(&published.name).is_none_or(|live| live.id != published.id) {
            return;
        }
        state.live.remove(&published.name);
        if state.ended.len() == limits::REMEMBERED_PARTITIONS
            && let Some((name, id)) = state.ended.pop_front()
            && state.outcomes.get(&name).is_some_and(|(ended, _)| *ended == id)
        {
            state.outcomes.remove(&name);
        }
        let name = digest(&published.name);
        state
            .outcomes
            .insert(name, (published.id, published.failure.get().map(|reason| reason.as_str().into())));
        state.ended.push_back((name, published.id));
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
        state.stopped.get_or_insert_with(|| error.clone());
        state.cut_off = state.any_live().or(state.cut_off.take());
        state.outcomes.clear();
        let (_live, all) = (std::mem::take(&mut state.live), std::mem::take(&mut state.all));
        // Wakers and callbacks are the user's code, which must not run under the lock.
        drop(state);
        all.iter().filter_map(Weak::upgrade).for_each(|published| published.stop(error));
        self.retired.notify_all();
    }

    pub(crate) fn stopped(&self) -> Option<Error> {
        lock(&self.state).stopped.clone()
    }
}
