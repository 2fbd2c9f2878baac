//! Opening a gate: its share of the budget, its ready set, and a request for each of its channels.

use std::sync::{Arc, Weak};

use tidegate_shm::{Loan, ReadySet, Signal};

use super::state::NodeState;
use crate::channel::{
    ChannelHandle, ChannelReader, ChannelSpec, CloseGuard, CommandSender, GateShared, RetryPolicy,
};
use crate::{Address, Error, ErrorExt, Result};

/// The minimum of a channel that is remote, or may turn out to be: its credit and its queue.
const REMOTE_CHANNEL_BYTES: usize = 8 << 10;

/// A gate's channel, as the control thread holds it.
pub struct Request {
    pub(crate) handle: Arc<ChannelHandle>,
    pub(crate) close_guard: Weak<CloseGuard>,
    /// Given back if the channel turns out to be local.
    pub(crate) minimum: Option<Loan>,
}

impl Drop for Request {
    /// No gate may wait for a request that is gone. A more exact cause, given before, stands.
    fn drop(&mut self) {
        self.handle.forget();
    }
}

impl NodeState {
    /// Opens a gate. Each channel's request goes to `submit`, and its later commands to `commands`.
    pub fn open_gate(
        &self,
        channels: Vec<ChannelSpec>,
        retry_policy: RetryPolicy,
        commands: CommandSender,
        submit: impl FnMut(Request),
    ) -> Result<(Arc<GateShared>, Vec<ChannelReader>)> {
        let ready = ReadySet::new(channels.len()).map_err(|error| Error::os("open a gate", &error))?;
        let gate = Arc::new(GateShared { id: self.new_id(), retry_policy, ready: ready.into(), commands });
        self.open_channels(&gate, 0, channels, submit).map(|readers| (gate, readers))
    }

    /// Opens `channels` in `gate`, numbered from `first` on.
    pub(crate) fn open_channels(
        &self,
        gate: &Arc<GateShared>,
        first: usize,
        channels: Vec<ChannelSpec>,
        mut submit: impl FnMut(Request),
    ) -> Result<Vec<ChannelReader>> {
        self.registry.check_running()?;
        let minimum_bytes = |address: &Option<Address>| match address {
            Some(address) if *address == Address::this_node() || address.socket_path().is_some() => 0,
            _ => REMOTE_CHANNEL_BYTES,
        };
        let total_bytes = channels.iter().map(|spec| minimum_bytes(&spec.address)).sum();
        let what = format!("a gate of {} channels", channels.len());
        let charge = self.reserve(total_bytes, 0, &what)?;
        let mut readers = Vec::with_capacity(channels.len());
        for (index, spec) in (first..).zip(channels) {
            let signal = Signal::new(&gate.ready, index).expect("the set has an entry for each channel");
            let handle = Arc::new(ChannelHandle::new(self.new_id(), gate.clone(), signal, &spec));
            let close_guard = Arc::new(CloseGuard(handle.clone()));
            let minimum = Some(charge.split_off(minimum_bytes(&spec.address)));
            submit(Request { handle: handle.clone(), close_guard: Arc::downgrade(&close_guard), minimum });
            readers.push(ChannelReader::new(close_guard));
            spec.address.map_or(Ok(()), |address| handle.locate(&address))?;
        }
        Ok(readers)
    }
}
