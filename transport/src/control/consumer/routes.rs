//! Reaching a channel's producer: dialing its address, and waiting as long as the gate's retry_policy lasts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use crate::control::link::THIS_NODE;
use crate::control::{Control, Shared, Task, dial};
use crate::io::ConnectionId;
use crate::proto::message::ChannelId;
use crate::{Address, ChannelHandle, Error, ErrorExt, ErrorKind};

pub(super) enum Route {
    Linked(ConnectionId),
    Dialing { waiting: HashSet<ChannelId>, last_error: Option<Error>, _task: Task },
}

impl Control {
    pub(in crate::control) fn on_located(&mut self, channel: ChannelId) {
        let Some(request) = self.consumer.requests.get(&channel) else { return };
        let watch = self.spawn_owned(watch(self.shared(), request.handle.clone()));
        self.consumer.requests.entry(channel).and_modify(|request| request.watch = Some(watch));
        self.route(channel, None);
    }

    /// Sends a request on the link to its address, or lets it wait for one. `loss` ended its last.
    pub(in crate::control) fn route(&mut self, channel: ChannelId, loss: Option<&Error>) {
        let Some(request) = self.consumer.requests.get_mut(&channel) else { return };
        request.lost_links += usize::from(loss.is_some());
        let (handle, lost_links) = (request.handle.clone(), request.lost_links);
        let Some(address) = handle.address() else { return };
        match self.consumer.routes.get_mut(address) {
            _ if *address == Address::this_node() => self.ask(channel, THIS_NODE),
            Some(&mut Route::Linked(link)) => self.ask(channel, link),
            Some(Route::Dialing { waiting, .. }) => _ = waiting.insert(channel),
            None => {
                // A node that shakes hands and then hangs up counts as one that does not answer.
                let waits = std::iter::once(Duration::ZERO).chain(handle.gate.retry_policy.backoffs());
                let task = self.spawn_owned(redial(self.shared(), address.clone(), waits.skip(lost_links)));
                let waiting = [channel].into_iter().collect();
                self.consumer.routes.insert(
                    address.clone(),
                    Route::Dialing { waiting, last_error: loss.cloned(), _task: task },
                );
            }
        }
    }

    /// Why a request ran out of time.
    fn overdue(&self, handle: &ChannelHandle) -> Error {
        let (partition, timeout) = (&handle.partition, handle.gate.retry_policy.timeout);
        let address = handle.address().cloned().unwrap_or_else(Address::this_node);
        if let Some(Route::Dialing { last_error, .. }) = self.consumer.routes.get(&address) {
            let cause =
                last_error.as_ref().map_or_else(|| format!("{address} does not answer"), Error::to_string);
            return Error::new(
                ErrorKind::Unreachable,
                format!("{cause}; gave up after {timeout:?}: is the producer running?"),
            );
        }
        let message = format!(
            "partition \"{partition}\" was not registered at {address} within {timeout:?}; check its name"
        );
        Error::new(ErrorKind::PartitionNotFound, message)
    }
}

/// Runs while a request is not open: asks the host application between waits, and keeps the deadline.
async fn watch(control: Shared, handle: Arc<ChannelHandle>) {
    let (retry_policy, start) = (&handle.gate.retry_policy, Instant::now());
    let left = || retry_policy.timeout.saturating_sub(start.elapsed());
    let mut backoffs = retry_policy.backoffs();
    let error = loop {
        let backoff = backoffs.next().filter(|_| retry_policy.check.is_some());
        tokio::time::sleep(backoff.map_or(left(), |backoff| backoff.min(left()))).await;
        match catch_unwind(AssertUnwindSafe(|| {
            retry_policy.check.as_ref().map_or(Ok(()), |check| check(&handle))
        })) {
            Ok(Ok(())) if left().is_zero() => break control.borrow().overdue(&handle),
            Ok(Ok(())) => {}
            Ok(Err(reason)) => break Error::producer_failed(&handle.partition, &reason),
            Err(_) => break Error::panicked("the producer_state callback"),
        }
    };
    control.borrow_mut().fail_request(handle.id, &error);
}

/// Dials until the address is linked or refuses for good. It is dropped with its last request.
async fn redial(control: Shared, address: Address, mut waits: impl Iterator<Item = Duration>) {
    let outcome = loop {
        if let Some(wait) = waits.next().filter(|wait| !wait.is_zero()) {
            tokio::time::sleep(wait).await;
        }
        match dial::connect(&control, &address).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                if let Some(Route::Dialing { last_error, .. }) =
                    control.borrow_mut().consumer.routes.get_mut(&address)
                {
                    *last_error = Some(error);
                }
            }
            outcome => break outcome,
        }
    };
    let mut control = control.borrow_mut();
    let Some(Route::Dialing { waiting, .. }) = control.consumer.routes.remove(&address) else { return };
    let mut waiting = Vec::from_iter(waiting);
    waiting.sort_unstable();
    match outcome {
        Ok(link) => {
            control.consumer.routes.insert(address, Route::Linked(link));
            waiting.into_iter().for_each(|channel| control.ask(channel, link));
        }
        Err(error) => waiting.into_iter().for_each(|channel| control.fail_request(channel, &error)),
    }
}
