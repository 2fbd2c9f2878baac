//! The requests that wait for their partitions to appear.

use std::collections::BTreeMap;

use super::connections::ConnectionId;
use crate::channel::ChannelId;
use crate::limits;
use crate::proto::message::{OpenRequest, Refusal};

type Requests = BTreeMap<(ConnectionId, ChannelId), OpenRequest>;

#[derive(Default)]
pub(super) struct Parking {
    by_partition: BTreeMap<String, Requests>,
    count: usize,
}

impl Parking {
    pub(super) fn add(
        &mut self,
        name: &str,
        asker: (ConnectionId, ChannelId),
        request: OpenRequest,
    ) -> Result<(), Refusal> {
        let most = limits::PARKED_REQUESTS;
        if self.count >= most {
            return Err(Refusal::Limit(format!("at most {most} requests may wait for their partitions")));
        }
        self.by_partition.entry(name.into()).or_default().insert(asker, request);
        self.count += 1;
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &str, asker: (ConnectionId, ChannelId)) {
        let Some(requests) = self.by_partition.get_mut(name) else { return };
        self.count -= usize::from(requests.remove(&asker).is_some());
        if requests.is_empty() {
            self.by_partition.remove(name);
        }
    }

    /// Removes all that wait for `name`.
    pub(super) fn take(&mut self, name: &str) -> Requests {
        let requests = self.by_partition.remove(name).unwrap_or_default();
        self.count -= requests.len();
        requests
    }
}
