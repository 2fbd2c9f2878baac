//! Reaching addresses: which channels wait for each, and when to try again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::connections::{Action, ConnectionId, Connections, DialId, Route};
use crate::channel::{ChannelHandle, ChannelId, GateShared};
use crate::{Address, Error, ErrorKind, Result};

/// The efforts to reach one address. They last as long as any channel waits.
struct Dial {
    address: Address,
    waiting: BTreeSet<ChannelId>,
    /// The first channel's gate, whose backoff applies.
    gate: Arc<GateShared>,
    failures: u32,
    last_error: Option<Error>,
    /// `None` while an attempt runs.
    retry_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Dialer {
    /// Where each address led when it was last dialed.
    routes: HashMap<Address, Route>,
    dials: BTreeMap<DialId, Dial>,
    by_address: HashMap<Address, DialId>,
    retries: BTreeSet<(Instant, DialId)>,
    next_id: DialId,
    jitter: fastrand::Rng,
}

impl Dialer {
    pub(super) fn new(seed: u64) -> Self {
        Self { jitter: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    pub(super) fn route(&self, address: &Address) -> Option<&Route> {
        self.routes.get(address)
    }

    pub(super) fn forget_routes(&mut self, connection: ConnectionId) {
        self.routes.retain(|_, route| !route.contains(&connection));
    }

    /// Makes `channel` wait for a connection to `address`. If one went down before it answered,
    /// `lost` has the number of failed attempts, that one included, and its error.
    pub(super) fn wait_for(
        &mut self,
        out: &mut Connections,
        now: Instant,
        channel: &ChannelHandle,
        address: &Address,
        lost: Option<(u32, &Error)>,
    ) {
        if let Some(dial) = self.by_address.get(address).and_then(|id| self.dials.get_mut(id)) {
            dial.waiting.insert(channel.id);
            return;
        }
        let id = self.next_id;
        self.next_id += 1;
        let dial = Dial {
            address: address.clone(),
            waiting: [channel.id].into(),
            gate: channel.gate.clone(),
            failures: lost.map_or(0, |(count, _)| count),
            last_error: lost.map(|(_, error)| error.clone()),
            retry_at: None,
        };
        self.by_address.insert(address.clone(), id);
        self.dials.insert(id, dial);
        match lost {
            Some(_) => self.retry_later(now, id),
            None => out.actions.push_back(Action::Dial(id, address.clone())),
        }
    }

    /// True if `channel` was waiting for `address`.
    pub(super) fn stop_waiting(
        &mut self,
        out: &mut Connections,
        channel: ChannelId,
        address: &Address,
    ) -> bool {
        let Some(&id) = self.by_address.get(address) else { return false };
        let Some(dial) = self.dials.get_mut(&id) else { return false };
        let waited = dial.waiting.remove(&channel);
        if dial.waiting.is_empty() {
            self.remove(id);
            out.actions.push_back(Action::CancelDial(id));
        }
        waited
    }

    /// `None` unless `channel` waits for `address`. Then the last attempt's error, if one has failed.
    pub(super) fn last_error(&self, channel: ChannelId, address: &Address) -> Option<Option<&Error>> {
        let dial = self.dials.get(self.by_address.get(address)?)?;
        dial.waiting.contains(&channel).then_some(dial.last_error.as_ref())
    }

    /// Takes an attempt's outcome. Unless it will be retried, returns the channels that waited for it,
    /// and how many attempts failed before.
    pub(super) fn on_dialed(
        &mut self,
        out: &Connections,
        now: Instant,
        id: DialId,
        outcome: &Result<Route>,
    ) -> (BTreeSet<ChannelId>, u32) {
        let Some(dial) = self.dials.get_mut(&id) else { return Default::default() };
        let retry = match outcome {
            // It may have gone down while the outcome was on its way here.
            Ok(route) => !route.iter().all(|connection| out.up.contains_key(connection)),
            Err(error) => error.kind() == ErrorKind::Unreachable,
        };
        if retry {
            dial.failures = dial.failures.saturating_add(1);
            dial.last_error = outcome.clone().err().or(dial.last_error.take());
            self.retry_later(now, id);
            return Default::default();
        }
        if let Ok(route) = outcome {
            self.routes.insert(dial.address.clone(), route.clone());
        }
        self.remove(id).map(|dial| (dial.waiting, dial.failures)).unwrap_or_default()
    }

    /// Waits for the backoff and up to half as long again, so that consumers that failed together do not
    /// all come back together.
    fn retry_later(&mut self, now: Instant, id: DialId) {
        let Some(dial) = self.dials.get_mut(&id) else { return };
        let backoff = dial.gate.retry_policy.backoff(dial.failures - 1);
        dial.retry_at = now.checked_add(backoff.saturating_add(backoff.mul_f64(self.jitter.f64() / 2.0)));
        self.retries.extend(dial.retry_at.map(|at| (at, id)));
    }

    fn remove(&mut self, id: DialId) -> Option<Dial> {
        let dial = self.dials.remove(&id)?;
        self.by_address.remove(&dial.address);
        dial.retry_at.inspect(|&at| _ = self.retries.remove(&(at, id)));
        Some(dial)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retries.first().map(|(at, _)| *at)
    }

    pub(super) fn on_time(&mut self, out: &mut Connections, now: Instant) {
        while let Some(&(at, id)) = self.retries.first().filter(|(at, _)| *at <= now) {
            self.retries.remove(&(at, id));
            if let Some(dial) = self.dials.get_mut(&id) {
                dial.retry_at = None;
                out.actions.push_back(Action::Dial(id, dial.address.clone()));
            }
        }
    }
}
