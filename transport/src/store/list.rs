//! The stores that one node runs.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use super::append::AppendPoint;
use super::disk::DiskFiles;
use super::log::Log;
use super::opening::open_log;
use super::pump::{Pump, WriterSide};
use super::thread::RunningStore;
use crate::proto::control::Input;
use crate::{Error, ErrorExt, ErrorKind, NodeState, Result, limits, lock};

pub(crate) struct StoreList {
    node: Arc<NodeState>,
    /// Carries an input to the node's state machine.
    post: Arc<dyn Fn(Input) + Send + Sync>,
    stores: Mutex<Vec<Arc<RunningStore>>>,
}

impl StoreList {
    pub(crate) fn new(node: Arc<NodeState>, post: impl Fn(Input) + Send + Sync + 'static) -> Self {
        Self { node, post: Arc::new(post), stores: Mutex::default() }
    }

    /// Offers `log` to consumers, and fills it from `writer` if there is one.
    pub(crate) fn start(&self, log: Log, writer: Option<WriterSide>) -> Result<Arc<RunningStore>> {
        let post = self.post.clone();
        // Under the lock, so that a shutdown either refuses the store or waits for it.
        let mut stores = lock(&self.stores);
        let starts = if writer.is_some() { AppendPoint::all(&log) } else { Box::default() };
        let partition = writer.as_ref().map_or_else(Weak::new, |writer| Arc::downgrade(&writer.partition));
        let pump = Pump::new(&self.node, log, writer, Box::new(move |input| post(input)))?;
        let _ = pump.entry().partition.set(partition);
        let store = RunningStore::start(pump, starts)?;
        stores.retain(|store| !store.has_stopped());
        stores.push(store.clone());
        Ok(store)
    }

    /// Serves each log in `folder` that can be served, and gives the cause for each other. There is at
    /// least one outcome, and those that are served are in the order of their names.
    pub(crate) fn serve(&self, folder: &Path) -> Result<Vec<Result<Arc<RunningStore>>>> {
        let open = |(files, segments)| open_log(Box::new(files), segments, true);
        let found = DiskFiles::open_all(folder)?.into_iter();
        let mut logs = Vec::from_iter(found.map(|(digest, found)| (digest, found.and_then(open))));
        if logs.is_empty() {
            let message = format!("cannot serve {}: no partition is stored there", folder.display());
            return Err(Error::new(ErrorKind::PartitionNotFound, message));
        }
        logs.sort_by_cached_key(|(_, log)| log.as_ref().ok().map(|log| log.header.name.clone()));
        let (digests, outcomes): (Vec<_>, Vec<_>) =
            logs.into_iter().map(|(digest, log)| (digest, log.and_then(|log| self.start(log, None)))).unzip();
        // If nothing is served the caller gets an error, and consumers may wait for its next attempt.
        let serves_any = outcomes.iter().any(Result::is_ok);
        for (digest, outcome) in digests.into_iter().zip(&outcomes).filter(|_| serves_any) {
            match outcome {
                Ok(store) => (self.post)(Input::Published(store.entry().name.clone())),
                Err(error) => self.node.registry.refuse(
                    digest,
                    self.node.new_id(),
                    limits::cut_reason(&error.to_string()),
                ),
            }
        }
        Ok(outcomes)
    }

    pub(crate) fn find(&self, name: &str) -> Option<Arc<RunningStore>> {
        lock(&self.stores).iter().find(|store| store.entry().name == name && !store.has_stopped()).cloned()
    }

    /// Waits for every store, once the node has stopped.
    pub(crate) fn join(&self) {
        let stores = std::mem::take(&mut *lock(&self.stores));
        stores.iter().for_each(|store| store.join());
    }
}
