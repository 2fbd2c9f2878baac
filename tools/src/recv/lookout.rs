//! Finds out what a sender offers, while a channel waits for a partition that it does not have.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tidegate::{Address, ChannelSource, ErrorKind, GateHandle, Node, ProducerState};

use crate::progress;

const LOOK_EVERY: Duration = Duration::from_millis(400);
const MOST_LISTED: usize = 20;

/// The partitions that a channel's sender has instead.
#[derive(Clone, Default)]
struct Offer {
    names: Vec<String>,
    /// The sender is this command, which opens no more.
    is_final: bool,
}

/// Each channel's [`Offer`].
#[derive(Clone)]
pub struct Lookout(Arc<Mutex<Vec<Offer>>>);

impl Lookout {
    pub fn new(channels: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![Offer::default(); channels])))
    }

    fn offers(&self) -> MutexGuard<'_, Vec<Offer>> {
        self.0.lock().expect("nothing panics under it")
    }

    /// For the gate: ends the wait for a partition that cannot come.
    pub fn verdict(&self) -> impl Fn(ChannelSource<'_>) -> ProducerState + use<> {
        let this = self.clone();
        move |source| match this.offers()[source.channel()].is_final {
            true => ProducerState::Failed(String::new()),
            false => ProducerState::Pending,
        }
    }

    /// Inspects the senders of the channels that wait, until none does or the result is dropped.
    pub fn start(&self, node: Node, gate: GateHandle, addresses: Vec<Address>) -> Result<mpsc::Sender<()>> {
        let ((running, stopped), this) = (mpsc::channel(), self.clone());
        thread::Builder::new().spawn(move || {
            while stopped.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                let mut waiting = gate.metrics().channels;
                waiting.retain(|channel| channel.transport.is_none() && !channel.ended);
                if waiting.is_empty() {
                    return;
                }
                for channel in waiting {
                    this.look(&node, channel.index, &addresses[channel.index], &channel.partition);
                }
            }
        })?;
        Ok(running)
    }

    fn look(&self, node: &Node, channel: usize, address: &Address, wanted: &str) {
        let Ok(sender) = node.inspect(address) else { return };
        let mut names = Vec::from_iter(sender.partitions.into_iter().map(|partition| partition.name));
        names.extend(sender.stored.into_iter().map(|stored| stored.name));
        if names.iter().any(|name| name == wanted) {
            names.clear();
        }
        names.sort();
        names.dedup();
        names.truncate(MOST_LISTED);
        let before = self.offers()[channel].clone();
        // It must be seen twice, as the sender may be in the midst of opening its partitions.
        let is_final = sender.program == "tidegate" && !names.is_empty() && names == before.names;
        if sender.program != "tidegate" && before.names.is_empty() && !names.is_empty() {
            progress::message(format_args!(
                "waiting for partition {wanted:?}; so far {address} has {names:?}"
            ));
        }
        self.offers()[channel] = Offer { names, is_final };
    }

    /// A channel's error, with the real names if it never found its partition.
    pub fn explain(
        &self,
        error: tidegate::Error,
        channel: usize,
        address: &Address,
        wanted: &str,
    ) -> anyhow::Error {
        match &self.offers()[channel] {
            Offer { names, is_final }
                if *is_final || (error.kind() == ErrorKind::PartitionNotFound && !names.is_empty()) =>
            {
                anyhow!("{address} has no partition {wanted:?}, only {names:?}; check --partition")
            }
            _ => error.into(),
        }
    }
}
