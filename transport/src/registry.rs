//! The node's partitions by name, and the outcomes of those that are gone.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use crate::message::Refusal;
use crate::{Error, Export, Result, limits, lock};

pub(crate) enum Entry {
    Live(Arc<Export>),
    /// The id of the partition that had the name, and what late consumers are told.
    Ended(u64, Refusal),
}

#[derive(Default)]
struct State {
    entries: HashMap<String, Entry>,
    ended: VecDeque<(String, u64)>,
    /// Partitions that may have a writer or a consumer, named or not.
    all: Vec<Weak<Export>>,
    stopped: Option<Error>,
    /// A partition that was live when the node stopped.
    cut_off: Option<String>,
}

impl State {
    fn live(&self) -> Option<String> {
        self.entries.iter().find(|(_, entry)| matches!(entry, Entry::Live(_))).map(|(name, _)| name.clone())
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    state: Mutex<State>,
    retired: Condvar,
}

impl Registry {
    pub(crate) fn insert(&self, export: &Arc<Export>) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.stopped {
            return Err(error.clone());
        }
        if let Some(Entry::Live(_)) = state.entries.get(&export.name) {
            return Err(Error::invalid(format!(
                "partition \"{}\" is already open on this node",
                export.name
            )));
        }
        state.entries.insert(export.name.clone(), Entry::Live(export.clone()));
        if state.all.len() == state.all.capacity() {
            state.all.retain(|export| export.strong_count() > 0);
        }
        state.all.push(Arc::downgrade(export));
        Ok(())
    }

    /// `None` if the name is unknown.
    pub(crate) fn find(&self, name: &str) -> Option<Result<Arc<Export>, Refusal>> {
        lock(&self.state).entries.get(name).map(|entry| match entry {
            Entry::Live(export) => Ok(export.clone()),
            Entry::Ended(_, refusal) => Err(refusal.clone()),
        })
    }

    /// Frees `export`'s name, if it still has it.
    pub(crate) fn retire(&self, export: &Export) {
        let mut state = lock(&self.state);
        let Some(entry) = state.entries.get_mut(&export.name) else { return };
        if !matches!(entry, Entry::Live(live) if live.id == export.id) {
            return;
        }
        let refusal =
            export.failure.get().map_or(Refusal::Consumed, |reason| Refusal::Failed(reason.clone()));
        *entry = Entry::Ended(export.id, refusal);
        state.ended.push_back((export.name.clone(), export.id));
        if state.ended.len() > limits::REMEMBERED_PARTITIONS
            && let Some((name, id)) = state.ended.pop_front()
            && matches!(state.entries.get(&name), Some(Entry::Ended(ended, _)) if *ended == id)
        {
            state.entries.remove(&name);
        }
        self.retired.notify_all();
    }

    /// Waits for every partition to retire. Returns the name of one that did not.
    pub(crate) fn wait_until_empty(&self, timeout: Duration) -> Option<String> {
        let waited =
            self.retired.wait_timeout_while(lock(&self.state), timeout, |state| state.live().is_some());
        let (state, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        state.live().or_else(|| state.cut_off.clone())
    }

    /// Fails every writer, and refuses new partitions.
    pub(crate) fn stop(&self, error: &Error) {
        let mut state = lock(&self.state);
        state.stopped.get_or_insert_with(|| error.clone());
        state.cut_off = state.live().or(state.cut_off.take());
        let (_entries, all) = (std::mem::take(&mut state.entries), std::mem::take(&mut state.all));
        // Wakers and callbacks are the user's code, which must not run under the lock.
        drop(state);
        all.iter().filter_map(Weak::upgrade).for_each(|export| export.stop(error));
        self.retired.notify_all();
    }

    pub(crate) fn stopped(&self) -> Option<Error> {
        lock(&self.state).stopped.clone()
    }
}
