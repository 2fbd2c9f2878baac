//! The stores that one node runs.

use std::path::Path;
use std::sync::{Arc, Mutex};

use super::files::DiskFiles;
use super::log::Log;
use super::pump::{Pump, WriterSide};
use super::thread::RunningStore;
use crate::proto::control::Input;
use crate::{NodeState, Result, lock};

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
        let store =
            RunningStore::start(Pump::new(&self.node, log, writer, Box::new(move |input| post(input)))?)?;
        stores.retain(|store| !store.has_stopped());
        stores.push(store.clone());
        Ok(store)
    }

    /// Serves every log in `folder`, in the order of their names, or none.
    pub(crate) fn serve(&self, folder: &Path) -> Result<Vec<Arc<RunningStore>>> {
        let open = |(files, segments)| Log::open(Box::new(files), segments, true);
        let mut logs = DiskFiles::open_all(folder)?.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        logs.sort_by(|one, other| one.header.name.cmp(&other.header.name));
        let mut started = Vec::new();
        match logs.into_iter().try_for_each(|log| self.start(log, None).map(|store| started.push(store))) {
            Ok(()) => Ok(started),
            Err(error) => {
                started.iter().for_each(|store| _ = store.close(false));
                Err(error)
            }
        }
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
